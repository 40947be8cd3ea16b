"""The free ranges of one slab, indexed so that their number does not slow an allocation."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import NamedTuple


class Extent(NamedTuple):
    offset: int
    size: int


class FreeList:
    def __init__(self) -> None:
        self.nbytes = 0
        self._by_offset: list[Extent] = []  # never adjacent
        self._by_size: list[tuple[int, int]] = []

    def best_fit(self, nbytes: int) -> Extent | None:
        place = bisect_left(self._by_size, (nbytes, 0))
        return Extent(*self._by_size[place][::-1]) if place < len(self._by_size) else None

    def largest_below(self, end: int) -> int:
        """The size of the largest piece that lies before `end`, after which everything is free."""
        return max((min(size, end - offset) for size, offset in self._by_size[-2:]), default=0)

    def add(self, offset: int, nbytes: int) -> None:
        place, end = bisect_left(self._by_offset, (offset, 0)), offset + nbytes
        for each in self._by_offset[max(0, place - 1) : place + 1]:
            if each.offset == end or sum(each) == offset:
                self._remove(each)
                offset, end = min(offset, each.offset), max(end, sum(each))
        self._insert(Extent(offset, end - offset))

    def cut(self, extent: Extent, nbytes: int) -> None:
        """Take the first bytes of an extent."""
        self._remove(extent)
        if extent.size > nbytes:
            self._insert(Extent(extent.offset + nbytes, extent.size - nbytes))

    def drain(self) -> Iterator[Extent]:
        while self._by_offset:
            self._remove(last := self._by_offset[-1])
            yield last

    def _insert(self, extent: Extent) -> None:
        insort(self._by_offset, extent)
        insort(self._by_size, (extent.size, extent.offset))
        self.nbytes += extent.size

    def _remove(self, extent: Extent) -> None:
        del self._by_offset[bisect_left(self._by_offset, extent)]
        del self._by_size[bisect_left(self._by_size, (extent.size, extent.offset))]
        self.nbytes -= extent.size
