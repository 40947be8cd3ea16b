"""The device memory of one worker or client: its pools, and copies that involve a GPU."""

from __future__ import annotations

import logging
import mmap
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

from tensorex.concurrency import CapacityLimiter
from tensorex.errors import ResourceExhaustedError, TensorexError
from tensorex.memory.copies import MAX_JOB_BYTES
from tensorex.memory.extents import pair_up
from tensorex.memory.fences import reading
from tensorex.memory.gpu.cuda import Cuda
from tensorex.memory.gpu.driver import (
    cuda,
    has_idle_stream,
    load,
    own_stream,
    release_later,
    released,
)
from tensorex.memory.layouts import Layout
from tensorex.memory.pool import Pool, round_up
from tensorex.memory.ready_events import wait_until_ready
from tensorex.memory.regions import Region, Segment, batches, extents_of, select, total_size
from tensorex.memory.slabs import Block, Slab, on_death
from tensorex.memory.staging import StagingBlock
from tensorex.quantities import GIB, KIB, MIB
from tensorex.threads import hold_deadline, waiters

T = TypeVar("T")
log = logging.getLogger("tensorex")

SLAB_BYTES = 32 * MIB
_LEAST_SLAB_BYTES = 2 * MIB
IDLE_BYTES = GIB  # the idle memory that a pool is slow to give back
BUFFER_BYTES = 128 * MIB
BUFFERS = 4
SMALL_COPY_BYTES = 64 * KIB  # not worth pinning a buffer for
MAX_KERNEL_EXTENTS = 1 << 18  # bounds the table that one kernel is given
POLL_SECONDS = 500e-6  # that the loop waits for a copy within a GPU, before a thread takes over
MAX_POLLED_COPIES = 32  # more take the loop too long to queue


def _new_slab(gpu: int, nbytes: int) -> Slab:
    nbytes = round_up(nbytes, _LEAST_SLAB_BYTES)
    slab = Slab(cuda().allocate(gpu, nbytes), nbytes, gpu)
    on_death(slab, release_later, cuda().free, gpu, slab.address)
    return slab


class Devices:
    def __init__(self) -> None:
        self._pools: dict[int, Pool] = {}
        self._users_slabs: WeakSet[Slab] = WeakSet()
        self._newest_users_slab: dict[int, Slab] = {}  # for small arrays, on each GPU
        self.staging_limiter = CapacityLimiter(BUFFERS)
        self._pinned: dict[Block, int | None] = {}  # with the GPU; None if pinning failed
        self._pinning = threading.Lock()

    @property
    def pool_bytes(self) -> int:
        pooled = sum(pool.nbytes for pool in self._pools.values())
        return pooled + sum(slab.nbytes for slab in self._users_slabs)

    async def allocate(self, gpu: int, nbytes: int) -> Block:
        await load([gpu])
        if gpu not in self._pools:
            self._pools[gpu] = Pool(partial(_new_slab, gpu), SLAB_BYTES, IDLE_BYTES)
        return await self.with_room(partial(self._pools[gpu].allocate, nbytes))

    async def allocate_for_user(self, gpu: int, nbytes: int) -> Block:
        """Only the driver reuses this memory, once its whole slab has been freed.

        A user's kernels may outlive their array. A wait for the whole device would invalidate a
        graph capture, and CUDA does not promise that freeing some other allocation waits for them.
        """
        await load([gpu])
        nbytes, slab = round_up(nbytes or 1, mmap.PAGESIZE), self._newest_users_slab.get(gpu)
        if slab is None or slab.used_up_to + nbytes > slab.nbytes:
            slab = await self.with_room(partial(waiters.run, partial(_new_slab, gpu, nbytes)))
            self._users_slabs.add(slab)
            if slab.nbytes == _LEAST_SLAB_BYTES:  # a small array must not keep a large one's slab
                self._newest_users_slab[gpu] = slab
        return Block(slab, slab.used_up_to, nbytes, lambda _: None)

    async def with_room(self, allocate: Callable[[], Awaitable[T]]) -> T:
        """If the GPU is full, give every idle slab back to the driver and try once more."""
        try:
            return await allocate()
        except ResourceExhaustedError:
            self.trim(everything=True)
            await released()
            return await allocate()

    @asynccontextmanager
    async def buffer(self, gpu: int, nbytes: int) -> AsyncIterator[Region]:
        """A staging buffer on a GPU, of up to BUFFER_BYTES."""
        await self.staging_limiter.take(1)
        try:
            yield (await self.allocate(gpu, nbytes)).region()
        finally:
            self.staging_limiter.give(1)

    async def copy(self, gpu: int, sources: Sequence[Region], targets: Sequence[Region]) -> None:
        """Copy on streams of one GPU. The regions are held until the device has finished.

        If a source or its target is scattered, both must be on that GPU.
        """
        regions = [*sources, *targets]
        await load()
        await wait_until_ready(regions)
        is_quick = len(targets) <= MAX_POLLED_COPIES and has_idle_stream(gpu)
        if is_quick and all(each.gpu == gpu and not each.is_scattered for each in regions):
            return await _copy_from_the_loop(gpu, sources, targets)

        peers = {source.gpu for source in sources if source.gpu is not None} - {gpu}
        ends = sources[0].owner, targets[0].owner
        # Staging buffers are pinned when a GPU first fills or drains one. No other host memory is.
        staging = next((block for block in ends if isinstance(block, StagingBlock)), None)

        def move(batch: list[Segment]) -> None:
            if staging is not None and total_size(targets) > SMALL_COPY_BYTES:
                self._pin(gpu, staging)
            for peer in peers:
                cuda().enable_peer_access(gpu, peer)
            origins, destinations = select(sources, batch), select(targets, batch)
            with reading(sources[0].fence), own_stream(gpu) as stream:
                _queue_copies(gpu, stream, origins, destinations)

        # The driver copies unpinned memory on the calling thread, so spread that over threads.
        unpinned = staging is None and any(region.gpu is None for region in regions)
        if any(region.is_scattered for region in regions):
            work = _launches(sources, targets)
        else:
            sizes = enumerate(target.nbytes for target in targets)
            work = batches(sizes, MAX_JOB_BYTES if unpinned else 16 * GIB)
        await waiters.share([partial(move, batch) for batch in work])

    async def rearrange(self, gpu: int, source: Layout, target: Layout) -> None:
        def move() -> None:
            with own_stream(gpu) as stream:
                cuda().rearrange(stream, source, target)

        await load()
        await wait_until_ready([source, target])
        await waiters.run(move)

    def _pin(self, gpu: int, block: Block) -> None:
        if block not in self._pinned:
            with self._pinning:
                if block not in self._pinned:
                    self._pinned[block] = gpu if _try_to_pin(block, gpu) else None

    def trim(self, *, everything: bool = False) -> None:
        for pool in self._pools.values():
            pool.trim(everything=everything)
        for gpu, slab in list(self._newest_users_slab.items()):
            if not slab.live_blocks():
                del self._newest_users_slab[gpu]

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()
        self._newest_users_slab.clear()
        while self._pinned:
            release_later(_unpin, cuda(), *self._pinned.popitem())


async def _copy_from_the_loop(
    gpu: int, sources: Sequence[Region], targets: Sequence[Region]
) -> None:
    """A GPU copies hundreds of megabytes in the time that two changes of thread would take."""
    with ExitStack() as copying:
        copying.enter_context(reading(sources[0].fence))
        stream = copying.enter_context(own_stream(gpu))
        _queue_copies(gpu, stream, sources, targets)
        if not cuda().poll(gpu, stream, hold_deadline(POLL_SECONDS)):
            await waiters.run(copying.close)  # which opens the fence even if this loop is blocked


def _launches(sources: Sequence[Region], targets: Sequence[Region]) -> Iterator[list[Segment]]:
    """Cut by the number of extents, so that one leaf with short ones does not cut up the others."""
    batch: list[Segment] = []
    extents_left = MAX_KERNEL_EXTENTS
    for index, (source, target) in enumerate(zip(sources, targets, strict=True)):
        offset, extent_bytes = 0, min(source.extent_bytes, target.extent_bytes)
        while offset < target.nbytes:
            taken = min(target.nbytes - offset, extents_left * extent_bytes)
            batch.append((index, offset, taken))
            offset += taken
            extents_left -= -(-taken // extent_bytes)
            if not extents_left:
                yield batch
                batch, extents_left = [], MAX_KERNEL_EXTENTS
    if batch:
        yield batch


def _follows(region: Region, before: Region) -> bool:
    """Regions of two owners may touch, but one memcpy must not span two allocations."""
    return region.owner is before.owner and region.address == before.address + before.nbytes


def _queue_copies(
    gpu: int, stream: Any, sources: Sequence[Region], targets: Sequence[Region]
) -> None:
    moves: list[tuple[int, int, int]] = []
    origins, destinations = [], []
    last: tuple[Region, Region] | None = None
    for source, target in zip(sources, targets, strict=True):
        if source.is_scattered or target.is_scattered:
            origins.append(source)
            destinations.append(target)
            continue
        # The layers of a request lie back to back in its buffers.
        if last is not None and _follows(source, last[0]) and _follows(target, last[1]):
            moves[-1] = (*moves[-1][:2], moves[-1][2] + target.nbytes)
        else:
            moves.append((target.address, source.address, target.nbytes))
        last = source, target
    cuda().copy(gpu, stream, moves)
    if origins:
        cuda().copy_extents(gpu, stream, *pair_up(extents_of(origins), extents_of(destinations)))


def _try_to_pin(block: Block, gpu: int) -> bool:
    try:
        cuda().pin(gpu, block.address, block.nbytes)
    except TensorexError as error:
        log.warning("a staging buffer cannot be pinned, so copies are slower: %s", error)
        return False
    return True


def _unpin(driver: Cuda, block: Block, gpu: int | None) -> None:
    if gpu is not None:
        driver.unpin(gpu, block.address)
