"""Eager data on an RDMA wire: the sender WRITEs each value straight into the receiver's pool.

The receiver posts tensor buffers, which are blocks of its pool, each for one value. The sender
queues a value, and every frame behind it, until a buffer that is large enough has been posted.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from typing import NamedTuple

import numpy as np

from tensorex.errors import LeaseLostError, NeedsStagingError, TensorexError, TransportError
from tensorex.memory.allocator import SHARED_BLOCK_BYTES, Allocator, lay_out, padded
from tensorex.memory.fences import check_open
from tensorex.memory.pool import round_up
from tensorex.memory.ready_events import pending
from tensorex.memory.regions import Region
from tensorex.quantities import MIB
from tensorex.quoting import quoted
from tensorex.transports.rdma.device.devices import Counters
from tensorex.transports.rdma.device.spans import Span, pair_up, size_of, subrange, to_options
from tensorex.transports.rdma.registration.registry import Registry
from tensorex.transports.rdma.wire.rings import Kind, Outbox
from tensorex.transports.rdma.wire.tasks import Job, begin
from tensorex.transports.rdma.wire.writes import Grant, Windows
from tensorex.transports.wire import EagerData
from tensorex.v1.rdma_pb2 import RdmaNotice, RdmaWant


class RdmaContext(NamedTuple):
    allocator: Allocator
    counters: Counters
    exposed: Registry  # of memory that wires open windows onto, on their device
    # Keeps memory registered for this end to write from, and says with which device.
    sources: Callable[[Sequence[Region]], AbstractAsyncContextManager[tuple[int, list[Span]]]]
    quota_bytes: int  # how much of both kinds can be registered at once
    serves_gpus: bool  # no other device can be nearer to a GPU


MAX_EAGER_BYTES = 16 * MIB  # beyond this, a READ's round trips are lost in the transfer
POSTED_BYTES = 16 * MIB  # in all, as far as the number of buffers allows
FEWEST, MOST = 2, 16
OVERSIZE = 4  # a buffer of this many times its value's size is much too large
SHRINK_AFTER = 16  # such values in a row


class _Buffer(NamedTuple):
    region: Region
    registered: AsyncExitStack
    grant: Grant


class TensorBuffers:
    """None is posted until the peer wants one, since most wires never carry cargo."""

    def __init__(self, rdma: RdmaContext, outbox: Outbox, windows: Windows) -> None:
        self._rdma, self._outbox, self._windows = rdma, outbox, windows
        self._size = 0  # of those to be posted
        self._posted: deque[_Buffer] = deque()
        self._revoking: deque[_Buffer] = deque()  # no other value may have their blocks yet
        self._much_smaller: list[int] = []
        self.job = Job()

    def on_want(self, want: RdmaWant) -> None:
        if not 0 < want.nbytes <= MAX_EAGER_BYTES:
            raise TransportError(f"the peer wants a tensor buffer of {want.nbytes} bytes")
        for _ in range(want.returned):
            self._take_oldest()
        if want.nbytes > self._size:
            self._rdma.counters.regrows += bool(self._size)
            self._resize(want.nbytes)
        self._replenish()

    def on_cargo(self, nbytes: int) -> EagerData:
        buffer = self._take_oldest()
        if not 0 < nbytes <= buffer.nbytes:
            raise TransportError(f"the peer wrote {nbytes} bytes to a buffer of {buffer.nbytes}")
        if nbytes * OVERSIZE > self._size:
            self._much_smaller.clear()
        else:
            self._much_smaller.append(nbytes)
            if len(self._much_smaller) == SHRINK_AFTER:
                self._resize(max(self._much_smaller))
        self._replenish()
        # Whoever keeps the value keeps the whole block.
        keepable = buffer.nbytes <= max(SHARED_BLOCK_BYTES, nbytes * OVERSIZE)
        return EagerData(buffer.slice(0, nbytes), keepable)

    def close(self) -> None:
        """The connection is gone, so the blocks may be reused."""
        self.job.cancel()
        self._size = 0
        self._revoking += self._posted
        self._posted.clear()
        while self._revoking:
            self._release_oldest()

    def _take_oldest(self) -> Region:
        if not self._posted:
            raise TransportError("the peer used a tensor buffer that was not posted")
        buffer = self._posted.popleft()
        self._revoking.append(buffer)
        self._windows.revoke(buffer.grant, self._release_oldest)
        return buffer.region

    def _release_oldest(self) -> None:
        begin(self._revoking.popleft().registered.aclose())
        self._replenish()

    def _resize(self, nbytes: int) -> None:
        # Four sizes to each doubling: values that creep up regrow seldom, and little is wasted.
        self._size = round_up(nbytes, 1 << max(0, nbytes.bit_length() - 3))
        self._much_smaller.clear()

    def _replenish(self) -> None:
        if self._lacks() and not self.job.running:
            self.job.start(self._post_enough())

    def _lacks(self) -> bool:
        # A peer that stalls the queue, and so the revocations, is posted no more.
        wanted = _how_many(self._size) if self._size and len(self._revoking) <= MOST else 0
        return len(self._posted) < wanted

    async def _post_enough(self) -> None:
        try:
            while self._lacks():
                await self._post()
        except TensorexError as error:
            self._size = 0
            self._tell(RdmaNotice(refused=str(error)))

    async def _post(self) -> None:
        region = (await self._rdma.allocator.pool.allocate(self._size)).region()
        async with AsyncExitStack() as registered:
            local = await registered.enter_async_context(
                self._rdma.exposed.registered([region], writing=True, local=True)
            )
            grant = self._windows.reserve(local)
            self._posted.append(_Buffer(region, registered.pop_all(), grant))
        self._windows.open(grant)
        self._tell(RdmaNotice(posted=to_options(0, grant.spans)))

    def _tell(self, notice: RdmaNotice) -> None:
        self._outbox.put(Kind.NOTICE, notice.SerializeToString())


def _how_many(size: int) -> int:
    return max(FEWEST, min(MOST, POSTED_BYTES // size))


log = logging.getLogger("tensorex")
BACKLOG_BYTES = 2 * MAX_EAGER_BYTES  # the most cargo that a frame waits behind
PAUSE_SECONDS = 60.0  # without cargo, after either end could not register its pool


class _Held(NamedTuple):
    frame: bytes
    regions: list[Region]  # with their keepers and markers
    nbytes: int


class _Writing(NamedTuple):
    regions: Sequence[Region]
    registered: AsyncExitStack
    nbytes: int


class Dispatch:
    def __init__(self, rdma: RdmaContext, outbox: Outbox, fail: Callable[[str], None]) -> None:
        self._rdma, self._outbox, self._fail = rdma, outbox, fail
        self._held: deque[_Held] = deque()
        self._writing: deque[_Writing] = deque()
        self._backlog = 0  # the cargo in both
        self._buffers: deque[list[Span]] = deque()  # the peer's, oldest first
        self._supplied = False  # the peer replaces each buffer that is used or returned
        self._news = asyncio.Event()
        self._paused_until = 0.0
        self.job = Job()

    def takes(self, regions: Sequence[Region]) -> bool:
        nbytes = padded([region.nbytes for region in regions])
        return (
            nbytes <= min(MAX_EAGER_BYTES, BACKLOG_BYTES - self._backlog)
            and not self._paused()
            and (self._rdma.serves_gpus or all(region.gpu is None for region in regions))
            and not pending(regions)
        )

    def send(self, frame: bytes, cargo: Sequence[Region]) -> None:
        if not cargo and not self._held:
            return self._outbox.put(Kind.FRAME, frame)
        nbytes = padded([region.nbytes for region in cargo])
        self._held.append(_Held(frame, list(cargo), nbytes))
        self._backlog += nbytes
        if len(self._held) == 1:
            self.job.start(self._send_held())

    def on_posted(self, buffer: list[Span]) -> None:
        if not 0 < size_of(buffer) <= MAX_EAGER_BYTES:
            raise TransportError(f"the peer posted a tensor buffer of {size_of(buffer)} bytes")
        if len(self._buffers) >= MOST:
            raise TransportError(f"the peer posted more than {MOST} tensor buffers")
        self._buffers.append(buffer)
        self._news.set()

    def on_refused(self, reason: str) -> None:
        self._supplied = False
        self._pause(f"the peer cannot post a tensor buffer: {quoted(reason)}")
        self._news.set()

    def close(self) -> None:
        """The connection is gone, so nothing reads the regions."""
        self.job.cancel()
        self._held.clear()
        while self._writing:
            self._release_oldest()

    async def _send_held(self) -> None:
        try:
            while self._held:
                frame, regions, nbytes = self._held[0]
                if regions:
                    await self._send_cargo(regions, nbytes)
                self._outbox.put(Kind.FRAME, frame)
                self._held.popleft()
        except Exception as error:  # whatever it is, later frames must not overtake this one
            self._fail(f"cannot send a value: {error!r}")

    async def _send_cargo(self, regions: Sequence[Region], nbytes: int) -> None:
        with suppress(NeedsStagingError, LeaseLostError):
            return await self._write(regions, nbytes)
        packed = (await self._rdma.allocator.pool.allocate(nbytes)).region().slice(0, nbytes)
        try:
            await self._rdma.allocator.copy(
                regions, lay_out(packed, [each.nbytes for each in regions])
            )
        except LeaseLostError:  # its frame needs some bytes, which its receiver cannot claim
            np.asarray(packed).fill(0)
        self._rdma.counters.payload_copies += 1
        try:
            await self._write([packed], nbytes)
        except NeedsStagingError as error:
            # The value was taken and must go. The rings are slow, but need no more memory.
            self._pause(str(error))
            self._rdma.counters.payload_copies += 1
            self._outbox.put(Kind.COPIED_CARGO, np.asarray(packed).data)
            self._backlog -= nbytes

    async def _write(self, regions: Sequence[Region], nbytes: int) -> None:
        runs, fence = _runs(regions), regions[0].fence
        check_open(fence)
        async with AsyncExitStack() as registered:
            _, sources = await registered.enter_async_context(
                self._rdma.sources([run for _, run in runs])
            )
            await self._wait_for_buffer(nbytes)
            check_open(fence)
            buffer = self._buffers.popleft()
            targets = [span for at, run in runs for span in subrange(buffer, at, run.nbytes)]
            self._writing.append(_Writing(regions, registered.pop_all(), nbytes))
            self._outbox.put_cargo(list(pair_up(sources, targets)), nbytes, self._release_oldest)

    async def _wait_for_buffer(self, nbytes: int) -> None:
        while not self._buffers or size_of(self._buffers[0]) < nbytes:
            if self._paused():
                raise NeedsStagingError("no tensor buffer is large enough")
            returned = 0
            while self._buffers and size_of(self._buffers[0]) < nbytes:
                self._buffers.popleft()
                returned += 1
            if returned or not self._supplied:
                self._supplied = True
                want = RdmaWant(nbytes=nbytes, returned=returned)
                self._outbox.put(Kind.NOTICE, RdmaNotice(want=want).SerializeToString())
            if not self._buffers:
                self._news.clear()
                await self._news.wait()

    def _release_oldest(self) -> None:
        _, registered, nbytes = self._writing.popleft()
        self._backlog -= nbytes
        begin(registered.aclose())

    def _paused(self) -> bool:
        return time.monotonic() < self._paused_until

    def _pause(self, reason: str) -> None:
        if not self._paused():
            log.info("an RDMA wire takes no tensors for %g s: %s", PAUSE_SECONDS, reason)
            self._paused_until = time.monotonic() + PAUSE_SECONDS


def _runs(regions: Sequence[Region]) -> list[tuple[int, Region]]:
    """Each with its offset in the buffer. Parts that already lie so, as a snapshot's do, join."""
    runs: list[tuple[int, Region]] = []
    offset = 0
    for region in (region for region in regions if region.nbytes):
        start, run = runs[-1] if runs else (0, None)
        if (
            run is not None
            and run.owner is region.owner
            and run.ready is region.ready
            and region.address - run.address == offset - start
        ):
            run.nbytes = offset - start + region.nbytes
        else:
            runs.append((offset, region.slice(0, region.nbytes)))
        offset += padded([region.nbytes])
    return runs
