"""Calls and replies in both directions: over one gRPC stream, and then over a faster wire."""

from __future__ import annotations

import asyncio
import itertools
import logging
import struct
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

from google.protobuf.message import DecodeError

from tensorex.concurrency import Scope, Tasks, resolve
from tensorex.errors import (
    InvalidArgumentError,
    ProtocolError,
    ResourceExhaustedError,
    SessionLostError,
    TensorexError,
    error_named,
)
from tensorex.limits import MAX_WAITERS
from tensorex.names import DeviceName
from tensorex.net.grpc_wire import GrpcWire
from tensorex.net.polling import Poller
from tensorex.net.writer import Writer
from tensorex.protocol.messages import HANDLERS, HEADER_BYTES, message_record, unpack_header
from tensorex.transports import CONTROL_TRANSPORT, FABRIC_TRANSPORT, SLOW_TRANSPORTS
from tensorex.transports.wire import EagerData, Wire
from tensorex.v1 import worker_pb2 as pb

log = logging.getLogger("tensorex")

Reply: TypeAlias = dict[str, Any] | None  # the body of a pb.Message
# Handlers start in the order of their messages. One that need not wait returns its reply.
Handler: TypeAlias = Callable[[Any], Reply | Awaitable[Reply]]
OnReply: TypeAlias = Callable[[pb.Message | None], None]
BUSY_FRAMES = 16  # a session that has read this many is worth a wire
LAST_READS = 256


class Stream(Protocol):
    async def read(self) -> Any: ...
    def write(self, message: bytes, /) -> Coroutine[Any, Any, None]: ...


class _AcceptedWire(NamedTuple):
    transport: str
    wire: Wire
    poller: Poller


class _LeftWire(NamedTuple):
    """The sink of a wire that both ends have left, whose end is no longer the session's."""

    close: Callable[[], None]

    def on_frame(self, frame: bytes, eager_data: EagerData | None) -> None:
        pass

    def refuse(self, error: ProtocolError) -> None:
        pass


async def read_from(stream: Stream) -> bytes | None:
    """The next message, or None if there will be no more."""
    try:
        message = await stream.read()
    except Exception as error:  # gRPC has several for a stream that broke
        log.debug("a stream broke: %r", error)
        return None
    return message if isinstance(message, bytes) else None


def _close_on_reply(wire: Wire, _: pb.Message | None) -> None:
    wire.close()


def error_body(error: BaseException) -> dict[str, Any]:
    return {"error": pb.Status(type=type(error).__name__, message=str(error))}


def raise_if_error(message: pb.Message) -> pb.Message:
    if message.HasField("error"):
        raise error_named(message.error.type, message.error.message)
    return message


class Session:
    """The stream stays open after a switch: its keep-alive tells a frozen peer from a busy one."""

    def __init__(
        self,
        stream: Stream,
        peer: pb.Hello,
        greeted: float,
        dialed_ip: str | None = None,
        dialed_name: str = "",
    ) -> None:
        """`greeted` is when the first of the two hellos passed this end.

        If this end dialled, `dialed_name` is what the other's certificate must bear.
        """
        self.peer, self.dialed_ip, self.dialed_name = peer, dialed_ip, dialed_name
        self.peer_is_worker = bool(peer.name)
        self.label = str(DeviceName.parse(peer.name).worker) if peer.name else "client"
        self.violation: ProtocolError | None = None  # what the other end sent that ended it
        self.peer_born = greeted - peer.uptime
        self._handlers: dict[int | str | None, Callable[..., Any]] = {}
        self.route_to(self)
        self.on_close: list[Callable[[], object]] = []
        self.on_busy: Callable[[], None] = lambda: None
        self.closed = False
        self.tasks = Tasks()  # these end with the session
        self.grpc = GrpcWire(stream.write)
        self.grpc.start(self)
        self.writer = Writer(self.grpc)
        self.writes_by = self.reads_by = CONTROL_TRANSPORT
        self.grpc_frames = 0  # read so far
        self._stream = stream
        self._accepted: _AcceptedWire | None = None  # until this end reads it
        self._wires: list[Wire] = []  # those that it has read, of which the last is in use
        self._reading = Scope()
        self._ids = itertools.count(1)
        self._calls: dict[int, OnReply] = {}
        self._handling: dict[int, asyncio.Future[Reply]] = {}

    def route_to(self, target: object) -> None:
        """Have an object handle the messages that `HANDLERS` gives to its class."""
        classes = {each.__name__ for each in type(target).__mro__}
        for message, handler in HANDLERS.items():
            owner, method = handler.split(".")
            if owner in classes:
                self._handlers[message] = getattr(target, method)

    async def run(self) -> None:
        """Handle messages until the stream ends or `close` is called."""
        try:
            with self._reading:
                while not self.closed and (frame := await read_from(self._stream)) is not None:
                    self.grpc_frames += 1
                    if self.grpc_frames >= BUSY_FRAMES:
                        self.on_busy()
                    self.on_frame(pb.Frame.FromString(frame).records, None)
                self.read_pending()  # the last messages of an end that has just gone
        except SessionLostError:
            pass
        except DecodeError:
            self.refuse(ProtocolError("a frame is malformed"))
        finally:
            self.close()
            del self._stream  # gRPC keeps a connection for as long as one of its calls lives
            await self.tasks.close()

    def read_pending(self) -> None:
        """Handle what has come on the wire, before the loop has noticed it."""
        for _ in range(LAST_READS):
            if not self._wires or not self._wires[-1].poll():
                break

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self.grpc.close()
        if self._accepted is not None:
            self._accepted.wire.close()
        while self._wires:
            self._wires.pop().close()
        self.writer.wire, self._accepted = self.grpc, None
        asyncio.get_running_loop().call_soon(self._reading.fail, SessionLostError())
        for callback in self.on_close:
            try:
                callback()
            except Exception:  # the rest must still hear, or calls would wait on a dead session
                log.exception("a connection was not cleanly closed")
        for work in list(self._handling.values()):
            work.cancel()
        calls, self._calls = self._calls, {}
        for on_reply in calls.values():
            on_reply(None)

    def refuse(self, error: ProtocolError) -> None:
        if not self.closed:
            log.warning("closing the connection of %r: %s", self.peer.name or "a client", error)
            self.violation = error.reworded()
            self.close()

    def accept_wire(self, name: str, wire: Wire, poller: Poller) -> None:
        """Keep a wire for when the end that dialled switches to it."""
        if self.closed or self.reads_by != self.writes_by or not self._may_move_to(name):
            return wire.close()
        if self._accepted is not None:
            self._accepted.wire.close()
        self._accepted = _AcceptedWire(name, wire, poller)

    def _may_move_to(self, name: str) -> bool:
        """A session leaves gRPC for any wire, and the TCP wire only for RDMA's."""
        is_back = name == FABRIC_TRANSPORT and self.writes_by in SLOW_TRANSPORTS
        return is_back or self.writes_by == CONTROL_TRANSPORT

    def switch(self) -> None:
        """Write on the accepted wire from now on. The other end reads it after this message."""
        if self._accepted is not None and self.writer.wire is not self._accepted.wire:
            self.writer.post(message_record(switch=pb.Nothing()), True)
            self.writes_by, self.writer.wire, self.writer.poller = self._accepted

    def on_switch(self, _: pb.Nothing) -> None:
        if self._accepted is None:
            return self.refuse(ProtocolError("a switch came with no wire to switch to"))
        wire = self._accepted.wire
        is_answer = self.writer.wire is wire
        self.switch()
        self.reads_by, self._accepted = self.writes_by, None
        for left in self._wires[-1:]:
            if is_answer:
                left.start(_LeftWire(left.close))
            else:  # it still matters, until a reply shows that the other end has left it too
                self.ask(partial(_close_on_reply, left), ping=pb.Nothing())
        self._wires.append(wire)
        wire.start(self)

    async def drain(self) -> None:
        await self.writer.drain()
        await self.grpc.drain()

    def can_send_now(self) -> bool:
        if self.writer.wire is self.grpc:
            return self.grpc.is_writable
        return not self.grpc.queue  # the other end reads no wire until it has our switch

    async def until_can_send(self) -> None:
        """Wait for what keeps `can_send_now` false. The caller then asks again."""
        await (self.grpc.until_writable() if self.writer.wire is self.grpc else self.grpc.drain())

    def send_now(self, record: bytes) -> None:
        """If `can_send_now`, the record leaves without another turn of the loop."""
        self.writer.post(record, True)
        if self.grpc.queue:
            self.grpc.flush()

    def tell(self, *, lazy: bool = False, **body: Any) -> None:
        (self.writer.post_lazily if lazy else self.writer.post)(message_record(**body))

    def expect(self, on_reply: OnReply) -> int:
        """The id for a call. `on_reply` gets None if the session is lost first."""
        call_id = next(self._ids)
        self._calls[call_id] = on_reply
        return call_id

    def ask(self, on_reply: OnReply, **body: Any) -> int:
        self.tell(id=(call_id := self.expect(on_reply)), **body)
        return call_id

    def abandon(self, call_id: int) -> None:
        if self._calls.pop(call_id, None):
            self.tell(cancel=call_id)

    async def call(self, **body: Any) -> pb.Message:
        return await self.call_by(lambda call_id: self.tell(id=call_id, **body))

    async def call_by(self, post: Callable[[int], None]) -> pb.Message:
        self.check_open()
        reply: asyncio.Future[pb.Message | None] = asyncio.get_running_loop().create_future()
        call_id = self.expect(partial(resolve, reply))
        try:
            post(call_id)
            message = await reply
        finally:
            self.abandon(call_id)
        if message is None:
            raise SessionLostError("the connection broke")
        return raise_if_error(message)

    def check_open(self) -> None:
        if self.closed:
            raise SessionLostError("the connection broke")

    def on_frame(self, frame: bytes, eager: EagerData | None) -> None:
        writer, at, end = self.writer, 0, len(frame)
        writer.burst = 0
        if writer.poller is not None:
            writer.poller.heard = True
        try:
            while at < end and not self.closed:
                kind, flags, number, size, extra, request, sequence = unpack_header(frame, at)
                start = at + HEADER_BYTES
                if (at := start + size + extra) > end:
                    raise ProtocolError("a record is cut short")
                if (handle := self._handlers.get(kind)) is None:
                    raise ProtocolError(f"a record is of kind {kind}, which is unknown here")
                body = frame[start : start + size] if size else b""
                inline = frame[at - extra : at] if extra else b""
                handle(flags, number, request, sequence, body, inline, eager)
        except TensorexError as error:
            self.refuse(ProtocolError(str(error)))
        except (DecodeError, struct.error):
            self.refuse(ProtocolError("a record is cut short or malformed"))
        except Exception as error:
            log.error("closing a connection whose frame could not be handled", exc_info=error)
            self.close()

    def on_message(self, _: int, __: int, ___: int, ____: int, body: bytes, *rest: object) -> None:
        message = pb.Message.FromString(body)
        if message.is_reply:
            if on_reply := self._calls.pop(message.id, None):
                on_reply(message)
        elif message.id in self._handling:
            raise ProtocolError(f"call {message.id} is already waiting")
        elif (kind := message.WhichOneof("body")) in self._handlers:
            self.serve(message.id, self._handlers[kind], getattr(message, kind))
        else:
            unknown = TensorexError(f"the other end does not know {kind!r}: is it older?")
            self._reply(message.id, error_body(unknown))

    def serve(self, call_id: int, handler: Handler, argument: Any) -> None:
        """Run a handler, and reply with its result or its error."""
        try:
            result = handler(argument)
        except Exception as error:
            if isinstance(error, InvalidArgumentError) and not call_id:  # no reply could tell of it
                raise
            if not isinstance(error, TensorexError):
                log.error("a message could not be handled", exc_info=error)
            result = error_body(error)
        if result is None or isinstance(result, dict):
            return self._reply(call_id, result)
        work = result if isinstance(result, asyncio.Future) else self.tasks.spawn(result)  # type: ignore[arg-type]
        if len(self._handling) >= MAX_WAITERS:
            work.cancel()
            full = ResourceExhaustedError(f"{MAX_WAITERS} calls already wait on this connection")
            self._reply(call_id, error_body(full))
        elif call_id:
            self._handling[call_id] = work
            work.add_done_callback(partial(self._finished, call_id))

    def _finished(self, call_id: int, work: asyncio.Future[Reply]) -> None:
        self._handling.pop(call_id, None)
        if not work.cancelled():
            error = work.exception()
            self._reply(call_id, work.result() if error is None else error_body(error))

    def _reply(self, call_id: int, body: Reply) -> None:
        if call_id:
            self.tell(id=call_id, is_reply=True, **(body or {}))

    def on_ping(self, _: pb.Nothing) -> None:
        pass

    def on_cancel(self, call_id: int) -> None:
        if work := self._handling.get(call_id):
            work.cancel()
