"""The reader's side: a peer's allocations and events, each opened once."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from tensorex.concurrency import Tasks
from tensorex.errors import FailedPreconditionError, TensorexError, TransportError
from tensorex.memory.gpu.cuda import Event
from tensorex.memory.gpu.driver import cuda, find, release_later, released
from tensorex.memory.regions import Region
from tensorex.memory.slabs import on_death
from tensorex.threads import waiters
from tensorex.transports.base import ControlChannel, unpack
from tensorex.v1.cuda_ipc_pb2 import CudaIpcCensus, CudaIpcOptions

CENSUS_SECONDS = 1.0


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


class Importer:
    def __init__(self, line: ControlChannel) -> None:
        self._line = line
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
        places = zip(offer.piece_allocations, offer.piece_offsets, targets, strict=True)
        return [whole[index].slice(offset, target.nbytes) for index, offset, target in places]

    def _event(self, handle: bytes, gpu: int) -> Event:
        if handle not in self._events:
            self._events[handle] = cuda().open_event(gpu, handle)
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
        """An open handle keeps the memory from going back to the device."""
        with suppress(TensorexError):
            while self._mappings:
                await asyncio.sleep(CENSUS_SECONDS)
                opened = {known: each.remote.start for known, each in self._mappings.items()}
                answer = await self._line.ask(CudaIpcCensus(allocations=opened))
                for freed in unpack(answer, CudaIpcCensus).allocations:
                    self._mappings.pop(freed, None)

    async def close(self) -> None:
        await self._tasks.close()
        self._mappings.clear()
        self._events.clear()
