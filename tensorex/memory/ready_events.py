"""A ready event marks a point on a caller's CUDA stream. Its memory is not touched before then."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable
from typing import Protocol

from tensorex.threads import waiters

SHORTEST_PAUSE, LONGEST_PAUSE = 20e-6, 2e-3


class ReadyEvent(Protocol):
    @property
    def handle(self) -> int:
        """The CUDA event."""

    def done(self) -> bool: ...


class HasReadyEvent(Protocol):
    @property
    def ready(self) -> ReadyEvent | None: ...


def pending(memory: Iterable[HasReadyEvent]) -> list[ReadyEvent]:
    events = {each.ready for each in memory}
    return [event for event in events if event is not None and not event.done()]


async def wait_until_ready(memory: Iterable[HasReadyEvent]) -> None:
    """It polls: CUDA's own waits cannot be abandoned, and a timeout must not wait for a kernel."""
    events = pending(memory)
    if not events:
        return
    abandoned, began = threading.Event(), time.monotonic()

    def poll() -> None:
        for event in events:
            while not event.done():
                pause = min(LONGEST_PAUSE, SHORTEST_PAUSE + (time.monotonic() - began) / 50)
                if abandoned.wait(pause):
                    return

    await waiters.run(poll, abandoned.set)
