"""Offers memory to one peer, and reads that peer's offers over the paths that lead to it."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from google.protobuf.any_pb2 import Any as Packed
from google.protobuf.message import Message

from tensorex.errors import TransportError
from tensorex.memory.gpu import driver
from tensorex.memory.regions import Region, total_size
from tensorex.quantities import KIB, MIB
from tensorex.transports.base import (
    ControlChannel,
    ReadPath,
    RemoteMemoryManager,
    Striping,
    holds,
    unpack,
)
from tensorex.transports.rdma.device.devices import Device
from tensorex.transports.rdma.device.queues import QueuePair, find_route
from tensorex.transports.rdma.device.spans import from_options, pair_up, to_options
from tensorex.transports.rdma.device.tables import SpanTable
from tensorex.transports.rdma.device.verbs import ReadColumns
from tensorex.transports.rdma.gpu.gpudirect import make_visible
from tensorex.transports.rdma.host import HostDevices
from tensorex.transports.rdma.paths.finder import CLOSED, Demand, PathFinder
from tensorex.transports.rdma.paths.matching import stripe_size
from tensorex.transports.rdma.paths.path import SMALL_READ_BYTES, Path
from tensorex.transports.rdma.paths.reads import PathError, ReadQueue
from tensorex.transports.rdma.registration.registry import BaseRegistry
from tensorex.transports.rdma.wire.eager import RdmaContext
from tensorex.transports.rdma.wire.wire import Handshake
from tensorex.transports.scattered import require_long_extents
from tensorex.transports.wire import Wire
from tensorex.v1.rdma_pb2 import (
    RdmaAccept,
    RdmaAddress,
    RdmaConnect,
    RdmaOptions,
    RdmaPath,
    RdmaSurvey,
)

log = logging.getLogger("tensorex")
_LEAST_WINDOW_BYTES = 4 * KIB  # a page, which is the least that can be registered
_NUMBERS = 256  # by which a peer may call its devices and connections
# A READ costs the reader as much processor time as copying 2 KiB. This is twice that, because a
# READ is posted on the event loop, and a real NIC adds a cost that has not been measured.
LEAST_EXTENT_BYTES = 4 * KIB
FEW_SPANS = 100  # up to this many in an offer are quicker to pair up in lists than with NumPy
# So are spans this long, as NumPy lets go of the GIL, which a busy thread keeps for 5 ms each time.
LONG_SPAN_BYTES = MIB
# For each turn of a path: enough that some are still being read during a slow round trip.
_STRIPES_IN_FLIGHT = 8
_FAILOVERS = 4  # of one read window, each of which may follow seconds of silence


class Shared(NamedTuple):
    """What the managers of one transport have in common."""

    host: HostDevices
    registered: Callable[..., AbstractAsyncContextManager[list[Any]]]
    new_queue: Callable[[Device], ReadQueue]
    wire_contexts: Sequence[RdmaContext]
    window_bytes: int


class RdmaManager(RemoteMemoryManager):
    def __init__(self, control: ControlChannel, shared: Shared) -> None:
        super().__init__(control)
        self._host, self._registered = shared.host, shared.registered
        self.window_bytes = self._own_window_bytes = shared.window_bytes
        self._quota_bytes = shared.wire_contexts[0].quota_bytes
        self._handshake = Handshake(control, shared.wire_contexts)
        self.paths = PathFinder(
            shared.host, control, shared.new_queue, self._connect, self._on_failure
        )
        self._serving: dict[tuple[int, int], QueuePair] = {}
        self._stopped = False

    async def start(self) -> None:
        await self.paths.schedule(Demand())

    async def stop(self) -> None:
        self._stopped = True
        while self._serving:
            self._serving.popitem()[1].close()
        try:
            await self.paths.close()
        finally:
            await self._handshake.stop()

    async def open_wire(self) -> Wire:
        (path,) = await self.paths.schedule(Demand())
        return await self._handshake.dial(path.devices)

    async def answer(self, question: Packed) -> Message | None:
        self._check_running()
        if holds(question, RdmaSurvey):
            uuid, cuda = unpack(question, RdmaSurvey).gpu, driver.loaded()
            gpu = cuda.uuids.index(uuid) if cuda and uuid in cuda.uuids else None
            return await self._host.describe(gpu)
        if holds(question, RdmaConnect):
            return await self._serve(unpack(question, RdmaConnect))
        return await self._handshake.answer(question)

    async def _serve(self, asked: RdmaConnect) -> RdmaAccept:
        numbers = _check_number(asked.reader_device), self._check_device(asked.holder_device)
        device = self._host.devices[asked.holder_device]
        if replaced := self._serving.pop(numbers, None):
            replaced.close()
        try:
            pair = self._serving[numbers] = QueuePair(device)
        except TransportError as error:
            raise TransportError(f"at the other end, {error}") from None
        try:
            await find_route(device, asked.address)
            if self._serving.get(numbers) is not pair:
                raise TransportError(CLOSED)
            pair.connect(asked.address)
        except BaseException:
            if self._serving.get(numbers) is pair:
                self._serving.pop(numbers).close()
            raise
        return RdmaAccept(address=pair.address, window_bytes=self._own_window_bytes)

    def transport_options_from_tensor(
        self, regions: Sequence[Region]
    ) -> AbstractAsyncContextManager[RdmaOptions]:
        return self.offer_on(Packed(), regions)

    @asynccontextmanager
    async def offer_on(self, path: Packed, regions: Sequence[Region]) -> AsyncIterator[RdmaOptions]:
        if path.type_url:
            device = self._check_device(unpack(path, RdmaPath).holder_device)
        elif (gpu := _first_gpu(regions)) is None:
            device = 0
        else:
            device = next((each.number for each in (await self._host.describe(gpu)).devices), 0)
        registered = partial(self._registered, device=device, writing=False, local=False)
        if any(region.is_scattered for region in regions):
            require_long_extents(regions, LEAST_EXTENT_BYTES)
            async with registered(BaseRegistry.tabulated, regions=regions) as tables:
                yield SpanTable.join(tables).to_options(device)
        else:
            async with registered(BaseRegistry.registered, regions=regions) as spans:
                options = to_options(device, spans)
                del spans[:]  # as for a read
                yield options

    async def striping(self, holder_gpu: bytes, targets: Sequence[Region]) -> Striping:
        nbytes, gpu = total_size(targets), _first_gpu(targets)
        must_stage = gpu is None and nbytes > self._quota_bytes
        is_spread = nbytes >= SMALL_READ_BYTES and not must_stage
        demand = Demand(gpu, holder_gpu, most_paths=None if is_spread else 1)
        schedule = await self.paths.schedule(demand)
        size = stripe_size(nbytes, schedule) if is_spread else nbytes
        return _Stripes(
            self, demand, schedule, size if size < nbytes else None, targets[0].bounds()[0] // size
        )

    async def tensor_from_transport_options(
        self,
        options: Packed,
        targets: Sequence[Region],
        path: Path | None = None,
        stripe_of: object = None,
    ) -> None:
        offer, nbytes = unpack(options, RdmaOptions), total_size(targets)
        _check_number(offer.device)
        if path is None or path.devices.holder != offer.device:  # the holder has chosen
            (path,) = await self.paths.schedule(
                Demand(_first_gpu(targets), holder_device=offer.device)
            )
        registered = partial(self._registered, device=path.devices.reader, writing=True, local=True)
        are_many = len(offer.sizes) > max(FEW_SPANS, nbytes // LONG_SPAN_BYTES)
        if are_many or any(target.is_scattered for target in targets):
            require_long_extents(targets, LEAST_EXTENT_BYTES)
            table = SpanTable.from_options(offer, nbytes)
            async with registered(BaseRegistry.tabulated, regions=targets) as tables:
                await path.read(SpanTable.join(tables).reads_from(table), nbytes, stripe_of)
        else:
            remote = from_options(offer)
            async with registered(BaseRegistry.registered, regions=targets) as spans:
                columns = ReadColumns.of(pair_up(spans, remote))
                del spans[:], remote  # which would grow old, and bring on a full garbage collection
                await path.read(columns, nbytes, stripe_of)
        for gpu in {target.gpu for target in targets if target.gpu is not None}:
            await make_visible(gpu)

    async def _connect(self, question: RdmaConnect) -> RdmaAddress:
        self._check_running()
        accepted = unpack(await self.control.ask(question), RdmaAccept)
        if accepted.window_bytes < _LEAST_WINDOW_BYTES:
            raise TransportError(f"the peer's staging window has {accepted.window_bytes} bytes")
        self.window_bytes = min(self._own_window_bytes, accepted.window_bytes)
        return accepted.address

    def _on_failure(self, path: Path) -> None:
        """A wire between the same two devices would only find out after seconds of silence."""
        self._handshake.break_wires(path.devices, str(path.failure))

    def _check_device(self, number: int) -> int:
        if number >= len(self._host.devices):
            raise TransportError(f"the holder has no RDMA device number {number}")
        return number

    def _check_running(self) -> None:
        if self._stopped:
            raise TransportError(CLOSED)


class _WindowPath(NamedTuple):
    manager: RdmaManager
    path: Path
    stripes: _Stripes

    @property
    def request(self) -> RdmaPath:
        return RdmaPath(holder_device=self.path.devices.holder)

    async def tensor_from_transport_options(
        self, options: Packed, targets: Sequence[Region]
    ) -> None:
        await self.manager.tensor_from_transport_options(options, targets, self.path, self.stripes)


class _Stripes(Striping):
    """A stripe's path follows from its target's address, and not from which path is idle.

    A transfer that is repeated thus finds its memory registered with the right devices, and the
    chunks of a version, each of which is a read of its own, are spread too.
    """

    def __init__(
        self,
        manager: RdmaManager,
        demand: Demand,
        schedule: list[Path],
        stripe_bytes: int | None,
        first_turn: int,
    ) -> None:
        self._rdma, self._demand, self._schedule = manager, demand, schedule
        self.stripe_bytes, self._first_turn = stripe_bytes, first_turn
        self.in_flight = _STRIPES_IN_FLIGHT * len(schedule)

    async def carry(self, stripe: int, read: Callable[[ReadPath], Awaitable[None]]) -> None:
        turn, schedule = self._first_turn + stripe, self._schedule
        for _ in range(_FAILOVERS):
            if (path := schedule[turn % len(schedule)]).works:
                with suppress(PathError):
                    return await read(_WindowPath(self._rdma, path, self))
            schedule = await self._rdma.paths.schedule(self._demand, may_retry=False)
            if path.is_newly_broken:
                path.is_newly_broken = False
                log.warning("an RDMA path failed, so others take its part: %s", path.failure)
        await read(_WindowPath(self._rdma, schedule[turn % len(schedule)], self))


def _first_gpu(regions: Sequence[Region]) -> int | None:
    return next((region.gpu for region in regions if region.gpu is not None), None)


def _check_number(number: int) -> int:
    if number >= _NUMBERS:
        raise TransportError(f"the peer named its RDMA device number {number}")
    return number
