"""Decides when records are written: at once when there are few, and joined in a burst."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from time import monotonic

from tensorex.memory.regions import Region
from tensorex.polling import Poller
from tensorex.transports.wire import Wire

BURST = 3  # records that go alone before the rest wait for company
BURST_SECONDS = 500e-6  # the longest that they wait, if the loop does not turn first
LAZY_SECONDS = 0.002


class Writer:
    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.poller: Poller | None = None
        self.burst = 0  # since the other end was last heard
        self._loop = asyncio.get_running_loop()
        self._queue: list[bytes] = []
        self._flushed = 0.0
        self._soon = False
        self._later: asyncio.TimerHandle | None = None

    def post(self, record: bytes) -> None:
        self._queue.append(record)
        self.burst += 1
        if self.burst <= BURST or monotonic() > self._flushed + BURST_SECONDS:
            self.flush()
        elif not self._soon:
            self._soon = True
            self._loop.call_soon(self._flush_soon)

    def post_now(self, record: bytes, cargo: Sequence[Region] = ()) -> None:
        self._queue.append(record)
        self.flush(cargo)

    def post_lazily(self, record: bytes) -> None:
        """Wait a moment for company."""
        self._queue.append(record)
        if self._later is None:
            self._later = self._loop.call_later(LAZY_SECONDS, self._flush_late)

    def flush(self, cargo: Sequence[Region] = ()) -> None:
        if self._queue:
            frame = b"".join(self._queue)
            self._queue.clear()
            self.wire.send(frame, cargo)
            self._flushed = monotonic()
            if self.poller is not None:
                self.poller.expect()

    async def drain(self) -> None:
        self.flush()
        await self.wire.drain()

    def _flush_soon(self) -> None:
        self._soon, self.burst = False, 0
        self.flush()

    def _flush_late(self) -> None:
        self._later = None
        self.flush()
