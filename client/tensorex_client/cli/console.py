"""How a command behaves at a terminal: the look of its tables, and how a signal stops it."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import Awaitable, Callable
from typing import TypeVar

import uvloop
from rich import box
from rich.console import Console
from rich.table import Column, Table

T = TypeVar("T")


def plain_console() -> Console:
    """One that prints names and errors as they are, whatever markup they resemble."""
    return Console(markup=False, emoji=False, highlight=False)


def plain_table(*columns: Column) -> Table:
    return Table(*columns, box=box.SIMPLE_HEAD)


def figures(*titles: str) -> list[Column]:
    return [Column(title, justify="right", no_wrap=True) for title in titles]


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
