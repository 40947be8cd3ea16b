"""Recycles memory, because a first touch of a page costs many times a copy into it."""

from __future__ import annotations

import asyncio
import mmap
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from tensorex.memory.free_list import Extent, FreeList
from tensorex.memory.range_locks import Range, without
from tensorex.memory.slabs import Block, BlockUsage, Slab
from tensorex.threads import waiters

IDLE_SECONDS = 5.0  # before idle memory above the limit goes back to the system
LONG_IDLE_SECONDS = 60.0  # before the rest does
RECLAIM_SECONDS = 0.1  # between the looks that allocations take at withheld ranges
FRUITLESS_LOOKS = 64  # in a slab at one time, so that many kept results do not stall the loop


def round_up(nbytes: int, multiple: int) -> int:
    return -(-nbytes // multiple) * multiple


@dataclass(eq=False)
class _Arena:
    """The pool's book-keeping for one slab."""

    slab: Slab
    free: FreeList = field(default_factory=FreeList)
    blocks: int = 0
    withheld: deque[Range] = field(default_factory=deque)  # some process may still see these
    is_retired: bool = False
    idle_since: float = field(default_factory=time.monotonic)

    @property
    def is_unused(self) -> bool:
        """Whether the pool has no reason to keep the slab but to use it again."""
        return not (self.blocks or (self.withheld and self.slab.can_be_reclaimed()))

    @property
    def idle_bytes(self) -> int:
        """What retiring it would free. A GPU's slab can only be freed whole."""
        if self.slab.gpu is not None:
            return 0 if self.blocks else self.slab.nbytes
        return self.free.nbytes - (self.slab.nbytes - self.slab.used_up_to)

    def reclaim(self) -> None:
        """Free what no process sees any more of the withheld ranges. They take turns."""
        looks = FRUITLESS_LOOKS
        for _ in range(len(self.withheld)):
            looks -= not self.free_unseen(*self.withheld.popleft())
            if not looks:
                break

    def free_unseen(self, offset: int, nbytes: int) -> bool:
        """Withhold the rest. Returns whether there was any to free."""
        for piece in (unseen := self.slab.unseen(offset, nbytes)):
            self.take_back(*piece)
        self.withheld += without(offset, nbytes, unseen)
        return bool(unseen)

    def take_back(self, offset: int, nbytes: int) -> None:
        (self.slab.discard if self.is_retired else self.free.add)(offset, nbytes)

    def retire(self) -> None:
        """Free every range as soon as it is unused.

        None is used again, since a NIC or a GPU, here or at a borrower, may know its old pages.
        """
        self.is_retired = True
        for extent in self.free.drain():
            self.slab.discard(*extent)


class Pool:
    """Hands out blocks on one event loop, and takes each back when its last view has died."""

    def __init__(self, new_slab: Callable[[int], Slab], slab_bytes: int, idle_limit: int) -> None:
        self._new_slab, self._slab_bytes = new_slab, slab_bytes
        self.idle_limit: Callable[[], int] = lambda: idle_limit
        self._arenas: list[_Arena] = []
        self._retired: set[_Arena] = set()
        self._growing = asyncio.Lock()
        self._within_limit_at = self._reclaimed_at = time.monotonic()
        self._is_closed = False
        # Finalisers run on any thread and inside any statement, so all they do is append here.
        self._returned: deque[tuple[_Arena, int, int, BlockUsage]] = deque()

    @property
    def nbytes(self) -> int:
        return sum(arena.slab.nbytes for arena in (*self._arenas, *self._retired))

    @property
    def idle_bytes(self) -> int:
        self._collect()
        return sum(arena.idle_bytes for arena in self._arenas)

    def largest_gap(self) -> int:
        """The most that a small block can have without touching new pages."""
        self._collect()
        gaps = (
            arena.free.largest_below(arena.slab.used_up_to)
            for arena in self._arenas
            if arena.slab.nbytes <= self._slab_bytes
        )
        return max(gaps, default=0)

    async def allocate(self, nbytes: int) -> Block:
        nbytes = round_up(nbytes or 1, mmap.PAGESIZE)
        return self._cut(*self._best_fit(nbytes) or await self._grow(nbytes), nbytes)

    def allocate_now(self, nbytes: int) -> Block:
        """For a pool whose slabs are quick to make."""
        nbytes = round_up(nbytes or 1, mmap.PAGESIZE)
        fit = self._best_fit(nbytes) or self._add(self._new_slab(max(nbytes, self._slab_bytes)))
        return self._cut(*fit, nbytes)

    def _cut(self, arena: _Arena, extent: Extent, nbytes: int) -> Block:
        slab = arena.slab
        offset, touched = extent.offset, slab.used_up_to
        arena.free.cut(extent, nbytes)
        block = Block(slab, offset, nbytes, partial(self._return, arena, offset, nbytes))
        arena.blocks += 1
        if offset + nbytes > touched and slab.gpu is None:  # resident memory is about to grow
            self._shed()
        return block

    def _return(self, arena: _Arena, offset: int, nbytes: int, usage: BlockUsage) -> None:
        if not self._is_closed:
            return self._returned.append((arena, offset, nbytes, usage))
        for piece in arena.slab.unseen(offset, nbytes) if usage.may_be_seen else [(offset, nbytes)]:
            arena.slab.discard(*piece)

    async def _grow(self, nbytes: int) -> tuple[_Arena, Extent]:
        async with self._growing:  # many that miss at once need one slab, not one each
            if found := self._best_fit(nbytes):
                return found
            make = partial(self._new_slab, max(nbytes, self._slab_bytes))
            return self._add(await waiters.run(make))

    def _add(self, slab: Slab) -> tuple[_Arena, Extent]:
        self._arenas.append(arena := _Arena(slab))
        arena.free.add(0, slab.nbytes)
        return arena, Extent(0, slab.nbytes)

    def trim(self, *, everything: bool = False) -> None:
        """Give idle memory back to the system: what has had its time, or every unused slab."""
        self._collect()
        for arena in (*self._arenas, *self._retired):
            arena.reclaim()
        for arena in list(self._retired):
            self._forget_if_unused(arena)
        now = time.monotonic()
        if self.idle_bytes <= self.idle_limit():
            self._within_limit_at = now
        elif now - self._within_limit_at > IDLE_SECONDS:
            self._shed()
            self._within_limit_at = now
        for arena in [each for each in self._arenas if each.is_unused]:
            if everything or now - arena.idle_since > LONG_IDLE_SECONDS:
                self._retire(arena)

    def _shed(self) -> None:
        """Retire slabs until the idle memory is within its limit."""
        excess = sum(arena.idle_bytes for arena in self._arenas) - self.idle_limit()
        if excess <= 0:
            return
        for arena in sorted(self._arenas, key=lambda each: (each.blocks > 0, -each.idle_bytes)):
            # A slab that is retired while in use costs a file descriptor, so those get some slack.
            if arena.idle_bytes and excess > (self._slab_bytes if arena.blocks else 0):
                excess -= arena.idle_bytes
                self._retire(arena)

    def close(self) -> None:
        """Each slab lives on for as long as its blocks do."""
        self._is_closed, self.idle_limit = True, int
        self._collect()
        for arena in (*self._arenas, *self._retired):
            arena.retire()
            arena.slab.abandon()
        self._arenas.clear()
        self._retired.clear()

    def _best_fit(self, nbytes: int) -> tuple[_Arena, Extent] | None:
        self._collect()
        if (now := time.monotonic()) > self._reclaimed_at + RECLAIM_SECONDS:
            self._reclaimed_at = now
            for arena in (*self._arenas, *self._retired):
                if arena.withheld:
                    arena.reclaim()
        # A small block must not pin a slab that was made for one huge tensor.
        largest = max(self._slab_bytes, 4 * nbytes)
        fits = (
            (arena, extent)
            for arena in self._arenas
            if arena.slab.nbytes <= largest and (extent := arena.free.best_fit(nbytes))
        )
        return min(fits, key=lambda fit: fit[1].size, default=None)

    def _collect(self) -> None:
        for arena in [each for each in self._arenas if each.slab.is_private]:
            self._retire(arena)
        while self._returned:
            arena, offset, nbytes, usage = self._returned.popleft()
            arena.blocks -= 1
            arena.idle_since = time.monotonic()
            if usage.may_be_seen:
                arena.free_unseen(offset, nbytes)
                if arena.withheld and not (arena.is_retired or arena.slab.can_be_reclaimed()):
                    self._retire(arena)  # the kernel frees it when the last process lets go
            else:
                arena.take_back(offset, nbytes)
            self._forget_if_unused(arena)

    def _retire(self, arena: _Arena) -> None:
        arena.retire()
        self._arenas.remove(arena)
        self._retired.add(arena)
        self._forget_if_unused(arena)

    def _forget_if_unused(self, arena: _Arena) -> None:
        if arena in self._retired and arena.is_unused:
            self._retired.remove(arena)
            arena.slab.abandon()
