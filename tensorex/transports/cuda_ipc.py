"""`cuda_ipc`: one copy from GPU to GPU on a host, through an IPC handle and an IPC event."""

from __future__ import annotations

import asyncio
import os
import secrets
import threading
from collections import OrderedDict, defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from google.protobuf.any_pb2 import Any as Packed
from google.protobuf.message import Message

from tensorex.concurrency import Tasks
from tensorex.errors import (
    FailedPreconditionError,
    LeaseLostError,
    NeedsStagingError,
    TensorexError,
    TransportError,
)
from tensorex.memory.allocator import Allocator
from tensorex.memory.gpu import devices
from tensorex.memory.gpu.cuda import DeviceAllocation, Event
from tensorex.memory.gpu.driver import cuda, find, is_installed, load, release_later, released
from tensorex.memory.ready_events import ReadyEvent, pending, wait_until_ready
from tensorex.memory.regions import Region
from tensorex.memory.slabs import on_death
from tensorex.quantities import KIB
from tensorex.threads import waiters
from tensorex.transports.base import (
    ControlChannel,
    PromptManager,
    RemoteMemoryManager,
    Transport,
    holds,
    unpack,
)
from tensorex.transports.scattered import describe_pieces, pieces_in
from tensorex.v1.cuda_ipc_pb2 import CudaIpcCensus, CudaIpcOptions, CudaIpcPlace

MAX_HANDLES = 16_384
MAX_IPC_EVENTS = 64  # for each GPU
CENSUS_SECONDS = 1.0
LEAST_EXTENT_BYTES = KIB  # shorter ones take longer to list than to gather
_PROCESS = secrets.token_bytes(16)
# A process cannot open its own handles, so two ends in one process meet here.
_own_offers: dict[int, Sequence[Region]] = {}


class _MustWaitError(TransportError):
    """An offer cannot be made at once."""


@dataclass(eq=False)
class _IpcEvent:
    """An IPC event, with a stream on which to put it behind other events."""

    stream: Any
    event: Event
    handle: bytes
    in_use: bool = False

    def release(self) -> None:
        self.in_use = False


# The process keeps these, because a reader's use of an event that was destroyed is undefined.
_ipc_events: dict[int, list[_IpcEvent]] = defaultdict(list)
_choosing_event = threading.Lock()


def _ipc_event_behind(events: Sequence[ReadyEvent], gpu: int) -> _IpcEvent:
    """One that is done once all the ready events are. It is the caller's until it is released."""
    with _choosing_event:
        made = _ipc_events[gpu]
        shared = next((each for each in made if not each.in_use and each.event.done()), None)
        if shared is None:
            if len(made) == MAX_IPC_EVENTS:
                raise _MustWaitError("every IPC event is in use")
            event = cuda().new_ipc_event(gpu)
            shared = _IpcEvent(cuda().new_stream(gpu), event, cuda().export_event(event))
            made.append(shared)
        for ready in events:
            cuda().wait(gpu, shared.stream, ready.handle)
        cuda().record(shared.event, shared.stream)
        shared.in_use = True
    return shared


def _allocations_of(regions: Sequence[Region]) -> Iterator[tuple[int, DeviceAllocation]]:
    """Each region's GPU and allocation."""
    found = None
    for region in regions:
        assert region.gpu is not None
        start, end = region.bounds()
        # A framework carves many tensors out of one allocation.
        if found is None or not found.address <= start < found.address + found.nbytes:
            found = cuda().allocation(start)
        if found is None or not found.exportable or end > found.address + found.nbytes:
            raise NeedsStagingError("the memory cannot be exported")
        yield region.gpu, found


class Exporter:
    """The holder's side: handles for its allocations."""

    def __init__(self) -> None:
        self._handles: OrderedDict[int, bytes] = OrderedDict()

    def describe(self, regions: Sequence[Region], options: CudaIpcOptions) -> list[int]:
        """Name the allocation of each region. Returns where each of those begins."""
        places: dict[DeviceAllocation, int] = {}
        bases = []
        for gpu, found in _allocations_of(regions):
            if found not in places:
                if found.id not in self._handles:
                    raise _MustWaitError("the memory has yet to be exported")
                places[found] = len(places)
                self._handles.move_to_end(found.id)
                options.allocations.add(
                    id=found.id,
                    address=found.address,
                    size=found.nbytes,
                    gpu=cuda().uuids[gpu],
                    handle=self._handles[found.id],
                )
            options.piece_allocations.append(places[found])
            bases.append(found.address)
        return bases

    async def export(self, regions: Sequence[Region]) -> None:
        """Get the handles that `describe` lacks, all in one job."""
        wanted = {found: gpu for gpu, found in _allocations_of(regions)}
        if len(wanted) > MAX_HANDLES:
            raise NeedsStagingError("the memory is in too many allocations")
        handles = {found.id: self._handles.get(found.id, b"") for found in wanted}

        def export_missing() -> None:
            for found, gpu in wanted.items():
                handles[found.id] = handles[found.id] or cuda().export_memory(gpu, found)

        try:
            if not all(handles.values()):
                await waiters.run(export_missing)
        except FailedPreconditionError as error:
            raise NeedsStagingError(str(error)) from error
        for known, handle in handles.items():
            self._handles[known] = handle
            self._handles.move_to_end(known)
        while len(self._handles) > MAX_HANDLES:
            self._handles.popitem(last=False)


@dataclass(eq=False)
class _Mapping:
    """Stays open while a copy or the cache refers to it."""

    gpu: int
    address: int
    remote: range

    def allocation(self) -> None:
        return None


def _open(gpus: Sequence[int], wanted: CudaIpcOptions.Allocation) -> _Mapping:
    problem = None
    for gpu in gpus:
        try:
            address = cuda().open_memory(gpu, wanted.handle)
        except FailedPreconditionError as error:
            problem = str(error)
        else:
            mapping = _Mapping(gpu, address, range(wanted.address, wanted.address + wanted.size))
            on_death(mapping, release_later, cuda().close_memory, gpu, address)
            return mapping
    raise TransportError(
        f"the peer's GPU memory cannot be opened here: {problem} (let both ends see its GPU, and "
        "give containers one IPC and process id namespace)"
    )


# A holder offers its events on all its sessions, and CUDA does not say that one may be opened
# twice. The key names the holder's process too, whose successor's handles may be the same.
_opened_events: WeakValueDictionary[tuple[bytes, bytes], Event] = WeakValueDictionary()
_opening_event = threading.Lock()


def _open_event(process: bytes, handle: bytes, gpu: int) -> Event:
    with _opening_event:
        if (event := _opened_events.get((process, handle))) is None:
            event = _opened_events[process, handle] = cuda().open_event(gpu, handle)
        return event


class Importer:
    """The reader's side: a peer's allocations and events, each opened once."""

    process: bytes  # the peer's

    def __init__(self, control: ControlChannel) -> None:
        self._control = control
        self._mappings: dict[int, _Mapping] = {}  # by the peer's id for the allocation
        self._events: dict[bytes, Event] = {}
        self._opening = asyncio.Lock()
        self._tasks = Tasks()
        self._census: asyncio.Task[None] | None = None

    async def sources(self, offer: CudaIpcOptions, targets: Sequence[Region]) -> list[Region]:
        gpu = targets[0].gpu
        assert gpu is not None
        mappings = [
            self._mappings.get(each.id) or await self._map(each, gpu) for each in offer.allocations
        ]
        ready = self._event(offer.event, mappings[0].gpu) if offer.event else None
        whole = [Region(m.address, len(m.remote), m, m.gpu, ready) for m in mappings]
        sizes = [target.nbytes for target in targets]
        return pieces_in([whole[index] for index in offer.piece_allocations], offer, sizes)

    def _event(self, handle: bytes, gpu: int) -> Event:
        if handle not in self._events:
            self._events[handle] = _open_event(self.process, handle, gpu)
        return self._events[handle]

    async def _map(self, wanted: CudaIpcOptions.Allocation, target_gpu: int) -> _Mapping:
        async with self._opening:
            if wanted.id not in self._mappings:
                await self._close_overlapping(wanted)
                # Through peer access if it can, so as to make no context on the source's GPU.
                gpus = dict.fromkeys([target_gpu, await find(wanted.gpu)])
                known_gpus = [gpu for gpu in gpus if gpu is not None]
                mapping = await waiters.run(partial(_open, known_gpus, wanted))
                self._mappings[wanted.id] = mapping
                if self._census is None or self._census.done():
                    self._census = self._tasks.spawn(self._close_the_freed())
            return self._mappings[wanted.id]

    async def _close_overlapping(self, wanted: CudaIpcOptions.Allocation) -> None:
        """What lay at those addresses has been freed, and CUDA may refuse to map them twice."""
        end = wanted.address + wanted.size
        stale = [
            known
            for known, mapping in self._mappings.items()
            if mapping.remote.start < end and wanted.address < mapping.remote.stop
        ]
        for known in stale:
            del self._mappings[known]
        if stale:
            await released()

    async def _close_the_freed(self) -> None:
        """Ask the peer what it has freed: an open handle keeps that memory from the device."""
        with suppress(TensorexError):
            while self._mappings:
                await asyncio.sleep(CENSUS_SECONDS)
                opened = {known: each.remote.start for known, each in self._mappings.items()}
                answer = await self._control.ask(CudaIpcCensus(allocations=opened))
                for freed in unpack(answer, CudaIpcCensus).allocations:
                    self._mappings.pop(freed, None)

    async def close(self) -> None:
        await self._tasks.close()
        self._mappings.clear()
        self._events.clear()


def _here() -> CudaIpcPlace:
    boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    # The pid tells apart children that were forked after the import, which share _PROCESS.
    return CudaIpcPlace(boot=boot, process=_PROCESS + os.getpid().to_bytes(4))


class CudaIpcTransport(Transport):
    name = "cuda_ipc"

    async def start(self) -> None:
        # No more than this, since a worker that never sees a GPU tensor must not load CUDA.
        if not is_installed():
            raise TransportError(
                "CuPy is not installed: it comes with the extra `cuda12` or `cuda13`"
            )

    def manager(self, control: ControlChannel) -> RemoteMemoryManager:
        return CudaIpcManager(control, self.context.allocator)


class CudaIpcManager(PromptManager):
    window_bytes = devices.BUFFER_BYTES
    gpu_only = True

    def __init__(self, control: ControlChannel, allocator: Allocator) -> None:
        super().__init__(control)
        self._allocator = allocator
        self._exporter, self._importer = Exporter(), Importer(control)
        self._in_one_process = False

    async def start(self) -> None:
        there = unpack(await self.control.ask(_here()), CudaIpcPlace)
        if there.boot != _here().boot:
            raise TransportError("the two ends are not on one host")
        self._importer.process = there.process

    async def stop(self) -> None:
        await self._importer.close()

    async def answer(self, question: Packed) -> Message:
        if holds(question, CudaIpcPlace):
            self._in_one_process = unpack(question, CudaIpcPlace) == _here()
            return _here()
        freed = CudaIpcCensus()
        for known, address in unpack(question, CudaIpcCensus).allocations.items():
            found = cuda().allocation(address)
            if found is None or found.id != known:
                freed.allocations[known] = address
        return freed

    def offer(self, regions: Sequence[Region]) -> tuple[CudaIpcOptions, Callable[[], object]]:
        gpu = regions[0].gpu
        if gpu is None or any(region.gpu is None for region in regions):
            raise NeedsStagingError("this transport reaches GPU memory only")
        options = CudaIpcOptions()
        if self._in_one_process:
            options.ticket = secrets.randbits(64) or 1
            _own_offers[options.ticket] = regions
            return options, partial(_own_offers.pop, options.ticket)
        bases = self._exporter.describe(regions, options)
        describe_pieces(options, regions, bases, self.control, LEAST_EXTENT_BYTES)
        if not (events := pending(regions)):
            return options, lambda: None
        shared = _ipc_event_behind(events, gpu)
        options.event = shared.handle
        return options, shared.release

    @asynccontextmanager
    async def transport_options_from_tensor(
        self, regions: Sequence[Region]
    ) -> AsyncIterator[CudaIpcOptions]:
        options, end = await self._offer_when_it_can(regions)
        try:
            yield options
        finally:
            end()

    async def _offer_when_it_can(
        self, regions: Sequence[Region]
    ) -> tuple[CudaIpcOptions, Callable[[], object]]:
        with suppress(_MustWaitError):
            return self.offer(regions)
        await self._exporter.export(regions)
        with suppress(_MustWaitError):
            return self.offer(regions)
        await wait_until_ready(regions)  # since it lacks an IPC event
        return self.offer(regions)

    async def tensor_from_transport_options(
        self, options: Packed, targets: Sequence[Region]
    ) -> None:
        offer = unpack(options, CudaIpcOptions)
        await load()
        if not offer.ticket:
            await self._allocator.copy(await self._importer.sources(offer, targets), targets)
        elif offer.ticket in _own_offers:
            await self._allocator.copy(_own_offers[offer.ticket], targets)
        else:
            raise LeaseLostError("the offer was withdrawn")
