"""How a checked `send` or `recv` runs, and what a client and a worker each supply for it."""

from __future__ import annotations

import asyncio
from abc import abstractmethod
from contextlib import suppress
from typing import Any, TypeVar, get_args

from tensorex.errors import (
    DeadlineExceededError,
    InvalidArgumentError,
    TensorexError,
)
from tensorex.keys import Key, Step
from tensorex.landing import Filling, Landing
from tensorex.names import WorkerName
from tensorex.quantities import check_seconds
from tensorex.quoting import quoted
from tensorex.v1 import worker_pb2 as pb
from tensorex.values import take_apart
from tensorex_client.addresses import Address
from tensorex_client.calls import Call, Dispatch, Mode
from tensorex_client.feed import ONCE, Feed
from tensorex_client.lifecycle import Lifecycle, about
from tensorex_client.routes import Route

MODES = get_args(Mode)
HINT_SECONDS = 0.25  # the most that a recv which timed out waits to hear of near misses
POLL_SECONDS = 0.02  # one with a shorter timeout is taken for a poll, and does not ask
T = TypeVar("T")


class Transfers(Lifecycle):
    def __init__(self) -> None:
        super().__init__()
        self._sends: dict[Dispatch, asyncio.Event | None] = {}  # with what waits for its end

    def _prepare_send(
        self, route: Route, value: Any, mode: Mode, ttl: Any, timeout: Any
    ) -> Call[None]:
        try:
            if mode not in MODES:
                raise InvalidArgumentError(
                    f"mode must be 'copy', 'lend' or 'give', not {quoted(mode)}"
                )
            seconds = None if ttl is None else check_seconds("ttl", ttl)
            outgoing = take_apart(value, route.publication is not None)
        except TensorexError as error:
            raise about(route, error) from error.__cause__
        call = self._send(Dispatch(route, outgoing, mode, seconds), timeout)
        if (tracer := self._endpoint.tracer) is None:
            return call
        return tracer.around(route, call, outgoing.form.nbytes if outgoing.is_described else None)

    def _traced(self, route: Route, call: Call[T]) -> Call[T]:
        tracer = self._endpoint.tracer
        return call if tracer is None else tracer.around(route, call)

    async def _send(self, dispatch: Dispatch, timeout: float | None) -> None:
        try:
            self._check_call(timeout)
            waiting = self._dispatch(dispatch)
        except TensorexError as error:
            raise about(dispatch.route, error) from None
        if waiting is None:
            return
        self._sends[dispatch] = None
        try:
            with self._call(dispatch.route, timeout, lingers=True):
                try:
                    await waiting
                finally:
                    if dispatch.fence is not None:
                        await dispatch.fence.close()
        except TensorexError as error:
            if dispatch.in_doubt:
                doubt = "whether it was delivered cannot be known"
                if dispatch.mode == "give":
                    doubt += ", so its memory stays given"
                raise error.reworded(f"{error}; {doubt}") from None
            raise
        finally:
            if ended := self._sends.pop(dispatch):
                ended.set()

    async def _sends_settled(self, step: Step = None) -> None:
        for dispatch in [each for each in self._sends if step in (None, each.route.step)]:
            if dispatch in self._sends:
                ended = self._sends[dispatch] = self._sends[dispatch] or asyncio.Event()
                await ended.wait()

    async def _recv(
        self, route: Route, landing: Landing, timeout: float | None, with_source: bool = False
    ) -> Any:
        try:
            with self._call(route, timeout):
                feed = self._feed(route, ONCE)
                value = await feed.take_once(landing)
                return (str(feed.source), value) if with_source else value
        except DeadlineExceededError as error:
            raise await self._with_near_misses(error, route, timeout) from None

    async def _with_near_misses(
        self, error: TensorexError, route: Route, timeout: float | None
    ) -> TensorexError:
        hint = ""
        if timeout is not None and timeout >= POLL_SECONDS:
            with suppress(TimeoutError, TensorexError):
                async with asyncio.timeout(min(HINT_SECONDS, timeout)):
                    hint = await self._near_misses(route.keys[0], route.step)
        return error.reworded(f"{error}: {hint}" if hint else None)

    @abstractmethod
    async def _near_misses(self, key: Key, step: Step) -> str: ...

    @abstractmethod
    def _dispatch(self, dispatch: Dispatch) -> Call[None] | None:
        """Begin a send, and return what is left of it."""

    @abstractmethod
    def _feed(self, route: Route, window: int) -> Feed:
        """A request, yet to be started."""

    @abstractmethod
    def _query(self, key: Key, query: pb.Query) -> Feed: ...

    @abstractmethod
    async def _read_chunk(self, key: Key, read: pb.Read, filling: Filling) -> None: ...

    @abstractmethod
    async def _unpublish(self, name: str) -> None: ...

    @abstractmethod
    async def _open_channel(self, route: Route) -> None: ...

    @abstractmethod
    async def _flush(self, step: Step) -> None: ...

    @abstractmethod
    async def _abort(self, step: Step, reason: str) -> None: ...

    @abstractmethod
    async def _cleanup(self, step: Step) -> None: ...

    @abstractmethod
    async def _add_peer(self, name: WorkerName, address: Address) -> None: ...

    @abstractmethod
    async def _stats(self) -> pb.Stats: ...
