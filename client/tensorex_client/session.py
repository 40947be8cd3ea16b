"""Calls and replies in both directions over one gRPC stream."""

from __future__ import annotations

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, Protocol, TypeAlias

from tensorex.concurrency import Scope, Tasks, resolve
from tensorex.errors import SessionLostError, TensorexError, error_named
from tensorex.v1 import worker_pb2 as pb
from tensorex_client.writer import Writer

log = logging.getLogger("tensorex")

Reply: TypeAlias = dict[str, Any] | None  # the body of a pb.Message
# Handlers start in the order of their messages. One that need not wait returns its reply.
Handler: TypeAlias = Callable[[Any], Reply | Awaitable[Reply]]


class Stream(Protocol):
    async def read(self) -> Any: ...
    def write(self, message: bytes, /) -> Coroutine[Any, Any, None]: ...


def error_body(error: BaseException) -> dict[str, Any]:
    return {"error": pb.Status(type=type(error).__name__, message=str(error))}


def raise_if_error(message: pb.Message) -> pb.Message:
    if message.HasField("error"):
        raise error_named(message.error.type, message.error.message)
    return message


class Session:
    def __init__(
        self, stream: Stream, peer: pb.Hello, dialed_ip: str | None, greeted: float
    ) -> None:
        """`greeted` is when the first of the two hellos passed this end."""
        self.peer, self.dialed_ip = peer, dialed_ip
        self.peer_born = greeted - peer.uptime
        self.handlers: dict[str, Handler] = {"ping": lambda _: None, "cancel": self._cancel}
        self.on_close: list[Callable[[], None]] = []
        self.closed = False
        self.tasks = Tasks()  # these end with the session
        self.writer = Writer(stream.write, self.close)
        self._stream = stream
        self._reading = Scope()
        self._ids = itertools.count(1)
        self._calls: dict[int, Callable[[pb.Message | None], None]] = {}
        self._handling: dict[int, asyncio.Future[Reply]] = {}

    async def run(self) -> None:
        """Handle messages until the stream ends or `close` is called."""
        try:
            with self._reading:
                while not self.closed and isinstance(frame := await self._read(), bytes):
                    for message in pb.Frame.FromString(frame).messages:
                        self._dispatch(message)
        except SessionLostError:
            pass
        finally:
            self.close()
            await self.tasks.close()

    async def _read(self) -> object:
        try:
            return await self._stream.read()
        except Exception as error:  # gRPC has several for a stream that broke
            log.debug("a stream broke: %r", error)
            return None

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self.writer.close()
        asyncio.get_running_loop().call_soon(self._reading.fail, SessionLostError())
        for callback in self.on_close:
            callback()
        for work in list(self._handling.values()):
            work.cancel()
        calls, self._calls = self._calls, {}
        for on_reply in calls.values():
            on_reply(None)

    def tell(self, *, lazy: bool = False, **body: Any) -> None:
        self.writer.post(pb.Frame(messages=[body]).SerializeToString(), lazy=lazy)

    def ask(
        self, on_reply: Callable[[pb.Message | None], None], *, lazy: bool = False, **body: Any
    ) -> int:
        """Start a call. `on_reply` gets None if the session is lost first."""
        call_id = next(self._ids)
        self._calls[call_id] = on_reply
        self.tell(lazy=lazy, id=call_id, **body)
        return call_id

    async def call(self, **body: Any) -> pb.Message:
        self.check_open()
        reply: asyncio.Future[pb.Message | None] = asyncio.get_running_loop().create_future()
        call_id = self.ask(partial(resolve, reply), **body)
        try:
            message = await reply
        finally:
            if self._calls.pop(call_id, None):
                self.tell(cancel=call_id)
        if message is None:
            raise SessionLostError("the connection broke")
        return raise_if_error(message)

    def check_open(self) -> None:
        if self.closed:
            raise SessionLostError("the connection broke")

    def _dispatch(self, message: pb.Message) -> None:
        if self.closed:
            return
        if message.is_reply:
            if on_reply := self._calls.pop(message.id, None):
                on_reply(message)
            return
        kind = message.WhichOneof("body")
        try:
            if kind not in self.handlers:
                raise TensorexError(f"the other end does not know {kind!r}: is it older?")
            result = self.handlers[kind](getattr(message, kind))
        except Exception as error:
            self._reply(message.id, self._failure(error))
            return
        if not isinstance(result, Awaitable):
            self._reply(message.id, result, lazy=kind == "settle")
            return
        work = result if isinstance(result, asyncio.Future) else self.tasks.spawn(result)  # type: ignore[arg-type]
        if message.id:
            self._handling[message.id] = work
            work.add_done_callback(partial(self._finished, message.id))

    def _finished(self, call_id: int, work: asyncio.Future[Reply]) -> None:
        self._handling.pop(call_id, None)
        if not work.cancelled():
            error = work.exception()
            self._reply(call_id, work.result() if error is None else error_body(error))

    def _reply(self, call_id: int, body: Reply, *, lazy: bool = False) -> None:
        if call_id:
            self.tell(lazy=lazy, id=call_id, is_reply=True, **(body or {}))

    def _failure(self, error: Exception) -> Reply:
        if not isinstance(error, TensorexError):
            log.error("a message could not be handled", exc_info=error)
        return error_body(error)

    def _cancel(self, call_id: int) -> None:
        if work := self._handling.get(call_id):
            work.cancel()
