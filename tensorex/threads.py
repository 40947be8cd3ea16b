"""Threads for copies and blocking system calls, which release the GIL."""

from __future__ import annotations

import asyncio
import math
import os
import select
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from time import monotonic
from typing import Any, Generic, TypeVar

from tensorex.concurrency import outlast
from tensorex.errors import ResourceExhaustedError

T = TypeVar("T")
COPY_THREADS = min(8, len(os.sched_getaffinity(0)))
TURN_SECONDS = 3e-3


def start_thread(
    target: Callable[[], object], name: str, *, daemon: bool = True
) -> threading.Thread:
    thread = threading.Thread(target=target, name=name, daemon=daemon)
    try:
        thread.start()
    except RuntimeError as error:
        raise ResourceExhaustedError(
            f"cannot start a thread ({error}): raise `ulimit -u`, or the container's limit on pids"
        ) from None
    return thread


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
                start_thread(self._work, self._name)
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

    async def share(self, jobs: Sequence[Callable[[], object]], *, help_out: bool = False) -> None:
        """Spread short jobs over the threads. A failure or cancellation skips those not begun.

        With `help_out` the loop's own thread begins on them, since it is already awake. It does
        not while the threads have other jobs, since it would only take a core from those.
        """
        queue = deque(jobs)

        def drain(until: float = math.inf) -> None:
            try:
                while monotonic() < until:
                    try:
                        job = queue.popleft()
                    except IndexError:
                        return
                    job()
            except BaseException:
                queue.clear()
                raise

        threads = min(COPY_THREADS, len(jobs))
        if not (help_out and jobs and not self.busy and monotonic() < (until := _turn.deadline())):
            await self._run_many([drain] * threads, queue.clear)
            return
        group = _JobGroup[None](self)
        for _ in range(threads - 1):
            group.post(drain)
        group.attempt(partial(drain, until))
        if queue:
            group.post(drain)
        while group.running and monotonic() < until and not queue:
            select.select([], [], [], 0)  # frees the GIL for the last job. `sleep(0)` takes 50 µs.
        await group.join(queue.clear)

    async def _run_many(
        self, jobs: list[Callable[[], T]], interrupt: Callable[[], None] | None
    ) -> list[T]:
        group = _JobGroup[T](self)
        for job in jobs:
            group.post(job)
        return await group.join(interrupt)


class _JobGroup(Generic[T]):
    """Some jobs that end together."""

    def __init__(self, threads: Threads) -> None:
        self._threads, self._loop = threads, asyncio.get_running_loop()
        self._results: list[T] = []
        self._errors: list[BaseException] = []
        self._lock = threading.Lock()
        self._done: asyncio.Future[None] | None = None
        self.running = 0

    def attempt(self, job: Callable[[], T]) -> None:
        try:
            self._results.append(job())
        except BaseException as error:
            self._errors.append(error)

    def post(self, job: Callable[[], T]) -> None:
        with self._lock:
            self.running += 1
        try:
            self._threads.post(partial(self._work, job))
        except ResourceExhaustedError as error:  # `join` raises it, once the other jobs have ended
            self._errors.append(error.reworded())
            with self._lock:
                self.running -= 1

    def _work(self, job: Callable[[], T]) -> None:
        self.attempt(job)
        with self._lock:
            self.running -= 1
            done = None if self.running else self._done
        if done is not None:
            call_on(self._loop, done.set_result, None)

    async def join(self, interrupt: Callable[[], None] | None) -> list[T]:
        with self._lock:
            done = self._done = self._loop.create_future() if self.running else None
        if done is not None:
            try:
                await asyncio.shield(done)
            except asyncio.CancelledError:
                if interrupt is not None:
                    interrupt()
                await outlast([done])
                raise
        if self._errors:
            try:
                raise self._errors[0]
            finally:
                self._errors.clear()  # else the traceback's cycle would keep tensors alive
        return self._results


class _Turn(threading.local):
    """Bounds the copying and planning that an event loop does itself in one turn."""

    _loop: asyncio.AbstractEventLoop | None = None
    _deadline = 0.0

    def deadline(self) -> float:
        loop = asyncio.get_running_loop()
        if loop is not self._loop:
            self._loop, self._deadline = loop, monotonic() + TURN_SECONDS
            loop.call_soon(setattr, self, "_loop", None)
        return self._deadline


_turn = _Turn()


def hold_deadline(seconds: float) -> float:
    """Until when the loop may be held for a short wait. A turn that is used up allows none."""
    return min(monotonic() + seconds, _turn.deadline())


async def pace() -> None:
    """Before some work on the loop: wait for a turn that other such work has not used up."""
    while monotonic() >= _turn.deadline():
        await asyncio.sleep(0)


def call_on(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: Any) -> None:
    """Schedule from any thread or finaliser; nothing is left to do once the loop has closed."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, *args)


copiers = Threads("tensorex-copy", COPY_THREADS)
# Separate, so that jobs stuck on a slow peer or device never hold up a copy.
waiters = Threads("tensorex-wait", 1024)
