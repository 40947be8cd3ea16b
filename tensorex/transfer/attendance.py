"""Whatever waits on another worker, and must fail if that one never comes, is lost or restarts."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable

from tensorex.concurrency import Scope
from tensorex.errors import TensorexError


class Attendant(ABC):
    began = 0.0
    incarnation = 0  # the one that it is bound to
    _patience: asyncio.TimerHandle | None = None

    @abstractmethod
    def fail(self, error: TensorexError) -> None: ...

    def give_up_after(self, seconds: float | None, error: Callable[[], TensorexError]) -> None:
        self.carry_on()
        if seconds is not None:
            loop = asyncio.get_running_loop()
            self._patience = loop.call_later(seconds, lambda: self.fail(error()))

    def carry_on(self) -> None:
        if self._patience is not None:
            self._patience.cancel()
            self._patience = None


class AttendingScope(Scope, Attendant):
    pass
