"""Reads leased values over one connection: tries transports, falls back, and stages if need be."""

from __future__ import annotations

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from google.protobuf.any_pb2 import Any as Packed

from tensorex.concurrency import run_all
from tensorex.errors import (
    FailedPreconditionError,
    NeedsStagingError,
    ResourceExhaustedError,
    SessionLostError,
    TensorexError,
    TransportError,
    UnavailableError,
)
from tensorex.memory.layouts import region_of
from tensorex.memory.ready_events import wait_until_ready
from tensorex.memory.regions import Region, Segment, batches, carve, select, total_size
from tensorex.memory.staging import READ_WINDOW_BYTES
from tensorex.net.managers import RETRY_REFUSED_SECONDS, Managers
from tensorex.protocol.messages import PROBE, LeaseId
from tensorex.threads import pace
from tensorex.transfer.offers import PROBE_BYTES
from tensorex.transports import FABRIC_TRANSPORT, HANDOVER_TRANSPORT
from tensorex.transports.base import ReadPath, pack
from tensorex.v1 import worker_pb2 as pb

log = logging.getLogger("tensorex")
ATTEMPTS = 2  # the second meets a mended connection
WINDOWS_IN_FLIGHT = 4  # so that staging at both ends and the transport all work at once


class Read(NamedTuple):
    """Some segments of a leased value."""

    lease: LeaseId
    segments: list[Segment]
    reply: pb.RecvTensorResponse | None = None  # if its offer is of exactly these segments
    gpu: bytes = b""  # the UUID of the holder's GPU, if the value lies on one

    def sizes(self) -> Iterator[tuple[int, int]]:
        return enumerate(size for _, _, size in self.segments)

    def part(self, cuts: list[Segment]) -> Read:
        """Some cuts of its segments."""
        whole = self.segments
        return Read(self.lease, [(whole[i][0], whole[i][1] + at, size) for i, at, size in cuts])


class Reader:
    def __init__(self, managers: Managers) -> None:
        self._managers, self._session = managers, managers.session
        self._endpoint = managers.endpoint
        self.proven: tuple[str, ...] = ()  # the transports that have passed their trial
        self.refused: dict[str, str] = {}  # and the reasons of those that have not
        self._exhausted: set[str] = set()  # those for which this end lacked something
        self._trials: dict[str, asyncio.Task[None]] = {}
        self._tried_at: dict[str, float] = {}
        self._window_numbers = itertools.count(1)

    async def works(self, name: str) -> bool:
        """Whether this end can read from the other by a transport. The first call tries it."""
        if name in self.proven:
            return True
        if name not in self._endpoint.transports:
            return False
        self._session.check_open()
        trial, began = self._trials.get(name), self._tried_at.get(name, 0.0)
        if trial is None:
            self.refused.pop(name, None)
        if trial is None or (trial.done() and time.monotonic() > began + RETRY_REFUSED_SECONDS):
            trial = self._trials[name] = self._session.tasks.spawn(self._try(name))
            self._tried_at[name] = time.monotonic()
        if name not in self.refused:  # else it is tried again in the background
            await asyncio.wait([trial])
            self._session.check_open()
        return name in self.proven

    async def read(
        self, names: Sequence[str], read: Read, targets: Sequence[Region], *, with_gpu: bool
    ) -> str:
        """Fill a region for each segment, by the first of some transports that can. Returns it."""
        failures = {}
        if any(target.is_scattered for target in targets):
            await pace()  # their extents take a while, and many offers may have come at once
        for name in names:
            if not await self.works(name):
                continue
            for attempt in range(ATTEMPTS):
                try:
                    fresh = read._replace(reply=None) if attempt else read
                    await self._read_by(name, fresh, targets, with_gpu)
                except (TransportError, OSError) as error:
                    await self._note_failure(name, error)
                    failures[name] = str(error)
                else:
                    return name
            self._refuse(name, failures[name], logging.WARNING)
        raise self._no_transport(names, failures)

    async def borrow(self, read: Read) -> list[Region] | None:
        """The holder's own pool memory, on loan, if the two ends can share it."""
        name = HANDOVER_TRANSPORT
        if not await self.works(name):
            return None
        try:
            manager = self._managers[name]
            async with self._whole(name, read, manager) as options:
                return await manager.borrow(options, [size for _, size in read.sizes()])
        except (TransportError, OSError) as error:
            await self._note_failure(name, error)
            return None

    async def _try(self, name: str) -> None:
        self._exhausted.discard(name)
        try:
            manager = await self._managers.start(name)
            if not manager.gpu_only:
                arrived = np.zeros_like(PROBE_BYTES)
                read = Read(PROBE, [(0, 0, arrived.nbytes)])
                await self._read_by(name, read, [region_of(arrived)], False)
                if not np.array_equal(arrived, PROBE_BYTES):
                    raise TransportError("a trial transfer brought the wrong bytes")
        except Exception as error:
            if not isinstance(error, TensorexError | OSError):
                log.exception("the trial of %s failed", name)
            # A peer that has just died fails every trial, and its calls must hear of its death.
            with suppress(SessionLostError):
                await self._session.call(ping=pb.Nothing())
            self._session.check_open()
            if isinstance(error, ResourceExhaustedError):
                self._exhausted.add(name)
            self._refuse(name, str(error), self._endpoint.fallback_level)
        else:
            self.refused.pop(name, None)
            self.proven += (name,)
            reason = self.refused.get(FABRIC_TRANSPORT)
            self._endpoint.note_fallback(name, self._session.label, reason)

    def _refuse(self, name: str, reason: str, level: int) -> None:
        """Pass a transport over for a while."""
        if self.refused.get(name) != reason:
            log.log(level, "cannot read from %s by %s: %s", self._session.label, name, reason)
        if name == FABRIC_TRANSPORT and level == logging.WARNING:
            self._endpoint.warns_of_fallback = False  # that was the warning
        self.refused[name] = reason
        self.proven = tuple(each for each in self.proven if each != name)
        self._tried_at[name] = time.monotonic()

    async def _note_failure(self, name: str, error: Exception) -> None:
        """Blame the transport only if the holder is still there."""
        if isinstance(error, TensorexError) and not isinstance(error, TransportError):
            raise error
        await self._session.call(ping=pb.Nothing())
        log.info("a transfer from %s by %s failed: %s", self._session.label, name, error)

    def _no_transport(self, names: Sequence[str], failures: dict[str, str]) -> TensorexError:
        wanted = self._endpoint.demanded or names
        known = self._endpoint.unavailable | self.refused
        reasons = {name: known[name] for name in names if name in known and name in wanted}
        for name in names:  # the next call tries them again, and until then the reasons show
            if name in self.refused and name in self._trials and self._trials[name].done():
                del self._trials[name]
        detail = "; ".join(f"{name}: {why}" for name, why in (reasons | failures).items())
        kind: type[TensorexError] = UnavailableError if failures else FailedPreconditionError
        if not self._exhausted.isdisjoint(names):
            kind = ResourceExhaustedError
        return kind(
            f"no transport can read from {self._session.label} "
            f"({detail or 'none suits this memory'})"
        )

    async def _read_by(
        self, name: str, read: Read, targets: Sequence[Region], with_gpu: bool
    ) -> None:
        """In place if the transport reaches the memory at both ends, and else through staging."""
        manager = self._managers[name]
        striping = await manager.striping(read.gpu if with_gpu else b"", targets)

        async def read_whole(path: ReadPath) -> None:
            async with self._whole(name, read, path) as options:
                await path.tensor_from_transport_options(options, targets)

        async def read_stripe(cuts: list[Segment], path: ReadPath) -> None:
            async with self._window(name, read.part(cuts), path, may_stage=False) as options:
                await path.tensor_from_transport_options(options, select(targets, cuts))

        async def read_staged(cuts: list[Segment], path: ReadPath) -> None:
            async with self._window(name, read.part(cuts), path, may_stage=True) as options:
                await self._fill(path, options, select(targets, cuts))

        with suppress(NeedsStagingError):
            if striping.stripe_bytes is None:
                return await striping.carry(0, read_whole)
            stripes = enumerate(batches(read.sizes(), striping.stripe_bytes, len(targets)))
            return await _run_each(
                (striping.carry(n, partial(read_stripe, cuts)) for n, cuts in stripes),
                striping.in_flight,
            )
        await wait_until_ready(targets)  # a slow kernel must not hold the holder's staging buffers
        share = total_size(targets) // (2 * WINDOWS_IN_FLIGHT) if with_gpu else 0
        if manager.gpu_only:  # a device copy is too quick to be worth hiding behind another
            share = manager.window_bytes
        windows = batches(read.sizes(), min(manager.window_bytes, max(READ_WINDOW_BYTES, share)))
        # The copies set the pace, so these all take one path.
        await _run_each(
            (striping.carry(0, partial(read_staged, cuts)) for cuts in windows), WINDOWS_IN_FLIGHT
        )

    async def _fill(self, path: ReadPath, options: Packed, targets: Sequence[Region]) -> None:
        """Fill one window's targets, through a staging buffer if the transport needs one."""
        with suppress(NeedsStagingError):
            return await path.tensor_from_transport_options(options, targets)
        allocator = self._endpoint.allocator
        async with allocator.inbound.buffer() as buffer:
            staged = carve(buffer, (target.nbytes for target in targets))
            await path.tensor_from_transport_options(options, staged)
            await allocator.copy(staged, targets)

    @asynccontextmanager
    async def _whole(self, name: str, read: Read, path: ReadPath) -> AsyncIterator[Packed]:
        if read.reply is None or read.reply.transport != name:
            async with self._window(name, read, path, may_stage=False) as options:
                yield options
        elif read.reply.HasField("transport_options"):
            yield read.reply.transport_options
        else:
            raise NeedsStagingError("the holder must stage")

    @asynccontextmanager
    async def _window(
        self, name: str, read: Read, path: ReadPath, *, may_stage: bool
    ) -> AsyncIterator[Packed]:
        parts, offsets, sizes = zip(*read.segments, strict=True)
        which = {**read.lease._asdict(), "window": next(self._window_numbers)}
        wanted = {"parts": parts, "offsets": offsets, "sizes": sizes}
        window = {**which, **wanted, "transport": name, "may_stage": may_stage}
        if (request := path.request) is not None:
            window["path"] = pack(request)
        try:
            yield (await self._session.call(window=window)).transport.body
        finally:
            # Unless a staging buffer waits for it, this may go with the next message.
            self._session.tell(lazy=not may_stage, close_window=which)


async def _run_each(reads: Iterator[Awaitable[None]], at_once: int) -> None:
    async def work() -> None:
        for read in reads:
            await read

    await run_all(work() for _ in range(at_once))
