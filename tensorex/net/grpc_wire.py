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

    That matters for an ack: the caller of `recv` may go on to block the loop, perhaps
    on the very sender that waits for it. The session reads the stream itself.
    """

    def __init__(self, write: Callable[[bytes], Coroutine[Any, Any, None]]) -> None:
        self._write = write
        self._loop = asyncio.get_running_loop()
        self.queue: deque[bytes] = deque()
        self._idle = asyncio.Event()
        self._idle.set()
        self._queued_bytes = 0
        self._line = asyncio.Lock()  # of those that wait to write at once
        self._waiting = 0
        self._closed = False

    def start(self, sink: Sink) -> None:
        self._sink = sink

    def greet(self, frame: Frame) -> None:
        self._idle.clear()
        self._step(self._write(frame.SerializeToString()))

    def send(self, frame: bytes, eager: Sequence[Region] = ()) -> None:
        if not self._closed:
            self.queue.append(frame)
            self._queued_bytes += len(frame)
            self._flush_unless_awaited()

    @property
    def is_writable(self) -> bool:
        """Whether one more frame, and then `flush`, would reach gRPC at once."""
        return self._idle.is_set() and self._queued_bytes < JOINED_BYTES

    async def until_writable(self) -> None:
        """gRPC takes one write at a time, so those that wait get one each, in order."""
        self._waiting += 1
        try:
            async with self._line:
                while not self.is_writable:
                    self.flush()
                    await self._idle.wait()
        finally:
            self._waiting -= 1
            self._loop.call_soon(self._flush_unless_awaited)

    async def drain(self) -> None:
        while not self._closed and (self.queue or not self._idle.is_set()):
            self.flush()
            await self._idle.wait()
            await asyncio.sleep(0)

    def close(self) -> None:
        self._closed = True
        vars(self).pop("_write", None)  # which keeps the call alive
        self.queue.clear()
        self._queued_bytes = 0
        self._idle.set()

    def _flush_unless_awaited(self) -> None:
        if not self._waiting:
            self.flush()

    def flush(self) -> None:
        if self.queue and self._idle.is_set():
            frames, size = [], 0
            while self.queue and size < JOINED_BYTES:
                frames.append(self.queue.popleft())
                size += len(frames[-1])
            self._queued_bytes -= size
            self._idle.clear()
            self._step(self._write(Frame(records=b"".join(frames)).SerializeToString()))

    def _step(self, writing: Coroutine[Any, Any, None]) -> None:
        try:
            pending: asyncio.Future[Any] = writing.send(None)
        except StopIteration:
            self._idle.set()
            if self.queue:
                self._loop.call_soon(self._flush_unless_awaited)
        except (Exception, asyncio.CancelledError):
            self.close()
            self._loop.call_soon(self._sink.close)
        else:
            pending._asyncio_future_blocking = False  # as a task does on taking a future
            pending.add_done_callback(lambda _: self._step(writing))
