"""Recycles memory, because a first touch of a page costs many times a copy into it."""

from __future__ import annotations

import asyncio
import mmap
import time
from bisect import bisect
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from tensorex.memory.slabs import Block, BlockUsage, Slab
from tensorex.threads import waiters

IDLE_SECONDS = 5.0  # before idle memory above the limit goes back to the system
LONG_IDLE_SECONDS = 60.0  # before the rest does


def round_up(nbytes: int, multiple: int) -> int:
    return -(-nbytes // multiple) * multiple


class _Extent(NamedTuple):
    offset: int
    size: int


@dataclass(eq=False)
class _Arena:
    """The pool's book-keeping for one slab."""

    slab: Slab
    free: list[_Extent]  # in order and never adjacent
    blocks: int = 0
    retired: bool = False
    idle_since: float = field(default_factory=time.monotonic)

    def cut(self, extent: _Extent, nbytes: int) -> int:
        offset, size = extent
        place = self.free.index(extent)
        rest = _Extent(offset + nbytes, size - nbytes)
        self.free[place : place + 1] = [rest] if rest.size else []
        self.blocks += 1
        return offset

    def merge_free(self, offset: int, nbytes: int) -> None:
        first = last = bisect(self.free, (offset, nbytes))
        end = offset + nbytes
        if first and sum(self.free[first - 1]) == offset:
            first -= 1
            offset = self.free[first].offset
        if last < len(self.free) and self.free[last].offset == end:
            end += self.free[last].size
            last += 1
        self.free[first:last] = [_Extent(offset, end - offset)]

    def discard_free(self) -> None:
        while self.free:
            self.slab.discard(*self.free.pop())


class Pool:
    """Hands out blocks on one event loop, and takes each back when its last view has died."""

    def __init__(self, new_slab: Callable[[int], Slab], slab_bytes: int, idle_limit: int) -> None:
        self._new_slab, self._slab_bytes, self._idle_limit = new_slab, slab_bytes, idle_limit
        self._arenas: list[_Arena] = []
        self._growing = asyncio.Lock()
        # Finalisers run on any thread and inside any statement, so all they do is append here.
        self._returned: deque[tuple[_Arena, int, int, BlockUsage]] = deque()

    @property
    def nbytes(self) -> int:
        return sum(arena.slab.nbytes for arena in self._arenas)

    async def allocate(self, nbytes: int) -> Block:
        nbytes = round_up(max(nbytes, 1), mmap.PAGESIZE)
        return self._cut(*self._best_fit(nbytes) or await self._grow(nbytes), nbytes)

    def allocate_now(self, nbytes: int) -> Block:
        """For a pool whose slabs are quick to make."""
        nbytes = round_up(max(nbytes, 1), mmap.PAGESIZE)
        fit = self._best_fit(nbytes) or self._add(self._new_slab(max(nbytes, self._slab_bytes)))
        return self._cut(*fit, nbytes)

    def _cut(self, arena: _Arena, extent: _Extent, nbytes: int) -> Block:
        offset = arena.cut(extent, nbytes)
        returned = self._returned
        return Block(
            arena.slab,
            offset,
            nbytes,
            lambda usage: returned.append((arena, offset, nbytes, usage)),
        )

    async def _grow(self, nbytes: int) -> tuple[_Arena, _Extent]:
        async with self._growing:  # many that miss at once need one slab, not one each
            if found := self._best_fit(nbytes):
                return found
            make = partial(self._new_slab, max(nbytes, self._slab_bytes))
            return self._add(await waiters.run(make))

    def _add(self, slab: Slab) -> tuple[_Arena, _Extent]:
        whole = _Extent(0, slab.nbytes)
        self._arenas.append(_Arena(slab, [whole]))
        return self._arenas[-1], whole

    def trim(self, *, everything: bool = False) -> None:
        """Give idle slabs back to the system: those whose time is up, or all of them."""
        self._collect()
        idle = sorted((a for a in self._arenas if not a.blocks), key=lambda a: -a.idle_since)
        kept, now = 0, time.monotonic()
        for arena in idle:
            kept += arena.slab.nbytes
            timeout = IDLE_SECONDS if kept > self._idle_limit else LONG_IDLE_SECONDS
            if everything or now - arena.idle_since > timeout:
                self._arenas.remove(arena)

    def close(self) -> None:
        """Forget every slab. Each lives on for as long as its blocks do."""
        self._arenas.clear()
        self._returned.clear()
        self._returned = deque()

    def _best_fit(self, nbytes: int) -> tuple[_Arena, _Extent] | None:
        self._collect()
        # A small block must not pin a slab that was made for one huge tensor.
        largest = max(self._slab_bytes, 4 * nbytes)
        fits = (
            (arena, extent)
            for arena in self._arenas
            if arena.slab.nbytes <= largest
            for extent in arena.free
            if extent.size >= nbytes
        )
        return min(fits, key=lambda fit: fit[1].size, default=None)

    def _collect(self) -> None:
        while self._returned:
            arena, offset, nbytes, usage = self._returned.popleft()
            arena.blocks -= 1
            arena.idle_since = time.monotonic()
            if usage.retired:
                self._retire(arena)
            else:
                arena.merge_free(offset, nbytes)
            if arena.retired:
                arena.discard_free()
        for arena in [each for each in self._arenas if each.slab.is_private]:
            self._retire(arena)

    def _retire(self, arena: _Arena) -> None:
        """The kernel frees the slab when the last process lets go of it."""
        if not arena.retired:
            arena.retired = True
            self._arenas.remove(arena)
            arena.discard_free()
