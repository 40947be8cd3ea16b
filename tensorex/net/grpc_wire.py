"""The gRPC stream as a wire, on which every session begins."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from tensorex.memory.regions import Region
from tensorex.quantities import KIB
from tensorex.transports.wire import Sink, Wire
from tensorex.v1.worker_pb2 import Frame

JOINED_BYTES = 64 * KIB  # bounds the messages that the other end handles in one turn of its loop


class GrpcWire(Wire):
    """Driven by callbacks, not by a task, so that a frame reaches gRPC before `send` returns.

    That matters for an acknowledgement: the caller of `recv` may go on to block the loop, perhaps
    on the very sender that waits for it. The session reads the stream itself.
    """

    def __init__(self, write: Callable[[bytes], Coroutine[Any, Any, None]]) -> None:
        self._write = write
        self._loop = asyncio.get_running_loop()
        self.queue: deque[bytes] = deque()
        self._idle = asyncio.Event()
        self._idle.set()
        self._awaiting_turn = 0
        self._closed = False

    def start(self, sink: Sink) -> None:
        self._sink = sink

    def greet(self, frame: Frame) -> None:
        self._idle.clear()
        self._step(self._write(frame.SerializeToString()))

    def send(self, frame: bytes, cargo: Sequence[Region] = ()) -> None:
        if not self._closed:
            self.queue.append(frame)
            self._flush()

    @property
    def is_busy(self) -> bool:
        return not self._idle.is_set()

    async def turn(self) -> None:
        """Wait until `send` would write at once. Of many that wait, the last one's does."""
        self._awaiting_turn += 1
        try:
            await self._idle.wait()
        finally:
            self._awaiting_turn -= 1
            self._loop.call_soon(self._flush)

    async def drain(self) -> None:
        while not self._closed and (self.queue or self.is_busy):
            self._flush()
            await self._idle.wait()
            await asyncio.sleep(0)

    def close(self) -> None:
        self._closed = True
        vars(self).pop("_write", None)  # which keeps the call alive
        self.queue.clear()
        self._idle.set()

    def _flush(self) -> None:
        if self.queue and self._idle.is_set() and not self._awaiting_turn:
            frames, size = [], 0
            while self.queue and size < JOINED_BYTES:
                frames.append(self.queue.popleft())
                size += len(frames[-1])
            self._idle.clear()
            self._step(self._write(Frame(records=b"".join(frames)).SerializeToString()))

    def _step(self, writing: Coroutine[Any, Any, None]) -> None:
        try:
            pending: asyncio.Future[Any] = writing.send(None)
        except StopIteration:
            self._idle.set()
            if self.queue:
                self._loop.call_soon(self._flush)
        except (Exception, asyncio.CancelledError):
            self.close()
            self._loop.call_soon(self._sink.close)
        else:
            pending._asyncio_future_blocking = False  # as a task does on taking a future
            pending.add_done_callback(lambda _: self._step(writing))
