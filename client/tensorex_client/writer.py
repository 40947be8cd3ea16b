"""Writes messages to a gRPC stream, joining those that are ready into one frame."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

from tensorex.quantities import MIB

FRAME_BYTES = 4 * MIB
LAZY_SECONDS = 0.002


class Writer:
    """Driven by callbacks, not by a task, so that `flush` reaches gRPC before it returns.

    That matters for an acknowledgement: the caller of `recv` may go on to block the loop, perhaps
    on the very sender that waits for it.
    """

    def __init__(
        self, write: Callable[[bytes], Coroutine[Any, Any, None]], on_broken: Callable[[], None]
    ) -> None:
        self._write, self._on_broken = write, on_broken
        self._loop = asyncio.get_running_loop()
        self._queue: deque[bytes] = deque()
        self._soon = False
        self._later: asyncio.TimerHandle | None = None
        self._idle = asyncio.Event()
        self._idle.set()
        self._awaiting_turn = 0
        self._closed = False

    def post(self, frame: bytes, *, lazy: bool = False) -> None:
        """Queue a serialised Frame. A lazy one waits a moment for company."""
        if self._closed:
            return
        self._queue.append(frame)
        if not lazy:
            self._flush_soon()
        elif self._later is None:
            self._later = self._loop.call_later(LAZY_SECONDS, self._flush_late)

    async def turn(self) -> None:
        """Wait until a `flush` would write at once. Of many that wait, the last one's does."""
        if not self._idle.is_set():
            self._awaiting_turn += 1
            try:
                await self._idle.wait()
            finally:
                self._awaiting_turn -= 1
                self._flush_soon()

    async def drain(self) -> None:
        while not self._closed and (self._queue or not self._idle.is_set()):
            self.flush()
            await self._idle.wait()
            await asyncio.sleep(0)

    def flush(self) -> None:
        if self._queue and self._idle.is_set() and not self._awaiting_turn:
            frames, size = [], 0
            while self._queue and size < FRAME_BYTES:
                frames.append(self._queue.popleft())
                size += len(frames[-1])
            self._idle.clear()
            self._step(self._write(b"".join(frames)))  # joined protobufs parse as one, merged

    def close(self) -> None:
        self._closed = True
        self._queue.clear()
        self._idle.set()

    def _step(self, writing: Coroutine[Any, Any, None]) -> None:
        try:
            pending: asyncio.Future[Any] = writing.send(None)
        except StopIteration:
            self._idle.set()
            if self._queue:
                self._flush_soon()
        except (Exception, asyncio.CancelledError):
            self.close()
            self._loop.call_soon(self._on_broken)
        else:
            pending._asyncio_future_blocking = False  # as a task does on taking a future
            pending.add_done_callback(lambda _: self._step(writing))

    def _flush_soon(self) -> None:
        if not self._soon:
            self._soon = True
            self._loop.call_soon(self._flush_now)

    def _flush_now(self) -> None:
        self._soon = False
        self.flush()

    def _flush_late(self) -> None:
        self._later = None
        self.flush()
