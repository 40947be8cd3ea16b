"""The two ends of a channel: a name that is used again and again, under one subscription."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any, Self

from tensorex.api.calls import Mode, Pending, about, failing
from tensorex.api.runner import Runner
from tensorex.errors import (
    AbortedError,
    ChannelClosedError,
    DeadlineExceededError,
    FailedPreconditionError,
    NeverCameError,
    TensorexError,
    UnavailableError,
)
from tensorex.forks import is_forked
from tensorex.protocol.routes import Route
from tensorex.transfer.leases import Lease
from tensorex.transfer.requests import LEAVES, Listener, Request
from tensorex.values.destinations import NOT_NOW, Destination, destination_of
from tensorex.values.payloads import TOMBSTONE, tombstone

WINDOW = 64  # values that may be on their way to a receiver, or wait there
_CLOSED = FailedPreconditionError("this end of the channel was closed")


class _End(ABC):
    def __init__(self, runner: Runner, route: Route) -> None:
        self._runner, self._route = runner, route
        self._was_entered = self._is_open = False

    async def __aenter__(self) -> Self:
        with self._runner.call(self._route):
            if self._was_entered:
                raise FailedPreconditionError("this end of the channel was already entered")
            self._was_entered = True
            await self._enter()
            self._is_open = True
        return self

    @abstractmethod
    async def _enter(self) -> None: ...

    def _refuse(self) -> Pending[Any]:
        state = "closed" if self._was_entered else "not open: use `async with`"
        return failing(
            FailedPreconditionError(f"{self._route}: this end of the channel is {state}")
        )


class Sender(_End):
    """Leaving the block closes the channel, after the values that are still buffered."""

    async def _enter(self) -> None:
        await self._runner.backend.open_channel(self._route)

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        runner, was_open, self._is_open = self._runner, self._is_open, False
        if not was_open or is_forked() or not runner.is_open:
            return
        end: TensorexError = ChannelClosedError("its sender has closed the channel")
        if kind is not None:
            end = AbortedError(f"its sender left the channel with {kind.__name__}")
        # In a task, so that neither a cancellation nor an absent daemon keeps the news back.
        sending = runner.submit(self._route, tombstone(end), "copy", None, None)
        closing = runner.backend.endpoint.tasks.spawn(sending)
        await (asyncio.shield(closing) if kind is None else asyncio.sleep(0))

    def send(
        self, value: Any, *, mode: Mode = "copy", timeout: float | None = None
    ) -> Pending[None]:
        """As `Node.send`."""
        if not self._is_open:
            return self._refuse()
        return self._runner.send(self._route, value, mode, None, timeout)


class Receiver(_End):
    """`async for` ends when the sender closes the channel, and raises if the sender crashes."""

    def __init__(self, runner: Runner, route: Route) -> None:
        super().__init__(runner, route)
        self._subscription = _Subscription(runner, route)
        self._gpu = route.keys[0].dst.gpu

    async def _enter(self) -> None:
        self._subscription.open()

    async def __aexit__(self, *_: object) -> None:
        self._is_open = False
        if not is_forked():
            self._subscription.end(_CLOSED)

    def recv(
        self,
        *,
        out: Any = None,
        device: Any = None,
        framework: str | None = None,
        timeout: float | None = None,
    ) -> Pending[Any]:
        """As `Node.recv`. Raises ChannelClosedError after the last value."""
        if not self._is_open:
            return self._refuse()
        try:
            destination = destination_of(out, device, framework, self._gpu)
        except TensorexError as error:
            return failing(about(self._route, error))
        return self._runner.traced(self._route, self._subscription.take(destination, timeout))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        with suppress(ChannelClosedError):
            return await self.recv()
        raise StopAsyncIteration


class _Subscription(Listener):
    """A receiver's request, which is made anew after each failure that a call has been told of."""

    def __init__(self, runner: Runner, route: Route) -> None:
        self._runner, self._route = runner, route
        self.request: Request | None = None
        self._end: TensorexError | None = None
        self._loss: TensorexError | None = None  # the last news that the sender is gone
        self._lock = asyncio.Lock()
        self._callers = 0

    def open(self) -> Request:
        route = self._route
        request = self.request = self._runner.backend.request(
            route.keys[0], route.queues[0], WINDOW
        )
        request.listener = self
        request.start()
        return request

    def end(self, why: TensorexError) -> None:
        self._end = self._end or why.reworded()
        if self.request is not None:
            self.request.fail(self._end, LEAVES)

    async def take(self, destination: Destination, timeout: float | None) -> Any:
        runner, request = self._runner, self.request
        if request is not None and not self._callers and runner.may_skip_the_loop():
            runner.check(self._route, timeout)
            if not request.leases:
                request.poll()
            if (value := request.take_now(destination)) is not NOT_NOW:
                if request.leases:
                    self.on_change()
                return value
        self._callers += 1
        known = self._loss
        try:
            with runner.call(self._route, timeout):
                async with self._lock:
                    if self._loss is not None and self._loss is not known:
                        raise self._loss.reworded()  # it ends every call that was waiting
                    return await self._wait(self._current_request(), destination)
        except DeadlineExceededError as error:
            raise await runner.with_near_misses(error, self._route, timeout) from None
        finally:
            self._callers -= 1

    async def _wait(self, request: Request, destination: Destination) -> Any:
        if request.leases:
            await asyncio.sleep(0)
        try:
            return await request.take(destination)
        except TensorexError as error:
            is_loss = isinstance(error, AbortedError | UnavailableError)
            if is_loss and not isinstance(error, NeverCameError):
                self._loss = error.reworded()
            if request.error is not None:
                self.request = None
            elif isinstance(error, ChannelClosedError):
                self.end(error)
            raise
        finally:
            self.on_change()

    def _current_request(self) -> Request:
        if self._end is not None:
            raise self._end.reworded()
        # A sender that was late, while nobody was waiting for it, is no news.
        if self.request is None or isinstance(self.request.error, NeverCameError):
            return self.open()
        return self.request

    def on_lease(self, lease: Lease) -> None:
        if lease.descriptor is TOMBSTONE:
            self.on_change()

    def on_change(self) -> None:
        """Take the channel's end as soon as it is next, so that its sender waits for no call."""
        if self.request is None or (lease := self.request.oldest) is None or not lease.payload:
            return
        if isinstance(end := lease.payload.error, ChannelClosedError):
            self.request.consume(lease)
            self.end(end)
