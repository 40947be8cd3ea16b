"""Stays awake for a moment when an answer is likely to come at once.

A process that sleeps takes as long to wake as a small value takes to cross.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Sized
from time import monotonic

from tensorex.transports.wire import Wire

SECONDS = 500e-6
HOLD_SECONDS = 2e-3  # the longest that receives keep the loop to themselves
MISSES = 3  # in a row, after which it polls only now and then
RARELY = 64


class Poller:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.sent = 0.0  # when something last went out on a wire
        self.heard = False  # whether anything has come since polling began
        self.is_polling = False
        self._misses = self._watch_misses = 0
        self._held_until = 0.0

    def begin(self) -> None:
        """Something was sent. Keep the loop turning, which still serves everything else on it."""
        self._misses += 1
        if self._misses <= MISSES or self._misses % RARELY == 0:
            self.is_polling, self.heard = True, False
            self._loop.call_soon(self._poll)

    def _poll(self) -> None:
        self._held_until = 0.0
        if self.heard:
            self._misses = 0
        if monotonic() < self.sent + SECONDS:
            os.sched_yield()  # the one that must answer may be waiting for this core
            self._loop.call_soon(self._poll)
        else:
            self.is_polling = False

    def watch(self, wire: Wire, arrivals: Sized) -> None:
        """Read a wire until something has arrived, without the two turns of the loop that a wait
        costs. That holds the loop, so it is done only while it pays."""
        now = monotonic()
        self._held_until = self._held_until or now + HOLD_SECONDS
        if not self.is_polling or now > self._held_until:
            return
        self._watch_misses += 1
        if self._watch_misses > MISSES and self._watch_misses % RARELY:
            return
        until = self.sent + SECONDS
        while not arrivals:
            if not wire.poll():
                if monotonic() > until:
                    return
                os.sched_yield()
        self._watch_misses = 0
