"""Finds the paths to one peer that work, by trying those that a read would like best."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import NamedTuple

from tensorex.concurrency import KeyedEvent, Tasks
from tensorex.errors import TransportError
from tensorex.quoting import printable
from tensorex.transports.base import ControlChannel, unpack
from tensorex.transports.rdma.device.devices import MAX_DEVICES
from tensorex.transports.rdma.device.queues import MIXED_LINK_LAYERS
from tensorex.transports.rdma.device.topology import Distance
from tensorex.transports.rdma.host import HostDevices
from tensorex.transports.rdma.paths import path as path_module
from tensorex.transports.rdma.paths.matching import (
    Candidate,
    DevicePair,
    candidates,
    interleave,
    match,
)
from tensorex.transports.rdma.paths.path import Path, PathContext
from tensorex.transports.rdma.paths.reads import ReadQueue
from tensorex.v1.rdma_pb2 import RdmaAddress, RdmaConnect, RdmaDevices, RdmaSurvey

log = logging.getLogger("tensorex")
CLOSED = "the connection was closed"
_REASONS_SHOWN = 3
_MOST_REMEMBERED = 64  # surveys and schedules, as the peer names their GPUs


class Demand(NamedTuple):
    """What a read asks of its paths."""

    gpu: int | None = None  # of its targets
    holder_gpu: bytes = b""  # the UUID of the GPU that the value lies on, if it does
    holder_device: int | None = None  # if the holder has chosen one
    most_paths: int | None = 1


class PathFinder:
    def __init__(
        self,
        host: HostDevices,
        control: ControlChannel,
        new_queue: Callable[..., ReadQueue],
        connect: Callable[[RdmaConnect], Awaitable[RdmaAddress]],
        on_failure: Callable[[Path], None],
    ) -> None:
        self._host, self._control, self._on_failure = host, control, on_failure
        self._context = PathContext(new_queue, connect, control.ping, self._on_change)
        self._paths: dict[DevicePair, Path] = {}
        self._surveys: dict[bytes, RdmaDevices] = {}
        self._surveying = asyncio.Lock()
        self._schedules: dict[Demand, tuple[float, list[Path]]] = {}  # each with its expiry
        self._changed, self._trials = KeyedEvent(), Tasks()
        self._closed = False

    async def schedule(self, demand: Demand, *, may_retry: bool = True) -> list[Path]:
        """Paths that work, each as often as its rate deserves. Raises if there are none.

        It waits for the first trial of any better path, until that is overdue. A path that has
        failed is tried again in the background. If none works, and the caller `may_retry`, they
        are all tried again at once.
        """
        began = time.monotonic()
        expiry, schedule = self._schedules.get(demand, (began, []))
        if began < expiry:
            return schedule
        ranked = await self._candidates(demand)
        working = await self._find(ranked, demand.most_paths, began if may_retry else -math.inf)
        # A path that has worked is retried whatever its rank, as better ones may never work.
        due = self._where(ranked, lambda path: path.works or (path.is_due and not path.is_overdue))
        self._try(match(due, demand.most_paths))
        self._try(each.devices for each in due if self._path(each.devices).has_worked)
        if any(each.distance[0] >= Distance.SPARE for each in ranked if each.devices in working):
            self._host.note_last_resort(self._paths[next(iter(working))].device.name)
        schedule = interleave({self._paths[devices]: rate for devices, rate in working.items()})
        if len(self._schedules) >= _MOST_REMEMBERED:
            self._schedules.clear()
        self._schedules[demand] = began + path_module.RETRY_SECONDS, schedule
        return schedule

    async def _find(
        self, ranked: list[Candidate], most: int | None, retry_before: float
    ) -> dict[DevicePair, int]:
        """The best paths that work. While none does, those that failed before a time count too."""
        while not self._closed:
            working = match(self._where(ranked, lambda path: path.works), most)
            possible = self._where(
                ranked, _unless_failed_after(-math.inf if working else retry_before)
            )
            prompt = self._where(possible, lambda path: not path.is_overdue)
            if working or prompt == ranked:
                wanted = match(prompt, most)
            else:  # the best has not answered, so try one for each device, and not one at a time
                wanted = match((each._replace(distance=(0, 0)) for each in prompt), None)
            if working and wanted == working:
                return working
            if not possible:
                raise TransportError(self._reasons(ranked))
            self._try(wanted)
            await self._changed.wait(None)
        raise TransportError(CLOSED)

    async def close(self) -> None:
        self._closed = True
        self._schedules.clear()
        for path in self._paths.values():
            path.close(CLOSED)
        self._changed.notify(None)
        await self._trials.close()

    async def _candidates(self, demand: Demand) -> list[Candidate]:
        own = await self._host.describe(demand.gpu)
        if not own.devices:
            raise TransportError(own.problems)
        holders = await self._survey(demand)
        if not holders.devices:
            raise TransportError(f"at the other end, {printable(holders.problems)}")
        if not (ranked := candidates(own, holders)):
            self._surveys.clear()
            raise TransportError(MIXED_LINK_LAYERS)
        return ranked

    async def _survey(self, demand: Demand) -> RdmaDevices:
        """The holder is asked once, or every time while any of its ports is down."""
        if demand.holder_device is not None or self._control.is_first_release:
            return RdmaDevices(devices=[RdmaDevices.Device(number=demand.holder_device or 0)])
        source = demand.holder_gpu
        async with self._surveying:
            if (found := self._surveys.get(source)) is None:
                found = unpack(await self._control.ask(RdmaSurvey(gpu=source)), RdmaDevices)
                numbers = [device.number for device in found.devices]
                if len(set(numbers)) < len(numbers) or max(numbers, default=0) >= MAX_DEVICES:
                    raise TransportError("the peer's list of RDMA devices is malformed")
                if numbers and not found.problems and len(self._surveys) < _MOST_REMEMBERED:
                    self._surveys[source] = found
            return found

    def _path(self, devices: DevicePair) -> Path:
        if devices not in self._paths:
            self._paths[devices] = Path(devices, self._host.devices[devices.reader], self._context)
        return self._paths[devices]

    def _where(self, ranked: Sequence[Candidate], test: Callable[[Path], bool]) -> list[Candidate]:
        return [each for each in ranked if test(self._path(each.devices))]

    def _try(self, pairs: Iterable[DevicePair]) -> None:
        """Put those on trial that are not known to work."""
        for path in map(self._path, pairs):
            if not (path.works or path.is_on_trial):
                is_extra = any(each.works or each.is_on_trial for each in self._paths.values())
                path.is_on_trial = True
                self._trials.spawn(path.run_trial(is_extra=is_extra))

    def _on_change(self, path: Path) -> None:
        self._schedules.clear()
        self._changed.notify(None)
        if not (path.works or path.is_on_trial or self._closed):
            log.debug("an RDMA path does not work: %s", path.failure)
            self._on_failure(path)

    def _reasons(self, ranked: Sequence[Candidate]) -> str:
        reasons = list(dict.fromkeys(str(self._path(each.devices).failure) for each in ranked))
        more = len(reasons) - _REASONS_SHOWN
        return "; ".join(reasons[:_REASONS_SHOWN]) + (f"; and {more} more" if more > 0 else "")


def _unless_failed_after(moment: float) -> Callable[[Path], bool]:
    return lambda path: path.works or path.failed_at <= moment
