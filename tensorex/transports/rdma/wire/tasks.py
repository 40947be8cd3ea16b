"""Starts a coroutine in the caller's turn of the loop, as Python 3.12's eager tasks do.

A wire's caller may block the loop next, and registering seldom has anything to wait for.
"""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Generator
from typing import Any


def begin(coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None] | None:
    """Run until the first wait, and return the task that does the rest, if there is any.

    The coroutine must not ask for the current task, as a timeout does.
    """
    try:
        awaited = coroutine.send(None)
    except StopIteration:
        return None
    return asyncio.create_task(_Begun(coroutine, awaited))


class SerialTask:
    """One coroutine at a time, each run by `begin`."""

    def __init__(self) -> None:
        self._task: asyncio.Task[None] | None = None

    @property
    def running(self) -> bool:
        return self._task is not None and not self._task.done()

    def start(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._task = begin(coroutine)
        if self._task is not None:
            self._task.add_done_callback(self._forget)

    async def wait(self) -> None:
        if self._task is not None:
            await asyncio.wait([self._task])

    def cancel(self) -> None:
        if self._task is not None:
            self._task.cancel()

    def _forget(self, task: asyncio.Task[None]) -> None:
        """A cancelled task keeps its traceback, whose frames keep tensors alive."""
        if task is self._task:
            self._task = None


class _Begun(Coroutine[Any, Any, None]):
    """Not a native coroutine, which would not pass on a cancellation before its first step."""

    def __init__(self, coroutine: Coroutine[Any, Any, None], awaited: object) -> None:
        self._coroutine, self._unseen = coroutine, [awaited]

    def send(self, value: Any) -> Any:
        return self._unseen.pop() if self._unseen else self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        self._unseen.clear()
        try:
            return self._coroutine.throw(*error)
        finally:
            del error  # else the traceback's cycle would keep tensors alive

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, None]:
        raise TypeError("await its task")
