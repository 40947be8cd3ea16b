"""The transports' managers for one session, and the wire that the session moves to."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Awaitable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from google.protobuf.any_pb2 import Any as Packed
from google.protobuf.message import Message

from tensorex.concurrency import outlast
from tensorex.errors import ResourceExhaustedError, TensorexError, TransportError
from tensorex.net.endpoint import Endpoint, is_first_release
from tensorex.net.polling import Poller
from tensorex.net.session import Reply, Session
from tensorex.protocol.messages import message_record
from tensorex.transports import FABRIC_TRANSPORT, SLOW_TRANSPORTS, WIRES
from tensorex.transports.base import RemoteMemoryManager, as_transport_error, pack
from tensorex.transports.wire import Wire
from tensorex.v1 import worker_pb2 as pb

log = logging.getLogger("tensorex")

RETRY_REFUSED_SECONDS = 30.0
BREAKS = 3  # in a row, after which a wire is passed over
SOUND_SECONDS = 30.0  # a wire that lasted this long is not to blame for its end
MAX_FLAPPING = 4096


class _WireKey(NamedTuple):
    own_incarnation: int
    peer_incarnation: int
    transport: str


# A session ends with its wire, so one that always chose the same flapping wire would never get
# far. This outlives sessions, and has how often each broke and when it last did.
_breaks: OrderedDict[_WireKey, tuple[int, float]] = OrderedDict()


@dataclass
class _ControlChannel:
    session: Session
    transport: str
    poller: Poller

    @property
    def dialed_ip(self) -> str | None:
        return self.session.dialed_ip

    @property
    def dialed_name(self) -> str:
        return self.session.dialed_name

    @property
    def is_first_release(self) -> bool:
        return is_first_release(self.session.peer)

    async def ask(self, question: Message) -> Packed:
        return (await self.session.call(transport=self._wrap(question))).transport.body

    def tell(self, message: Message) -> None:
        self.session.tell(lazy=True, transport=self._wrap(message))

    def tell_by_grpc(self, message: Message) -> None:
        self.session.grpc.send(message_record(transport=self._wrap(message)))

    async def ping(self) -> None:
        await self.session.call(ping=pb.Nothing())

    def accept_wire(self, wire: Wire) -> None:
        self.session.accept_wire(self.transport, wire, self.poller)

    def _wrap(self, body: Message) -> pb.TransportMessage:
        return pb.TransportMessage(transport=self.transport, body=pack(body))


class Managers:
    """Each is made when it is first needed, and stopped when the session ends."""

    def __init__(self, endpoint: Endpoint, session: Session) -> None:
        self.endpoint, self.session = endpoint, session
        self._managers: dict[str, RemoteMemoryManager] = {}
        self._stopping: asyncio.Task[None] | None = None
        self._seeks_wire = session.dialed_ip is not None
        session.route_to(self)
        session.on_close.append(self._on_close)
        session.on_busy = self.seek_wire

    def __getitem__(self, name: str) -> RemoteMemoryManager:
        self.session.check_open()
        if name not in self._managers:
            transport = self.endpoint.transports.get(name)
            if transport is None:
                raise TransportError(self.endpoint.unavailable.get(name, "it is unknown here"))
            control = _ControlChannel(self.session, name, self.endpoint.poller)
            self._managers[name] = transport.manager(control)
        return self._managers[name]

    async def start(self, name: str) -> RemoteMemoryManager:
        """A manager that is ready to read from the peer."""
        manager, peer = self[name], self.session.peer
        if name not in peer.transports:
            raise TransportError(f"at the other end, {peer.unavailable.get(name, 'unknown')}")
        await manager.start()
        return manager

    def on_transport(self, message: pb.TransportMessage) -> Awaitable[Reply] | None:
        return None if self[message.transport].hear(message.body) else self._answer(message)

    async def _answer(self, message: pb.TransportMessage) -> Reply:
        try:
            answer = await self[message.transport].answer(message.body)
        except (OSError, ResourceExhaustedError) as error:
            raise as_transport_error(error) from None
        return {"transport": pb.TransportMessage(body=pack(answer))}

    def seek_wire(self) -> None:
        """Move the session off gRPC if some transport can take it. The end that dialled does so."""
        if self._seeks_wire:
            self._seeks_wire = False
            self.session.tasks.spawn(self._open_wire())

    async def _open_wire(self) -> None:
        for name in filter(self._have_both, WIRES):
            if await self._move_to(name):
                if name in SLOW_TRANSPORTS:
                    await self._return_to_fabric()
                return
        await asyncio.sleep(RETRY_REFUSED_SECONDS)
        self._seeks_wire = True

    async def _return_to_fabric(self) -> None:
        """Move to its wire once a port that was down is back. If reads work but its wire does not
        open or keeps breaking, that is not going to change."""
        session = self.session
        may_return = self._have_both(FABRIC_TRANSPORT) and not is_first_release(session.peer)
        while reason := await self._why_no_fabric():
            self.endpoint.note_fallback(session.writes_by, session.label, reason)
            if not may_return:
                return
            await asyncio.sleep(RETRY_REFUSED_SECONDS)
        breaks, _ = _breaks.get(self._wire_key(FABRIC_TRANSPORT), (0, 0.0))
        if may_return and breaks < BREAKS:
            await self._move_to(FABRIC_TRANSPORT)

    async def _why_no_fabric(self) -> str | None:
        try:
            await self.start(FABRIC_TRANSPORT)
        except (TransportError, OSError) as error:
            return str(error)
        return None

    def _have_both(self, name: str) -> bool:
        return name in self.endpoint.transports and name in self.session.peer.transports

    async def _move_to(self, name: str) -> bool:
        """Open a transport's wire and switch to it, if that can be done."""
        session, endpoint = self.session, self.endpoint
        key = self._wire_key(name)
        breaks, last = _breaks.get(key, (0, 0.0))
        if breaks >= BREAKS and time.monotonic() - last <= RETRY_REFUSED_SECONDS:
            return False
        try:
            wire = await self[name].open_wire()
        except (TensorexError, OSError) as error:
            session.check_open()
            log.info("%s has no wire to %s: %s", name, session.label, error)
            return False
        session.accept_wire(name, wire, endpoint.poller)
        session.on_close.append(partial(self._note_break, key, time.monotonic()))
        session.switch()
        return True

    def _wire_key(self, transport: str) -> _WireKey:
        return _WireKey(self.endpoint.incarnation, self.session.peer.incarnation, transport)

    def _note_break(self, key: _WireKey, opened: float) -> None:
        """Whether the wire or the stream broke first cannot be told, so every early end counts."""
        earlier, _ = _breaks.pop(key, (0, 0.0))
        breaks, now = earlier + 1, time.monotonic()
        if now - opened > SOUND_SECONDS:
            return
        _breaks[key] = breaks, now
        if len(_breaks) > MAX_FLAPPING:
            _breaks.popitem(last=False)
        if breaks == BREAKS:
            name, peer = key.transport, self.session.label
            log.warning("the %s wire to %s keeps breaking, so it is passed over", name, peer)

    def _on_close(self) -> None:
        async def stop() -> None:
            async with AsyncExitStack() as stack:  # each is stopped, whichever raises
                for manager in self._managers.values():
                    stack.push_async_callback(manager.stop)

        self._stopping = asyncio.create_task(stop())

    async def stopped(self) -> None:
        await outlast(filter(None, [self._stopping]))
