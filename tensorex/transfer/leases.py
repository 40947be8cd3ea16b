"""A leased value, as its receiver sees it, wherever it is held."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tensorex.errors import TensorexError
from tensorex.memory.allocator import SMALL_BYTES, Allocator
from tensorex.memory.regions import Region
from tensorex.memory.slabs import shared_block
from tensorex.names import WorkerName
from tensorex.v1 import worker_pb2 as pb
from tensorex.values.descriptors import Descriptor
from tensorex.values.payloads import Payload, Progress

# Whether a user may have a value that was taken back. A future, while its receiver is asked.
Doubt: TypeAlias = bool | asyncio.Future[bool]


def memory_of(region: Region) -> pb.Memory:
    if region.gpu is not None:
        return pb.MEMORY_GPU
    return pb.MEMORY_POOL if shared_block(region) else pb.MEMORY_HOST


class Lease:
    """Open, fill, then claim, and have its feed consume it. Else the value is offered again.

    This one has its bytes at hand. A `Pull` must read them.
    """

    descriptor: Descriptor
    scalars = b""
    sequence = 0
    source: WorkerName
    incarnation = 0  # of its source
    destination_gpu: int | None = None  # the GPU in the sender's key
    allocator: Allocator
    payload: Payload | None = None
    carried: Sequence[tuple[str, int]] = ()  # bytes by transport
    claimed = True  # what is at hand is known to be the value
    adopted = False  # `fill` returned some of the holder's own memory
    kept = False  # and the holder now counts that as the receiver's
    is_relayed = False  # a daemon keeps memory for it until its lease ends
    exposed = False  # a receiver further on has all that it needs to return the value
    is_work = False  # it was sent to any task, so another may get it if this one lets go
    lost: TensorexError | None = None
    on_lost: Callable[[TensorexError], Doubt | None] | None = None

    @property
    def memories(self) -> Sequence[int]:
        assert self.payload is not None
        return [memory_of(region) for region in self.payload.regions]

    async def open(self, gpu: bytes) -> None:
        """Learn where the bytes are. `gpu` is the UUID of the one that they are bound for."""

    async def fill(self, targets: Sequence[Region | None]) -> list[Region]:
        """Fill a region for each part: the one given, else one that is the receiver's to keep."""
        regions = await self.place(targets)
        await self.move(regions)
        return regions

    async def place(self, targets: Sequence[Region | None]) -> list[Region]:
        """The first half of `fill`, which finds the regions."""
        payload = self._at_hand()
        if payload.exclusive:
            pairs = zip(payload.regions, targets, strict=True)
            targets = [t or (source if shared_block(source) else None) for source, t in pairs]
        return await self.allocator.complete(self.descriptor.sizes, targets)

    async def move(self, regions: Sequence[Region], arrival: Progress | None = None) -> None:
        """The second half, which may report its progress."""
        payload = self._at_hand()
        if payload.arrival is not None:
            await payload.arrival.until()
        sources = payload.regions
        moved = [index for index, region in enumerate(regions) if region is not sources[index]]
        await self.allocator.copy([sources[i] for i in moved], [regions[i] for i in moved])

    async def claim(self, *, kept: bool = True) -> None:
        """Raise unless what was read is the value. `kept` says that a user gets those regions."""
        if (arrival := self._at_hand().arrival) is not None:
            await arrival.until()
            self._at_hand()

    def expose(self, *, adopted: bool) -> None:
        """A receiver further on has claimed it."""
        self.exposed = True

    def lose(self, error: TensorexError) -> Doubt:
        """The holder has taken the value back."""
        on_lost, self.on_lost, self.lost, self.payload = self.on_lost, None, error, None
        return (on_lost is not None and on_lost(error)) or False

    async def buffers_on(self, gpu: int | None) -> list[Region | None]:
        """Targets for a daemon, which keeps what lies on a GPU on one of its own, if given one."""
        sizes, parts = self.descriptor.sizes, [] if gpu is None else self._gpu_parts()
        made = await self.allocator.allocate([sizes[i] for i in parts], [gpu] * len(parts))
        placed = dict(zip(parts, made, strict=True))
        return [placed.get(index) for index in range(len(sizes))]

    @property
    def gpu_bytes(self) -> int:
        return sum(self.descriptor.sizes[index] for index in self._gpu_parts())

    def _gpu_parts(self) -> list[int]:
        """The parts that are worth keeping on a GPU on their way."""
        if self.descriptor.nbytes <= SMALL_BYTES:
            return []
        return [index for index, memory in enumerate(self.memories) if memory == pb.MEMORY_GPU]

    def _at_hand(self) -> Payload:
        if self.payload is None:
            assert self.lost is not None
            raise self.lost.reworded()
        return self.payload
