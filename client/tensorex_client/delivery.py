"""A leased value, as its receiver sees it, wherever it is held."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeAlias, TypeVar

from tensorex.errors import TensorexError
from tensorex.memory.regions import Region
from tensorex.memory.space import SMALL_BYTES, Space
from tensorex.v1 import worker_pb2 as pb

T = TypeVar("T")


class Delivery(ABC):
    """Fill, then claim, then consume. Unless it is consumed, the value is offered again."""

    manifest: bytes
    sizes: Sequence[int]
    memories: Sequence[int]
    destination_gpu: int | None  # the GPU in the sender's key
    receipt: pb.Receipt
    space: Space
    adopted = False  # `fill` returned some of the holder's own memory
    consumed = False

    @abstractmethod
    async def fill(self, targets: Sequence[Region | None]) -> list[Region]:
        """Fill a region for each part: the one given, else one that is the receiver's to keep."""

    @abstractmethod
    async def claim(self, *, kept: bool = True) -> None:
        """Raise unless what was read is the value. `kept` says that a user gets those regions."""

    async def consume(self) -> None:
        """The last await of a `recv`. The acknowledgement leaves as the delivery ends."""
        self.consumed = True

    def on_lost(self, callback: Callable[[TensorexError], None]) -> None:  # noqa: B027
        """Hear at once if the holder takes the value back, where that can be known."""

    async def buffers_on(self, gpu: int | None) -> list[Region | None]:
        """Targets for a daemon, which keeps what lies on a GPU on one of its own, if given one."""
        parts = [] if gpu is None else self._gpu_parts()
        made = await self.space.allocate([self.sizes[i] for i in parts], [gpu] * len(parts))
        placed = dict(zip(parts, made, strict=True))
        return [placed.get(index) for index in range(len(self.sizes))]

    @property
    def gpu_bytes(self) -> int:
        return sum(self.sizes[index] for index in self._gpu_parts())

    def _gpu_parts(self) -> list[int]:
        """The parts that are worth keeping on a GPU on their way."""
        if sum(self.sizes) <= SMALL_BYTES:
            return []
        return [index for index, memory in enumerate(self.memories) if memory == pb.MEMORY_GPU]

    async def _complete(self, targets: Sequence[Region | None]) -> list[Region]:
        """The targets, with new memory for those that are missing."""
        missing = [size for size, t in zip(self.sizes, targets, strict=True) if t is None]
        fresh = iter(await self.space.allocate(missing) if missing else ())
        return [target or next(fresh) for target in targets]


Use: TypeAlias = Callable[[Delivery], Awaitable[T]]
