"""Points on a caller's CUDA stream. Memory that carries one is not touched before it is passed."""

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
    markers = {each.ready for each in memory}
    return [marker for marker in markers if marker is not None and not marker.done()]


async def wait_until_ready(memory: Iterable[HasReadyEvent]) -> None:
    """CUDA's own waits cannot be abandoned, and a timeout must not wait for a slow kernel."""
    markers = pending(memory)
    if not markers:
        return
    abandoned, began = threading.Event(), time.monotonic()

    def poll() -> None:
        for marker in markers:
            while not marker.done():
                pause = min(LONGEST_PAUSE, SHORTEST_PAUSE + (time.monotonic() - began) / 50)
                if abandoned.wait(pause):
                    return

    await waiters.run(poll, abandoned.set)
