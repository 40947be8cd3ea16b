"""Keeps this process's threads off a caller's memory once the call that lent it has ended."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from tensorex.concurrency import outlast, resolve
from tensorex.errors import LeaseLostError
from tensorex.threads import call_on

INTERRUPT_SECONDS = 0.1  # a reader that takes longer is blocked, as on the socket of a frozen peer
_UNFENCED = nullcontext()


class Fence:
    """The regions of a lent value carry one. Whatever reads them off the loop passes through it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._readers: dict[object, Callable[[], None] | None] = {}  # each with what interrupts it
        self._emptied: asyncio.Future[None] | None = None
        self.is_closed = False

    @contextmanager
    def reading(self, interrupt: Callable[[], None] | None) -> Iterator[None]:
        with self._lock:
            check_open(self)
            self._readers[reader := object()] = interrupt
        try:
            yield
        finally:
            with self._lock:
                del self._readers[reader]
                if self._emptied is not None and not self._readers:
                    call_on(self._emptied.get_loop(), resolve, self._emptied, None)

    async def close(self) -> None:
        """Admit no more readers, and wait for those inside, even if cancelled."""
        with self._lock:
            self.is_closed = True
            if not self._readers:
                return
            loop = asyncio.get_running_loop()
            self._emptied = loop.create_future()
        timer = loop.call_later(INTERRUPT_SECONDS, self._interrupt)
        try:
            await outlast([self._emptied])
        finally:
            timer.cancel()

    def _interrupt(self) -> None:
        with self._lock:
            for interrupt in filter(None, self._readers.values()):
                interrupt()


def check_open(fence: Fence | None) -> None:
    if fence is not None and fence.is_closed:
        raise LeaseLostError("the sender withdrew the value")


def reading(
    fence: Fence | None, interrupt: Callable[[], None] | None = None
) -> AbstractContextManager[None]:
    """Raises LeaseLostError if the memory is its owner's again. `interrupt` must end the read."""
    return _UNFENCED if fence is None else fence.reading(interrupt)
