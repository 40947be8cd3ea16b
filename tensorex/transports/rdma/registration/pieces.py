"""Cuts regions along the fixed grid on which their allocations are registered."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorex.memory.regions import Allocation, Region


class Cut(NamedTuple):
    """Some bytes of one piece of an allocation."""

    allocation: Allocation
    piece: int  # the piece's address
    piece_bytes: int
    address: int
    nbytes: int


class Transient:
    """The anchor of memory whose life cannot be followed: it is registered for one transfer."""


def cut_up(regions: Sequence[Region], piece_bytes: int) -> list[Cut]:
    cuts = []
    for run in _runs(regions):
        allocation = _allocation_of(run)
        limit = allocation.address + allocation.nbytes
        address, end = run.address, run.address + run.nbytes
        while address < end:
            piece = address - (address - allocation.address) % piece_bytes
            size = min(piece_bytes, limit - piece)
            nbytes = min(end, piece + size) - address
            cuts.append(Cut(allocation, piece, size, address, nbytes))
            address += nbytes
    return cuts


def _runs(regions: Sequence[Region]) -> Iterator[Region]:
    """Join neighbours, such as the parts of a staged window."""
    run = None
    for region in regions:
        if run and region.owner is run.owner and region.address == run.address + run.nbytes:
            run.nbytes += region.nbytes
            continue
        if run:
            yield run
        run = region.slice(0, region.nbytes)
    if run:
        yield run


def _allocation_of(region: Region) -> Allocation:
    found = region.owner.allocation()
    if found is not None and 0 <= region.address - found.address <= found.nbytes - region.nbytes:
        return found
    return Allocation(Transient(), region.address, region.nbytes)
