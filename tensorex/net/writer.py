"""Decides when records are written: at once when there are few, and joined in a burst."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from time import monotonic

from tensorex.memory.regions import Region
from tensorex.net.polling import Poller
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

    def post(self, record: bytes, urgent: bool = False, eager: Sequence[Region] = ()) -> None:
        self.burst += 1
        if urgent or self.burst <= BURST or eager or monotonic() > self._flushed + BURST_SECONDS:
            if self._queue:
                record = b"".join([*self._queue, record])
                self._queue.clear()
            self.wire.send(record, eager)
            self._flushed = monotonic()
            if (poller := self.poller) is not None:
                poller.sent = self._flushed
                if not poller.is_polling:
                    poller.begin()
        else:
            self._queue.append(record)
            if not self._soon:
                self._soon = True
                self._loop.call_soon(self._flush_soon)

    def post_lazily(self, record: bytes) -> None:
        """Wait a moment for company."""
        self._queue.append(record)
        if self._later is None:
            self._later = self._loop.call_later(LAZY_SECONDS, self._flush_late)

    def flush(self) -> None:
        if self._queue:
            self.post(b"", True)

    async def drain(self) -> None:
        self.flush()
        await self.wire.drain()

    def _flush_soon(self) -> None:
        self.flush()
        self._soon, self.burst = False, 0

    def _flush_late(self) -> None:
        self._later = None
        self.flush()
