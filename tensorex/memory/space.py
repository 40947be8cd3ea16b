"""All the memory of one worker or client."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorex.memory.copies import copy_on_host, rearrange_on_host
from tensorex.memory.layouts import Layout, region_of
from tensorex.memory.pool import Pool, round_up
from tensorex.memory.regions import Region
from tensorex.memory.slabs import SharedSlab
from tensorex.memory.staging import Staging
from tensorex.quantities import KIB, MIB

SMALL_BYTES = 64 * KIB  # values up to this size ride in the control message
ALIGNMENT = 64  # JAX copies what is aligned to less
SLAB_BYTES = 128 * MIB
SHARED_BLOCK_BYTES = 4 * MIB  # the most that keeping one small leaf of a tree can pin


class Space:
    def __init__(self, idle_limit: int) -> None:
        self.pool = Pool(SharedSlab.create, SLAB_BYTES, idle_limit)
        # Apart, so that two ends that stage towards each other cannot starve one another.
        self.outbound, self.inbound = Staging(), Staging()

    async def allocate(self, sizes: Sequence[int]) -> list[Region]:
        """Aligned regions for the parts of one value."""
        if sum(sizes) <= SMALL_BYTES:
            raw = region_of(np.empty(_padded(sizes) + ALIGNMENT, np.uint8))
            skip = -raw.address % ALIGNMENT
            return _lay_out(raw.slice(skip, raw.nbytes - skip), sizes)
        regions: list[Region] = []
        for group in _neighbours(sizes):
            block = await self.pool.allocate(_padded(group))
            regions += _lay_out(block.region(), group)
        return regions

    async def copy(self, sources: Sequence[Region], targets: Sequence[Region]) -> None:
        """Fill each target from its source. Nothing is touched once the call has ended."""
        await copy_on_host(sources, targets)

    async def rearrange(self, source: Layout, target: Layout) -> None:
        await rearrange_on_host(source, target)

    def trim(self) -> None:
        self.pool.trim()

    def close(self) -> None:
        for part in (self.pool, self.outbound, self.inbound):
            part.close()


def _padded(sizes: Sequence[int]) -> int:
    return sum(round_up(size, ALIGNMENT) for size in sizes)


def _lay_out(region: Region, sizes: Sequence[int]) -> list[Region]:
    regions, offset = [], 0
    for size in sizes:
        regions.append(region.slice(offset, size))
        offset += round_up(size, ALIGNMENT)
    return regions


def _neighbours(sizes: Sequence[int]) -> list[list[int]]:
    """Group consecutive parts that may share a block."""
    groups: list[list[int]] = []
    room = -1
    for size in sizes:
        if size > room:
            groups.append([])
            room = SHARED_BLOCK_BYTES
        groups[-1].append(size)
        room -= size
    return groups
