"""Follows the tensors that users hold in shared memory, so that one does not keep its neighbours.

Neighbouring leaves share a block, since a block and a loan for each would cost more than copying
them. They usually die together. If only some do, the others get blocks of their own.
"""

from __future__ import annotations

import mmap
import weakref
from collections import defaultdict
from collections.abc import Iterable
from functools import partial

from tensorex.memory.range_locks import guard, whole_pages
from tensorex.memory.regions import Region, total_size
from tensorex.memory.slabs import Block, SharedSlab, borrowed_block, live_slabs, shared_block

# The blocks that have gained or lost a result. Callbacks write here, on any thread.
_changed: dict[weakref.ref[Block], object] = {}
_postponed: weakref.WeakSet[Block] = weakref.WeakSet()  # their slabs could not free by locks


def mark_as_users(regions: Iterable[Region]) -> None:
    """Each region must be what its tensor refers to."""
    with guard:  # so that no result appears between a fork's preparation and the fork
        _split_changed()
        for region in regions:
            if isinstance(block := region.owner, Block):
                block.is_users = True
                if region.nbytes + mmap.PAGESIZE < block.nbytes:
                    (note := partial(_changed.__setitem__, weakref.ref(block)))(None)
                    block.results.append(weakref.ref(region, note))


def narrow(regions: Iterable[Region]) -> None:
    """Split the blocks of which some regions use little, as if no other result were in them."""
    by_block: dict[Block, list[Region]] = defaultdict(list)
    for region in regions:
        if (block := shared_block(region)) and block.is_users and region.nbytes:
            by_block[block].append(region)
    for block, its in by_block.items():
        if _is_sparse(block, its):
            with guard:
                if not _split(block, its):
                    block.results += map(weakref.ref, its)
                    _postponed.add(block)


def split_blocks() -> None:
    """Let go of each block of which results use less than seven eighths, and lock what they use."""
    with guard:
        _split_changed()
        for block in list(_postponed):
            _split_results(block)


def split_every_block() -> None:
    """For a node that closes, since no other may be left to do so when results are dropped."""
    with guard:
        for slab in live_slabs():
            for block in slab.live_blocks():
                if block.results:
                    _split_results(block)


def _split_changed() -> None:
    while _changed:
        if (block := _changed.popitem()[0]()) and _is_sparse(block, _live_results(block)):
            _split_results(block)


def _live_results(block: Block) -> list[Region]:
    regions = [region for reference in block.results if (region := reference())]
    block.results = [each for each in block.results if each()]
    return regions


def _is_sparse(block: Block, regions: list[Region]) -> bool:
    return 8 * total_size(regions) < 7 * block.nbytes


def _split_results(block: Block) -> None:
    if (regions := _live_results(block)) and not _split(block, regions):
        return _postponed.add(block)
    block.results = []
    _postponed.discard(block)


def _split(block: Block, regions: list[Region]) -> bool:
    if not (isinstance(slab := block.slab, SharedSlab) and slab.frees_by_locks):
        return False
    block.usage.is_locked = True
    for region in regions:
        region.owner = _lock(slab, region)
    return True


def _lock(slab: SharedSlab, region: Region) -> Block:
    slab.hold(*(pages := whole_pages(region.address - slab.address, region.nbytes)))
    block = borrowed_block(slab, *pages, lambda _: slab.release(*pages))
    block.is_users = True
    return block
