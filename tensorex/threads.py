"""Threads for copies and blocking system calls, which release the GIL."""

from __future__ import annotations

import asyncio
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from tensorex.concurrency import outlast

T = TypeVar("T")
COPY_THREADS = min(8, len(os.sched_getaffinity(0)))


class Threads:
    """A pool of daemon threads.

    ThreadPoolExecutor stops taking work when the main thread ends, which is just when a worker
    that was left open flushes.
    """

    def __init__(self, name: str, limit: int) -> None:
        self._name, self._limit = name, limit
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._lock = threading.RLock()  # a finaliser may post from inside `post`
        self._threads = self._unfinished = 0

    @property
    def busy(self) -> bool:
        return self._unfinished > 0

    def post(self, job: Callable[[], None]) -> None:
        """Run a job that raises nothing, and that nobody waits for."""
        with self._lock:
            if self._threads < min(self._unfinished + 1, self._limit):
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
                self._threads += 1
            self._unfinished += 1
        self._jobs.put(job)

    def _work(self) -> None:
        while True:
            self._jobs.get()()
            with self._lock:
                self._unfinished -= 1

    async def run(self, job: Callable[[], T], interrupt: Callable[[], None] | None = None) -> T:
        """Run a job. If cancelled, call `interrupt` and still wait: the job may touch memory."""
        return (await self._run_many([job], interrupt))[0]

    async def share(self, jobs: Sequence[Callable[[], object]]) -> None:
        """Spread short jobs over the threads. A failure or cancellation skips those not begun."""
        queue = deque(jobs)

        def drain() -> None:
            try:
                while True:
                    try:
                        job = queue.popleft()
                    except IndexError:
                        return
                    job()
            finally:
                queue.clear()

        if jobs:
            await self._run_many([drain] * min(COPY_THREADS, len(jobs)), queue.clear)

    async def _run_many(
        self, jobs: list[Callable[[], T]], interrupt: Callable[[], None] | None
    ) -> list[T]:
        loop = asyncio.get_running_loop()
        done: asyncio.Future[None] = loop.create_future()
        results: list[T] = []
        errors: list[BaseException] = []
        running = len(jobs)

        def attempt(job: Callable[[], T]) -> None:
            nonlocal running
            try:
                results.append(job())
            except BaseException as error:
                errors.append(error)
            with self._lock:
                running -= 1
                last = running == 0
            if last:
                call_on(loop, done.set_result, None)

        for job in jobs:
            self.post(partial(attempt, job))
        try:
            await asyncio.shield(done)
        except asyncio.CancelledError:
            if interrupt is not None:
                interrupt()
            await outlast([done])
            raise
        if errors:
            try:
                raise errors[0]
            finally:
                errors.clear()  # else the traceback's cycle would keep tensors alive
        return results


def call_on(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: Any) -> None:
    """Schedule from any thread or finaliser; nothing is left to do once the loop has closed."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, *args)


copiers = Threads("tensorex-copy", COPY_THREADS)
# Separate, so that jobs stuck on a slow peer or device never hold up a copy.
waiters = Threads("tensorex-wait", 1024)
