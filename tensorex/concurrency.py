"""Small asyncio tools: waits that can be failed, owned tasks, and fair limits and locks."""

from __future__ import annotations

import asyncio
import logging
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable, Iterable, Sequence
from contextlib import asynccontextmanager
from time import monotonic
from typing import Any, Protocol, Self, TypeVar

from tensorex.errors import TensorexError

T = TypeVar("T")
log = logging.getLogger("tensorex")


class Waiter(Protocol):
    """Anything that waits, and can be ended with an error: a `Scope` or a request."""

    def fail(self, error: TensorexError) -> None: ...


class Waiters(dict[Waiter, T]):
    """Those that one event must fail: a node's closing, a peer's loss or a step's abort."""

    def fail_all(self, error: TensorexError) -> None:
        for waiter in reversed(list(self)):  # newest first, so that none moves up in line
            waiter.fail(error)


class Timer:
    """Calls back no earlier than it was asked to, although uvloop counts whole milliseconds."""

    def __init__(self, seconds: float, callback: Callable[[], object]) -> None:
        self._deadline, self._callback = monotonic() + seconds, callback
        self._handle = asyncio.get_running_loop().call_later(seconds, self._ring)

    def _ring(self) -> None:
        if (left := self._deadline - monotonic()) > 0:
            self._handle = asyncio.get_running_loop().call_later(left + 0.001, self._ring)
        else:
            self._callback()

    def cancel(self, *_: object) -> None:
        self._handle.cancel()


class Scope:
    """A block that a callback or another task can end with an error, as `asyncio.timeout` does."""

    _task: asyncio.Task[Any] | None = None
    _error: TensorexError | None = None

    def __enter__(self) -> Self:
        task = self._task = asyncio.current_task()
        assert task is not None
        self._cancelling = task.cancelling()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        task, self._task = self._task, None
        if task is None or self._error is None:
            return
        if task.uncancel() <= self._cancelling and kind is asyncio.CancelledError:
            raise self._error.reworded() from None

    def fail(self, error: TensorexError) -> None:
        """Interrupt the block. Never call this from inside it."""
        if self._task is not None and self._error is None:
            self._error = error
            self._task.cancel()


def resolve(future: asyncio.Future[T], result: T) -> None:
    """Set a result, unless there is one or its waiter has gone."""
    if not future.done():
        future.set_result(result)


def reject(future: asyncio.Future[Any], error: BaseException) -> None:
    if not future.done():
        # A copy has no traceback, whose frames would keep tensors alive in a cycle.
        future.set_exception(error.reworded() if isinstance(error, TensorexError) else error)
        future.exception()  # its waiter may go before it looks, which is nothing to log


class KeyedEvent:
    """Wakes only those who wait for a key, and keeps nothing for a key that nobody waits for."""

    def __init__(self) -> None:
        self._waiting: dict[Hashable, dict[asyncio.Future[None], None]] = {}

    async def wait(self, key: Hashable) -> None:
        """Until the key's next `notify`."""
        woken: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        (line := self._waiting.setdefault(key, {}))[woken] = None
        try:
            await woken
        finally:
            del line[woken]
            if not line:
                del self._waiting[key]

    def notify(self, key: Hashable) -> None:
        for woken in self._waiting.get(key, ()):
            resolve(woken, None)


async def paced(count: int, size: int) -> AsyncIterator[slice]:
    """Cut work on many items into slices, between which the loop serves others."""
    for start in range(0, count, size):
        if start:
            await asyncio.sleep(0)
        yield slice(start, min(count, start + size))


async def outlast(futures: Iterable[asyncio.Future[Any]]) -> None:
    """Wait for every future to end. A cancellation is held back until they have."""
    pending = {future for future in futures if not future.done()}
    cancelled = None
    while pending:
        try:
            _, pending = await asyncio.wait(pending)
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled is not None:
        raise cancelled


async def run_all(coroutines: Iterable[Coroutine[Any, Any, None]]) -> None:
    """Run side by side. The first failure cancels the rest, and none outlives the call."""
    work = list(coroutines)
    if len(work) == 1:
        return await work[0]
    tasks = [asyncio.create_task(coroutine) for coroutine in work]
    try:
        await asyncio.gather(*tasks)
    except GeneratorExit:  # its loop has gone, as at the exit of a forked child
        tasks.clear()
        raise
    finally:
        for index in range(len(tasks)):
            tasks[index].cancel()
        await outlast(tasks)
        tasks.clear()  # an error's traceback leads here, and must not lead back to the error


class Tasks:
    """Owns background tasks: reports their crashes, and ends them on close."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if error is not None and not isinstance(error, TensorexError):
            log.error("a background task failed", exc_info=error)

    async def close(self) -> None:
        while tasks := [task for task in self._tasks if not task.done()]:
            for task in tasks:
                task.cancel()
            await outlast(tasks)


class CapacityLimiter:
    """A limit on some quantity, granted first come, first served."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self.on_wait: Callable[[], None] = lambda: None
        self._queue: OrderedDict[asyncio.Future[None], int] = OrderedDict()

    @property
    def is_contended(self) -> bool:
        return bool(self._queue)

    def try_take(self, amount: int) -> bool:
        if amount and (self.used + amount > self.limit or self._queue):
            return False
        self.used += amount
        return True

    async def take(self, amount: int) -> None:
        assert amount <= self.limit
        if self.try_take(amount):
            return
        granted = asyncio.get_running_loop().create_future()
        self._queue[granted] = amount
        self.on_wait()
        try:
            await granted
        except asyncio.CancelledError:
            self._queue.pop(granted, None)
            self.give(0 if granted.cancelled() else amount)
            raise

    def give(self, amount: int) -> None:
        self.used -= amount
        while self._queue:
            granted, wanted = next(iter(self._queue.items()))
            if not granted.cancelled():
                if self.used + wanted > self.limit:
                    return
                self.used += wanted
                granted.set_result(None)
            del self._queue[granted]


class KeyedLock(dict[Hashable, OrderedDict[asyncio.Future[None], Sequence[Hashable]]]):
    """A fair lock for each key. It maps those that someone wants to their lines."""

    def are_free(self, keys: Sequence[Hashable]) -> bool:
        return self.keys().isdisjoint(keys)

    @asynccontextmanager
    async def take(self, keys: Sequence[Hashable]) -> AsyncIterator[None]:
        """Joins every key's line at once, so that no later call overtakes it on any."""
        turn = asyncio.get_running_loop().create_future()
        for key in keys:
            self.setdefault(key, OrderedDict())[turn] = keys
        try:
            self._call_if_first(turn, keys)
            await turn
            yield
        finally:
            for key in keys:
                del self[key][turn]
            for key in keys:
                if self[key]:
                    self._call_if_first(*next(iter(self[key].items())))
                else:
                    del self[key]

    def _call_if_first(self, turn: asyncio.Future[None], keys: Sequence[Hashable]) -> None:
        if all(next(iter(self[key])) is turn for key in keys):
            resolve(turn, None)
