"""Finds the longest that an event loop keeps a timer waiting."""

from __future__ import annotations

import asyncio
import time
from typing import NamedTuple

TICK_SECONDS = 0.001


class Gap(NamedTuple):
    seconds: float
    cpu_seconds: float  # the loop thread's own; in the rest it was blocked, or had no core


class Ticker:
    """The gap between two ticks overstates a hold by at most one tick."""

    def __init__(self) -> None:
        self.longest = Gap(0.0, 0.0)

    async def start(self) -> None:
        self._arm()

    async def stop(self) -> None:
        self._timer.cancel()
        self._note()

    def _arm(self) -> None:
        self._last = time.perf_counter(), time.thread_time()
        self._timer = asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        self._note()
        self._arm()

    def _note(self) -> None:
        wall, cpu = self._last
        self.longest = max(self.longest, Gap(time.perf_counter() - wall, time.thread_time() - cpu))
