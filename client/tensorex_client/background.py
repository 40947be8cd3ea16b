"""The one event loop behind every blocking object. gRPC's asyncio API dislikes a second."""

from __future__ import annotations

import asyncio
import concurrent.futures
import threading
from collections.abc import Coroutine
from typing import Any, Generic, TypeVar

import uvloop

from tensorex.errors import FailedPreconditionError
from tensorex.forks import claim_process

T = TypeVar("T")

_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None
_thread: threading.Thread | None = None


def _background_loop() -> asyncio.AbstractEventLoop:
    global _loop, _thread
    claim_process()
    with _lock:
        if _loop is None:
            _loop = uvloop.new_event_loop()
            _thread = threading.Thread(target=_loop.run_forever, name="tensorex", daemon=True)
            _thread.start()
        return _loop


class CallFuture(concurrent.futures.Future[T], Generic[T]):
    """A call in progress.

    `cancel` waits for the call to end, and is true only if it ended unfinished: so a cancelled
    `recv` has consumed nothing and writes no more.
    """

    def __init__(self, call: Coroutine[Any, Any, T]) -> None:
        super().__init__()
        try:
            self._loop = _background_loop()
        except FailedPreconditionError:
            call.close()
            raise
        self._ended = threading.Event()
        self._loop.call_soon_threadsafe(self._begin, call)

    def _begin(self, call: Coroutine[Any, Any, T]) -> None:
        self._task: asyncio.Task[T] | None = self._loop.create_task(call)
        self._task.add_done_callback(self._end)

    def _end(self, task: asyncio.Task[T]) -> None:
        self._task = None
        if task.cancelled():
            super().cancel()
            self.set_running_or_notify_cancel()
        elif (error := task.exception()) is not None:
            self.set_exception(error)
        else:
            self.set_result(task.result())
        self._ended.set()

    def cancel(self) -> bool:
        if not self.done():
            self._loop.call_soon_threadsafe(lambda: self._task and self._task.cancel())
            if threading.current_thread() is not _thread:
                self._ended.wait()
        return self.cancelled()


def run(call: Coroutine[Any, Any, T]) -> T:
    if threading.current_thread() is _thread:
        call.close()
        raise FailedPreconditionError("a future's callback must not block: pass wait=False")
    future = CallFuture(call)
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C
        del future  # an error's traceback would otherwise keep the call's tensors in a cycle
