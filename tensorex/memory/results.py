"""Follows the tensors that users hold in shared memory, so that one does not keep its neighbours.

Neighbouring leaves share a block, since a block and a loan for each would cost more than copying
them. They usually die together. If only some do, the others get blocks of their own.
"""

from __future__ import annotations

import mmap
import weakref
from collections.abc import Iterable
from functools import partial

from tensorex.memory.range_locks import guard, whole_pages
from tensorex.memory.regions import Region, total_size
from tensorex.memory.slabs import Block, SharedSlab, borrowed_block

# The blocks that have gained or lost a result. Callbacks write here, on any thread.
_changed: dict[weakref.ref[Block], object] = {}


def mark_as_users(regions: Iterable[Region]) -> None:
    """Each region must be what its tensor refers to."""
    with guard:  # so that no result appears between a fork's preparation and the fork
        split_blocks()
        for region in regions:
            if isinstance(block := region.owner, Block):
                block.is_users = True
                if region.nbytes + mmap.PAGESIZE < block.nbytes:
                    (note := partial(_changed.__setitem__, weakref.ref(block)))(None)
                    block.results.append(weakref.ref(region, note))


def split_blocks() -> None:
    """Let go of each block of which results use less than seven eighths, and lock what they use."""
    with guard:
        while _changed:
            if block := _changed.popitem()[0]():
                regions = [region for reference in block.results if (region := reference())]
                block.results = [each for each in block.results if each()]
                if 8 * total_size(regions) < 7 * block.nbytes:
                    _split(block, regions)


def _split(block: Block, regions: list[Region]) -> None:
    if regions and isinstance(slab := block.slab, SharedSlab) and slab.frees_by_locks:
        block.usage.is_locked, block.results = True, []
        for region in regions:
            region.owner = _lock(slab, region)


def _lock(slab: SharedSlab, region: Region) -> Block:
    slab.hold(*(pages := whole_pages(region.address - slab.address, region.nbytes)))
    block = borrowed_block(slab, *pages, lambda _: slab.release(*pages))
    block.is_users = True
    return block
