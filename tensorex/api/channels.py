"""The two ends of a channel: a key that is used again and again, under a standing request."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

from tensorex.api.calls import Call, Dispatch, Mode, destination_for, eager
from tensorex.api.lifecycle import about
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
from tensorex.transfer.requests import Request
from tensorex.v1.worker_pb2 import PARTING_LEAVES
from tensorex.values.destinations import Destination
from tensorex.values.packing import Ready
from tensorex.values.payloads import error_in, notice

if TYPE_CHECKING:
    from tensorex.api.node import Node

WINDOW = 64  # values that may be on their way to a receiver, or wait there
RUN = 64  # receives that may end without a wait before the loop serves others


class _End(ABC):
    def __init__(self, node: Node, route: Route) -> None:
        self._node, self._route = node, route
        self._entered = self._open = False

    async def __aenter__(self) -> Self:
        with self._node._call(self._route):
            if self._entered:
                raise FailedPreconditionError("this end of the channel was already entered")
            self._entered = True
            await self._enter()
            self._open = True
        return self

    @abstractmethod
    async def _enter(self) -> None: ...

    def _refusal(self) -> TensorexError:
        state = "closed" if self._entered else "not open: use `async with`"
        return FailedPreconditionError(f"{self._route}: this end of the channel is {state}")


class Sender(_End):
    """Leaving the block closes the channel, after the values that are still buffered."""

    async def _enter(self) -> None:
        await self._node._open_channel(self._route)

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        was_open, self._open = self._open, False
        if not was_open or is_forked() or not self._node._is_open:
            return
        end: TensorexError = ChannelClosedError("its sender has closed the channel")
        if kind is not None:
            end = AbortedError(f"its sender left the channel with {kind.__name__}")
        dispatch = Dispatch(self._route, Ready(notice(end)), "copy", None)
        # In a task, so that neither a cancellation nor an absent daemon keeps the news back.
        closing = self._node._endpoint.tasks.spawn(self._node._send(dispatch, None))
        await (asyncio.shield(closing) if kind is None else asyncio.sleep(0))

    @eager
    def send(self, value: Any, *, mode: Mode = "copy", timeout: float | None = None) -> Call[None]:
        """As `Node.send`."""
        if not self._open:
            raise self._refusal()
        return self._node._prepare_send(self._route, value, mode, None, timeout)


class Receiver(_End):
    """`async for` ends when the sender closes the channel, and raises if the sender crashes."""

    def __init__(self, node: Node, route: Route) -> None:
        super().__init__(node, route)
        self._feed: Request | None = None
        self._end: TensorexError | None = None
        self._loss: TensorexError | None = None  # the last news that the sender is gone
        self._turns = asyncio.Lock()
        self._callers = self._run = 0

    async def _enter(self) -> None:
        self._ask()

    async def __aexit__(self, *_: object) -> None:
        self._open = False
        if self._feed is not None and not is_forked():
            closed = FailedPreconditionError("this end of the channel was closed")
            self._feed.fail(closed, PARTING_LEAVES)

    @eager
    def recv(
        self,
        *,
        out: Any = None,
        device: Any = None,
        framework: str | None = None,
        timeout: float | None = None,
    ) -> Call[Any]:
        """As `Node.recv`. Raises ChannelClosedError after the last value."""
        if not self._open:
            raise self._refusal()
        destination = destination_for(self._route, out, device, framework)
        return self._node._traced(self._route, self._recv(destination, timeout))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        with suppress(ChannelClosedError):
            return await self.recv()
        raise StopAsyncIteration

    async def _recv(self, destination: Destination, timeout: float | None) -> Any:
        feed = self._feed
        self._run += 1
        if feed is not None and not self._callers and self._run % RUN:
            try:
                self._node._check_call(timeout)
            except TensorexError as error:
                raise about(self._route, error) from None
            if not feed.arrived:
                feed.watch()
            if (value := feed.take_now(destination)) is not None:
                if feed.arrived:
                    self._look_for_end(None)
                return value
        self._callers += 1
        known = self._loss
        try:
            with self._node._call(self._route, timeout):
                async with self._turns:
                    if self._loss is not None and self._loss is not known:
                        raise self._loss.reworded()  # it ends every call that was waiting
                    return await self._take(self._current_feed(), destination)
        except DeadlineExceededError as error:
            raise await self._node._with_near_misses(error, self._route, timeout) from None
        finally:
            self._callers -= 1

    async def _take(self, feed: Request, destination: Destination) -> Any:
        if feed.arrived:
            await asyncio.sleep(0)
        try:
            return await feed.take(destination)
        except TensorexError as error:
            is_loss = isinstance(error, AbortedError | UnavailableError)
            if is_loss and not isinstance(error, NeverCameError):
                self._loss = error.reworded()
            if feed.error is not None:
                self._feed = None  # it has been told, and the next call asks again
            elif isinstance(error, ChannelClosedError):
                self._finish(error)
            raise
        finally:
            if feed.arrived:
                self._look_for_end(None)

    def _current_feed(self) -> Request:
        if self._end is not None:
            raise self._end.reworded()
        if not self._open:
            raise FailedPreconditionError("this end of the channel was closed")
        feed = self._feed
        # A sender that was late, while nobody was waiting for it, is no news.
        if feed is None or isinstance(feed.error, NeverCameError):
            return self._ask()
        return feed

    def _ask(self) -> Request:
        feed = self._feed = self._node._feed(self._route, WINDOW)
        feed.listener = self._look_for_end
        feed.start()
        return feed

    def _look_for_end(self, arrived: Lease | None) -> None:
        """Take the end as soon as it is next, so that the sender need not wait for a call."""
        if (arrived is not None and arrived.descriptor.manifest) or self._feed is None:
            return
        first = next(iter(self._feed.arrived.values()), None)
        if first is not None and first.payload is not None and not first.descriptor.manifest:
            end = error_in(first.payload)
            if isinstance(end, ChannelClosedError):
                self._feed.consume(first)
                self._finish(end)

    def _finish(self, end: TensorexError) -> None:
        self._end = end.reworded()
        if self._feed is not None:
            self._feed.fail(self._end, PARTING_LEAVES)
