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
from tensorex.memory.allocator import Allocator, lay_out, padded
from tensorex.memory.fences import check_open
from tensorex.memory.pool import round_up
from tensorex.memory.ready_events import pending
from tensorex.memory.regions import Region
from tensorex.quantities import MIB
from tensorex.quoting import quoted
from tensorex.transports.rdma.device.devices import Counters
from tensorex.transports.rdma.device.spans import Span, pair_up, size_of, subrange, to_options
from tensorex.transports.rdma.registration.registry import Registry
from tensorex.transports.rdma.wire.rings import Kind, RingWriter
from tensorex.transports.rdma.wire.tasks import SerialTask, begin
from tensorex.transports.rdma.wire.writes import MemoryWindows, WriteAccess
from tensorex.transports.wire import EagerData
from tensorex.v1.rdma_pb2 import RdmaNotice, RdmaWant

MAX_EAGER_BYTES = 16 * MIB  # beyond this, a READ's round trips are lost in the transfer
POSTED_BYTES = 16 * MIB  # in all, as far as the number of buffers allows
MIN_BUFFERS, MAX_BUFFERS = 2, 16
OVERSIZE = 4  # a buffer of this many times its value's size is much too large
SHRINK_AFTER = 16  # so many of those values in a row make the buffers shrink
log = logging.getLogger("tensorex")
BACKLOG_BYTES = 2 * MAX_EAGER_BYTES  # the most eager data that a frame waits behind
PAUSE_SECONDS = 60.0  # without eager data, after either end could not register its pool


class RdmaContext(NamedTuple):
    """What the wires on one device share."""

    allocator: Allocator
    counters: Counters
    exposed: Registry  # of the memory that wires bind memory windows to
    # Keeps memory registered for this end to write from.
    sources: Callable[[Sequence[Region]], AbstractAsyncContextManager[list[Span]]]
    quota_bytes: int  # how much of both kinds can be registered at once
    serves_gpus: bool  # no other device can be nearer to a GPU


class _Buffer(NamedTuple):
    region: Region
    registered: AsyncExitStack
    access: WriteAccess


class TensorBuffers:
    """The receiving end. It posts none until the peer asks, as most wires carry no eager data."""

    def __init__(
        self, context: RdmaContext, ring_writer: RingWriter, windows: MemoryWindows
    ) -> None:
        self._context, self._ring_writer, self._windows = context, ring_writer, windows
        self._size = 0  # of those to be posted
        self._posted: deque[_Buffer] = deque()
        self._revoking: deque[_Buffer] = deque()  # no other value may have their blocks yet
        self._much_smaller: list[int] = []
        self.task = SerialTask()

    def on_want(self, want: RdmaWant) -> None:
        if not 0 < want.nbytes <= MAX_EAGER_BYTES:
            raise TransportError(f"the peer wants a tensor buffer of {want.nbytes} bytes")
        for _ in range(want.returned):
            self._take_oldest()
        if want.nbytes > self._size:
            self._context.counters.regrows += bool(self._size)
            self._resize(want.nbytes)
        self._replenish()

    def on_eager_data(self, nbytes: int) -> EagerData:
        buffer = self._take_oldest()
        if not 0 < nbytes <= buffer.nbytes:
            raise TransportError(f"the peer wrote {nbytes} bytes to a buffer of {buffer.nbytes}")
        self._context.exposed.device.bytes_received += nbytes
        if nbytes * OVERSIZE > self._size:
            self._much_smaller.clear()
        else:
            self._much_smaller.append(nbytes)
            if len(self._much_smaller) == SHRINK_AFTER:
                self._resize(max(self._much_smaller))
        self._replenish()
        # Whoever keeps the value keeps the whole block.
        keepable = buffer.nbytes <= nbytes * OVERSIZE
        return EagerData(buffer.slice(0, nbytes), keepable)

    def close(self) -> None:
        """The connection is gone, so the blocks may be reused."""
        self.task.cancel()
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
        self._windows.revoke(buffer.access, self._release_oldest)
        return buffer.region

    def _release_oldest(self) -> None:
        begin(self._revoking.popleft().registered.aclose())
        self._replenish()

    def _resize(self, nbytes: int) -> None:
        # Four sizes to each doubling: values that creep up regrow seldom, and little is wasted.
        self._size = round_up(nbytes, 1 << max(0, nbytes.bit_length() - 3))
        self._much_smaller.clear()

    def _replenish(self) -> None:
        if self._lacks() and not self.task.running:
            self.task.start(self._post_enough())

    def _lacks(self) -> bool:
        # If the peer stalls the queue, revocations pile up, and it gets no more buffers.
        wanted = _how_many(self._size) if self._size and len(self._revoking) <= MAX_BUFFERS else 0
        return len(self._posted) < wanted

    async def _post_enough(self) -> None:
        try:
            while self._lacks():
                await self._post()
        except TensorexError as error:
            self._size = 0
            self._tell(RdmaNotice(refused=str(error)))

    async def _post(self) -> None:
        region = (await self._context.allocator.pool.allocate(self._size)).region()
        async with AsyncExitStack() as registered:
            local = await registered.enter_async_context(
                self._context.exposed.registered([region], writing=True, local=True)
            )
            access = self._windows.reserve(local)
            self._posted.append(_Buffer(region, registered.pop_all(), access))
        self._windows.open(access)
        self._tell(RdmaNotice(posted=to_options(0, access.spans)))

    def _tell(self, notice: RdmaNotice) -> None:
        self._ring_writer.put(Kind.NOTICE, notice.SerializeToString())


def _how_many(size: int) -> int:
    return max(MIN_BUFFERS, min(MAX_BUFFERS, POSTED_BYTES // size))


class _QueuedFrame(NamedTuple):
    frame: bytes
    regions: list[Region]  # with their owners and ready events
    nbytes: int


class _Writing(NamedTuple):
    regions: Sequence[Region]
    registered: AsyncExitStack
    nbytes: int


class EagerSender:
    """The sending end."""

    def __init__(
        self, context: RdmaContext, ring_writer: RingWriter, fail: Callable[[str], None]
    ) -> None:
        self._context, self._ring_writer, self._fail = context, ring_writer, fail
        self._queued: deque[_QueuedFrame] = deque()
        self._writing: deque[_Writing] = deque()
        self._backlog = 0  # the bytes of eager data in those two queues
        self._buffers: deque[list[Span]] = deque()  # the peer's, oldest first
        self._supplied = False  # whether the peer is replacing each buffer that is used
        self._changed = asyncio.Event()
        self._paused_until = 0.0
        self.task = SerialTask()

    def takes(self, regions: Sequence[Region]) -> bool:
        nbytes = padded([region.nbytes for region in regions])
        return (
            nbytes <= min(MAX_EAGER_BYTES, BACKLOG_BYTES - self._backlog)
            and not self._paused()
            and (self._context.serves_gpus or all(region.gpu is None for region in regions))
            and not pending(regions)
        )

    def send(self, frame: bytes, eager_data: Sequence[Region]) -> None:
        if not eager_data and not self._queued:
            return self._ring_writer.put(Kind.FRAME, frame)
        nbytes = padded([region.nbytes for region in eager_data])
        self._queued.append(_QueuedFrame(frame, list(eager_data), nbytes))
        self._backlog += nbytes
        if len(self._queued) == 1:
            self.task.start(self._send_queued())

    def on_posted(self, buffer: list[Span]) -> None:
        if not 0 < size_of(buffer) <= MAX_EAGER_BYTES:
            raise TransportError(f"the peer posted a tensor buffer of {size_of(buffer)} bytes")
        if len(self._buffers) >= MAX_BUFFERS:
            raise TransportError(f"the peer posted more than {MAX_BUFFERS} tensor buffers")
        self._buffers.append(buffer)
        self._changed.set()

    def on_refused(self, reason: str) -> None:
        self._supplied = False
        self._pause(f"the peer cannot post a tensor buffer: {quoted(reason)}")
        self._changed.set()

    def close(self) -> None:
        """The connection is gone, so nothing reads the regions."""
        self.task.cancel()
        self._queued.clear()
        while self._writing:
            self._release_oldest()

    async def _send_queued(self) -> None:
        try:
            while self._queued:
                frame, regions, nbytes = self._queued[0]
                if regions:
                    await self._send_eager_data(regions, nbytes)
                self._ring_writer.put(Kind.FRAME, frame)
                self._queued.popleft()
        except Exception as error:  # whatever it is, later frames must not overtake this one
            self._fail(f"cannot send a value: {error!r}")

    async def _send_eager_data(self, regions: Sequence[Region], nbytes: int) -> None:
        with suppress(NeedsStagingError, LeaseLostError):
            return await self._write(regions, nbytes)
        packed = (await self._context.allocator.pool.allocate(nbytes)).region().slice(0, nbytes)
        try:
            await self._context.allocator.copy(
                regions, lay_out(packed, [each.nbytes for each in regions])
            )
        except LeaseLostError:  # the frame still needs bytes, but the receiver's claim will fail
            np.asarray(packed).fill(0)
        self._context.counters.payload_copies += 1
        try:
            await self._write([packed], nbytes)
        except NeedsStagingError as error:
            # `takes` accepted the value, so it must go. The rings are slow, but need no memory.
            self._pause(str(error))
            self._context.counters.payload_copies += 1
            self._ring_writer.put(Kind.COPIED_EAGER, np.asarray(packed).data)
            self._backlog -= nbytes

    async def _write(self, regions: Sequence[Region], nbytes: int) -> None:
        placed, fence = _placed(regions), regions[0].fence
        check_open(fence)
        async with AsyncExitStack() as registered:
            sources = await registered.enter_async_context(
                self._context.sources([part for _, part in placed])
            )
            await self._wait_for_buffer(nbytes)
            check_open(fence)
            buffer = self._buffers.popleft()
            targets = [span for at, part in placed for span in subrange(buffer, at, part.nbytes)]
            self._writing.append(_Writing(regions, registered.pop_all(), nbytes))
            self._ring_writer.put_eager_data(
                list(pair_up(sources, targets)), nbytes, self._release_oldest
            )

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
                self._ring_writer.put(Kind.NOTICE, RdmaNotice(want=want).SerializeToString())
            if not self._buffers:
                self._changed.clear()
                await self._changed.wait()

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


def _placed(regions: Sequence[Region]) -> list[tuple[int, Region]]:
    """Each part with its offset in the buffer. Parts that are already laid out so are joined."""
    placed: list[tuple[int, Region]] = []
    offset = 0
    for region in (region for region in regions if region.nbytes):
        start, part = placed[-1] if placed else (0, None)
        if (
            part is not None
            and part.owner is region.owner
            and part.ready is region.ready
            and region.address - part.address == offset - start
        ):
            part.nbytes = offset - start + region.nbytes
        else:
            placed.append((offset, region.slice(0, region.nbytes)))
        offset += padded([region.nbytes])
    return placed
