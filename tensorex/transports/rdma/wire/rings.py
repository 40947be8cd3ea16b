"""Messages of any size through a ring in the peer's memory, under credits.

A WRITE notifies the peer with a word: 32 bits of immediate data. A ring has CELLS cells, and a
credit stands for one cell and one posted receive. Every WRITE with a word spends at least one
credit, except those that give credits back, which have receives set aside. An end empties its ring
whatever else it waits for, so two full ends cannot deadlock.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum

from tensorex.errors import TransportError
from tensorex.limits import MAX_FRAME_BYTES
from tensorex.memory.regions import Region
from tensorex.transports.rdma.device.spans import Span
from tensorex.transports.rdma.device.verbs import RdmaOp
from tensorex.transports.rdma.wire.writes import NOTHING, Write, WriteQueue

CELLS = 256
# Credits go back this many at a time, or more. It is also the longest fragment, so that one is
# emptied while others travel.
BATCH = CELLS // 4
RECEIVES = CELLS + CELLS // BATCH
_COUNT_BITS = 28


class Kind(IntEnum):
    """The top of a WRITE's word. The rest counts bytes, or credits."""

    CREDITS = 0
    FRAGMENT = 1  # of a message whose last WRITE gives its kind
    FRAME = 2
    NOTICE = 3
    COPIED_EAGER = 4  # the next frame's, which could not go to a tensor buffer
    EAGER = 5  # the next frame's, in the oldest tensor buffer; its cell stays empty

    def word(self, count: int) -> int:
        return self << _COUNT_BITS | count


class _Cursor:
    """Both ends work out where each WRITE lies, so a word need not say."""

    def __init__(self, ring_bytes: int) -> None:
        self.cell_bytes, self.cell = ring_bytes // CELLS, 0

    def advance(self, nbytes: int) -> tuple[int, int]:
        """The offset of a WRITE, and the credits that it costs."""
        offset, cells = self.cell * self.cell_bytes, -(-nbytes // self.cell_bytes) or 1
        if self.cell + cells > CELLS:
            raise TransportError("the peer wrote past the end of the message buffer")
        self.cell = (self.cell + cells) % CELLS
        return offset, cells


class RingWriter:
    """Copies each message into a local ring, and WRITEs it to the same offset in the peer's."""

    def __init__(self, queue: WriteQueue, ring: Region, local: Span, remote: Span) -> None:
        self._queue, self._ring, self._local, self._remote = queue, ring, local, remote
        self._view, self._cursor = ring.view(), _Cursor(ring.nbytes)
        self._credits = CELLS
        # Unfinished messages. Each step of one posts a WRITE, and needs a credit.
        self._waiting: deque[Iterator[None]] = deque()
        self.empty = asyncio.Event()
        self.empty.set()

    def put(self, kind: Kind, message: bytes | memoryview) -> None:
        self._waiting.append(self._write_message(kind, memoryview(message)))
        self._spend()

    def put_eager_data(
        self, ops: Sequence[RdmaOp], nbytes: int, on_done: Callable[[], None]
    ) -> None:
        self._waiting.append(self._write_eager_data(ops, nbytes, on_done))
        self._spend()

    def credit(self, credits: int) -> None:
        self._credits += credits
        if self._credits > CELLS:
            raise TransportError("the peer gave back credits that were not spent")
        self._spend()

    def close(self) -> None:
        self._waiting.clear()
        self.empty.set()

    def _spend(self) -> None:
        while self._waiting and self._credits:
            try:
                next(self._waiting[0])
            except StopIteration:
                self._waiting.popleft()
        if self._waiting:
            self.empty.clear()
        else:
            self.empty.set()

    def _write_message(self, kind: Kind, rest: memoryview) -> Iterator[None]:
        local, remote, cursor = self._local, self._remote, self._cursor
        while True:
            bytes_left = min(self._credits, BATCH, CELLS - cursor.cell) * cursor.cell_bytes
            nbytes = min(bytes_left, len(rest))
            offset = self._pay(nbytes)
            self._view[offset : offset + nbytes], rest = rest[:nbytes], rest[nbytes:]
            op = RdmaOp(
                local.address + offset, local.key, remote.address + offset, remote.key, nbytes
            )
            self._queue.write(Write(op, (Kind.FRAGMENT if rest else kind).word(nbytes)))
            if not rest:
                return
            yield

    def _write_eager_data(
        self, ops: Sequence[RdmaOp], nbytes: int, on_done: Callable[[], None]
    ) -> Iterator[None]:
        self._pay(0)
        for op in ops[:-1]:
            self._queue.write(Write(op))
        self._queue.write(Write(ops[-1], Kind.EAGER.word(nbytes), on_done))
        yield from ()

    def _pay(self, nbytes: int) -> int:
        offset, cells = self._cursor.advance(nbytes)
        self._credits -= cells
        return offset


class RingReader:
    def __init__(self, queue: WriteQueue, ring: Region, ring_writer: RingWriter) -> None:
        self._queue, self._ring, self._ring_writer = queue, ring, ring_writer
        self._view, self._cursor = ring.view(), _Cursor(ring.nbytes)
        self._fragments: list[bytes] = []
        self._gathered = self._owed = 0

    def take(self, words: Iterable[int]) -> Iterator[tuple[int, int, bytes]]:
        """The kind, the last count and the bytes of each message that these words complete."""
        for word in words:
            kind, count = divmod(word, 1 << _COUNT_BITS)
            if kind == Kind.CREDITS:
                self._ring_writer.credit(count)
                continue
            if kind > Kind.EAGER:
                raise TransportError(f"the peer sent a message of unknown kind {kind}")
            if kind == Kind.EAGER and self._fragments:
                raise TransportError("the peer sent eager data in the middle of a message")
            nbytes = 0 if kind == Kind.EAGER else count
            if self._gathered + nbytes > MAX_FRAME_BYTES:
                raise TransportError(f"the peer sent a message of over {MAX_FRAME_BYTES} bytes")
            self._fragments.append(self._empty(nbytes))
            if kind != Kind.FRAGMENT:
                message, self._fragments, self._gathered = b"".join(self._fragments), [], 0
                yield kind, count, message
            elif not count or count % self._cursor.cell_bytes:
                raise TransportError("the peer sent a fragment that does not fill its cells")
            else:
                self._gathered += count

    def _empty(self, nbytes: int) -> bytes:
        offset, cells = self._cursor.advance(nbytes)
        taken = bytes(self._view[offset : offset + nbytes])
        self._owed += cells
        if self._owed >= BATCH:
            self._queue.write(Write(NOTHING, Kind.CREDITS.word(self._owed)))
            self._owed = 0
        return taken
