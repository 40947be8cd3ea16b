"""Runs a command's work so that a signal lets it clean up."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import Awaitable, Callable
from typing import TypeVar

import uvloop

T = TypeVar("T")


def run_until_stopped(work: Callable[[], Awaitable[T]]) -> T:
    """A signal to stop cancels the work, and then raises KeyboardInterrupt."""

    async def stoppable() -> T:
        task = asyncio.current_task()
        assert task is not None
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        return await work()

    try:
        return uvloop.run(stoppable())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
