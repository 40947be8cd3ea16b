"""A few reused buffers for memory that a transport cannot reach."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tensorex.concurrency import CapacityLimiter
from tensorex.memory.regions import Region
from tensorex.memory.slabs import Block, SharedSlab
from tensorex.quantities import MIB

READ_WINDOW_BYTES = 8 * MIB  # the part of a buffer that a host transfer uses, and so touches
BUFFER_BYTES = 32 * MIB  # a GPU fills that in less time than it takes to ask for it
BUFFERS = 16


class StagingBlock(Block):
    """A transport must not refuse one of these, since there is nothing to fall back on."""


class Staging:
    """Each buffer is a slab of its own, so that it is shared and registered just once."""

    def __init__(self) -> None:
        self.limiter = CapacityLimiter(BUFFERS)
        self._idle: list[Block] = []

    @asynccontextmanager
    async def buffer(self) -> AsyncIterator[Region]:
        await self.limiter.take(1)
        try:
            block = self._idle.pop() if self._idle else self._new_block()
            try:
                yield block.region()
            finally:
                self._idle.append(block)
        finally:
            self.limiter.give(1)

    def close(self) -> None:
        self._idle.clear()

    @staticmethod
    def _new_block() -> Block:
        return StagingBlock(SharedSlab.create(BUFFER_BYTES), 0, BUFFER_BYTES, lambda _: None)
