"""The sending end of cargo: holds it, and the frames behind it, until a tensor buffer fits."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from typing import NamedTuple

import numpy as np

from tensorex.errors import LeaseLostError, NeedsStagingError, TransportError
from tensorex.memory.fences import check_open
from tensorex.memory.markers import pending
from tensorex.memory.regions import Region
from tensorex.memory.space import lay_out, padded
from tensorex.quoting import quoted
from tensorex.transports.rdma.eager import Job, begin
from tensorex.transports.rdma.kit import Kit
from tensorex.transports.rdma.rings import Kind, Outbox
from tensorex.transports.rdma.spans import Span, pair_up, size_of, subrange
from tensorex.transports.rdma.tensor_buffers import MAX_CARGO_BYTES, MOST
from tensorex.v1.rdma_pb2 import RdmaNotice, RdmaWant

log = logging.getLogger("tensorex")
BACKLOG_BYTES = 2 * MAX_CARGO_BYTES  # the most cargo that a frame waits behind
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
    def __init__(self, kit: Kit, outbox: Outbox, fail: Callable[[str], None]) -> None:
        self._kit, self._outbox, self._fail = kit, outbox, fail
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
            nbytes <= min(MAX_CARGO_BYTES, BACKLOG_BYTES - self._backlog)
            and not self._paused()
            and (self._kit.serves_gpus or all(region.gpu is None for region in regions))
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
        if not 0 < size_of(buffer) <= MAX_CARGO_BYTES:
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
        packed = (await self._kit.space.pool.allocate(nbytes)).region().slice(0, nbytes)
        try:
            await self._kit.space.copy(regions, lay_out(packed, [each.nbytes for each in regions]))
        except LeaseLostError:  # its frame needs some bytes, which its receiver cannot claim
            np.asarray(packed).fill(0)
        self._kit.counters.payload_copies += 1
        try:
            await self._write([packed], nbytes)
        except NeedsStagingError as error:
            # The value was taken and must go. The rings are slow, but need no more memory.
            self._pause(str(error))
            self._kit.counters.payload_copies += 1
            self._outbox.put(Kind.COPIED_CARGO, np.asarray(packed).data)
            self._backlog -= nbytes

    async def _write(self, regions: Sequence[Region], nbytes: int) -> None:
        runs, fence = _runs(regions), regions[0].fence
        check_open(fence)
        async with AsyncExitStack() as registered:
            _, sources = await registered.enter_async_context(
                self._kit.sources([run for _, run in runs])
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
            and run.keeper is region.keeper
            and run.ready is region.ready
            and region.address - run.address == offset - start
        ):
            run.nbytes = offset - start + region.nbytes
        else:
            runs.append((offset, region.slice(0, region.nbytes)))
        offset += padded([region.nbytes])
    return runs
