"""Starting and closing a node, and the checks and deadline around each of its calls."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import suppress
from typing import Any, Self

from tensorex.concurrency import Scope, outlast
from tensorex.errors import DeadlineExceededError, FailedPreconditionError, TensorexError
from tensorex.forks import claim_process, is_forked
from tensorex.net.endpoint import Endpoint
from tensorex.quantities import check_seconds

FAREWELL_SECONDS = 2.0
HOUSEKEEPING_SECONDS = 1.0


def about(what: object, error: TensorexError) -> TensorexError:
    """Put the call's subject in front of its error."""
    return error.reworded(f"{what}: {error}")


class _Call(Scope):
    """The checks and the deadline around a call."""

    def __init__(self, node: Lifecycle, what: object, timeout: object, lingers: bool) -> None:
        self._node, self._what, self._timeout, self.lingers = node, what, timeout, lingers

    def __enter__(self) -> Self:
        try:
            seconds = self._node._check_call(self._timeout)
        except TensorexError as error:
            raise about(self._what, error) from None
        super().__enter__()
        if seconds is not None:
            self.fail_after(
                seconds, lambda: DeadlineExceededError(f"timed out after {seconds:g} s")
            )
        self._node._calls[self] = None
        return self

    def __exit__(self, kind: Any, error: Any = None, *_: object) -> None:
        calls = self._node._calls
        del calls[self]
        if self._node._closing is not None and not calls:
            self._node._quiet.set()
        try:
            super().__exit__(kind)
        except TensorexError as own:
            raise about(self._what, own) from None
        if isinstance(error, TensorexError):
            raise about(self._what, error) from error.__cause__


class Lifecycle(ABC):
    _endpoint: Endpoint
    _linger: float | None

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._started = False
        self._serving: object = False  # the loop, while it takes calls
        self._calls: dict[_Call, None] = {}
        self._quiet = asyncio.Event()
        self._closing: asyncio.Task[None] | None = None
        self._hurry = asyncio.Event()

    async def start(self) -> Self:
        """Start without `async with`. Awaiting the object does the same."""
        if self._started or self._closing is not None:
            self._check_open()
            return self
        if self._loop is not None:
            raise FailedPreconditionError("it is already starting")
        claim_process()
        self._loop = asyncio.get_running_loop()
        try:
            await self._start()
        except BaseException:
            await self._close(linger=False)
            raise
        self._endpoint.tasks.spawn(self._keep_house())
        self._started, self._serving = True, self._loop
        return self

    async def close(self) -> None:
        """Flush for up to `linger`, then stop. Cancelling cuts the flush short, and still stops."""
        await self._close(linger=True)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.start().__await__()

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self._close(linger=kind not in (asyncio.CancelledError, KeyboardInterrupt))

    async def _close(self, *, linger: bool) -> None:
        if is_forked() or self._loop is None:
            return
        if not linger:
            self._hurry.set()
        self._serving = False
        self._closing = self._closing or asyncio.create_task(self._wind_down())
        try:
            await asyncio.shield(self._closing)
        except asyncio.CancelledError:
            self._hurry.set()
            await outlast([self._closing])
            raise

    async def _wind_down(self) -> None:
        try:
            self._fail_calls(all_of_them=False)
            if not self._hurry.is_set():
                waits = [asyncio.create_task(w) for w in (self._drain(), self._hurry.wait())]
                try:
                    await asyncio.wait(waits, timeout=self._linger, return_when="FIRST_COMPLETED")
                finally:
                    for wait in waits:
                        wait.cancel()
            self._fail_calls(all_of_them=True)
            if self._calls:
                self._quiet.clear()
                await self._quiet.wait()
            with suppress(TimeoutError):
                async with asyncio.timeout(FAREWELL_SECONDS):
                    await self._farewell()
        finally:
            await self._stop()

    def _fail_calls(self, *, all_of_them: bool) -> None:
        for call in self._calls:
            if all_of_them or not call.lingers:
                call.fail(FailedPreconditionError(f"this {self._kind} was closed"))

    @property
    def _kind(self) -> str:
        return type(self).__name__.lower()

    def _check_open(self) -> None:
        claim_process()
        if self._closing is not None:
            raise FailedPreconditionError(f"this {self._kind} was closed")
        if not self._started:
            raise FailedPreconditionError(f"this {self._kind} is not started: use `async with`")

    @property
    def _is_open(self) -> bool:
        return self._started and self._closing is None

    def _check_call(self, timeout: object) -> float | None:
        # In a forked child no loop runs, or another does.
        if asyncio._get_running_loop() is not self._serving:
            self._check_open()
            raise FailedPreconditionError(
                f"this {self._kind} belongs to another event loop: use tensorex.blocking to "
                "share one between threads"
            )
        return None if timeout is None else check_seconds("timeout", timeout)

    def _call(self, what: object, timeout: object = None, *, lingers: bool = False) -> _Call:
        """`lingers` lets it finish while the node flushes."""
        return _Call(self, what, timeout, lingers)

    async def _keep_house(self) -> None:
        try:
            while True:
                await asyncio.sleep(HOUSEKEEPING_SECONDS)
                self._endpoint.allocator.trim()
        except asyncio.CancelledError:
            if self._closing is None:  # the loop is ending with this node open
                self._endpoint.stopped = True
                self._abandon()
            raise

    def _abandon(self) -> None:  # noqa: B027
        """Say what is lost."""

    @abstractmethod
    async def _start(self) -> None: ...

    @abstractmethod
    async def _drain(self) -> None:
        """Wait for what was sent to leave. `linger` bounds it."""

    @abstractmethod
    async def _farewell(self) -> None:
        """Wait for the last acknowledgements to be confirmed."""

    @abstractmethod
    async def _stop(self) -> None:
        """Release everything, also after a start that failed half way."""
