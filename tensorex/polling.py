"""Keeps the event loop awake for a moment when an answer is likely to come at once.

A loop that sleeps takes as long to wake as a small value takes to cross. One that turns without
sleeping still serves everything else on it.
"""

from __future__ import annotations

import asyncio
import os
from time import monotonic

SECONDS = 300e-6
MISSES = 3  # in a row, after which it polls only now and then
RARELY = 16


class Poller:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._until = 0.0
        self._polling = False
        self._misses = 0

    def expect(self) -> None:
        """Something was sent."""
        self._until = monotonic() + SECONDS
        if not self._polling:
            self._misses += 1
            if self._misses <= MISSES or self._misses % RARELY == 0:
                self._polling = True
                self._loop.call_soon(self._poll)

    def heard(self) -> None:
        """Something came."""
        if self._polling:
            self._misses = 0

    def _poll(self) -> None:
        if monotonic() < self._until:
            os.sched_yield()  # the one that must answer may be waiting for this core
            self._loop.call_soon(self._poll)
        else:
            self._polling = False
