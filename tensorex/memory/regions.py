"""Regions: contiguous ranges of memory, each with the owner that keeps it valid."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Protocol, TypeAlias

from tensorex.memory.fences import Fence
from tensorex.memory.ready_events import ReadyEvent

Segment: TypeAlias = tuple[int, int, int]  # a region's index, an offset into it, a size

# The address space, by address. Slicing it costs a quarter of a call through ctypes.
MEMORY = memoryview((ctypes.c_char * (1 << 62)).from_address(0)).cast("B")


class Allocation(NamedTuple):
    """Host memory whose pages stay the same for as long as `anchor` lives.

    Registrations are cached by a weak reference to the anchor, because an address can be reused.
    """

    anchor: object
    address: int
    nbytes: int


class Owner(Protocol):
    """Keeps memory valid while it is referenced."""

    def allocation(self) -> Allocation | None:
        """The allocation that holds the memory, if its life can be followed."""


@dataclass(slots=True, weakref_slot=True, eq=False)
class Region:
    address: int
    nbytes: int
    owner: Owner
    gpu: int | None = None  # None is the host
    ready: ReadyEvent | None = None
    fence: Fence | None = None  # if the memory is lent

    def slice(self, offset: int, nbytes: int) -> Region:
        if offset < 0 or nbytes < 0 or offset + nbytes > self.nbytes:
            raise ValueError(f"bytes {offset}+{nbytes} lie outside a region of {self.nbytes}")
        return Region(self.address + offset, nbytes, self.owner, self.gpu, self.ready, self.fence)

    def view(self) -> memoryview:
        """The bytes of a host region. The view is valid only while the region is referenced."""
        assert self.gpu is None
        return MEMORY[self.address : self.address + self.nbytes]

    @property
    def __array_interface__(self) -> dict[str, Any]:
        assert self.gpu is None
        data = (self.address, False)
        return {"version": 3, "shape": (self.nbytes,), "typestr": "|u1", "data": data}


def total_size(regions: Iterable[Region]) -> int:
    return sum(region.nbytes for region in regions)


def overlap(regions: Sequence[Region]) -> bool:
    spans = sorted((each.address, each.nbytes) for each in regions if each.nbytes)
    return any(start + size > following for (start, size), (following, _) in pairwise(spans))


def carve(region: Region, sizes: Iterable[int], alignment: int = 1) -> list[Region]:
    """Consecutive slices of a region, each at a multiple of `alignment`."""
    slices, offset = [], 0
    for size in sizes:
        slices.append(region.slice(offset, size))
        offset += size + -size % alignment
    return slices


def batches(
    sizes: Iterable[tuple[int, int]], max_bytes: int, max_segments: int = 1024
) -> Iterator[list[Segment]]:
    """Cut regions, given as (index, size), into bounded batches of segments.

    The default number of segments is what one vectored system call takes.
    """
    batch: list[Segment] = []
    bytes_left = max_bytes
    for index, size in sizes:
        offset = 0
        while offset < size:
            taken = min(size - offset, bytes_left)
            batch.append((index, offset, taken))
            offset += taken
            bytes_left -= taken
            if bytes_left == 0 or len(batch) == max_segments:
                yield batch
                batch, bytes_left = [], max_bytes
    if batch:
        yield batch


def select(
    regions: Sequence[Region] | Mapping[int, Region], segments: Iterable[Segment]
) -> list[Region]:
    return [regions[index].slice(offset, size) for index, offset, size in segments]
