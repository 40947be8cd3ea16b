"""A session with its transports: which of them work towards the peer, and what it may read."""

from __future__ import annotations

import asyncio
import itertools
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass

import numpy as np
from google.protobuf.any_pb2 import Any as Packed
from google.protobuf.message import Message

from tensorex.concurrency import Scope, outlast
from tensorex.errors import (
    LeaseLostError,
    SessionLostError,
    TensorexError,
    TransportError,
    error_named,
)
from tensorex.memory.layouts import region_of
from tensorex.names import DeviceName
from tensorex.transports.base import RemoteMemoryManager, pack
from tensorex.transports.inline import GrpcManager
from tensorex.transports.wire import Wire
from tensorex.v1 import worker_pb2 as pb
from tensorex.values import Payload
from tensorex_client.endpoint import Endpoint
from tensorex_client.export import Export
from tensorex_client.reader import Reader
from tensorex_client.session import Reply, Session

log = logging.getLogger("tensorex")

PROBE_LEASE = 0
PROBE = np.arange(4096).astype(np.uint8)
RETRY_REFUSED_SECONDS = 60.0


@dataclass
class _Line:
    session: Session
    transport: str

    @property
    def dialed_ip(self) -> str | None:
        return self.session.dialed_ip

    async def ask(self, question: Message) -> Packed:
        return (await self.session.call(transport=self._wrap(question))).transport.body

    def tell(self, notice: Message) -> None:
        self.session.tell(lazy=True, transport=self._wrap(notice))

    def accept_wire(self, wire: Wire) -> None:
        self.session.on_close.append(wire.close)

    def _wrap(self, body: Message) -> pb.TransportMessage:
        return pb.TransportMessage(transport=self.transport, body=pack(body))


class Link:
    def __init__(self, endpoint: Endpoint, session: Session, received: Counter[str]) -> None:
        self.endpoint, self.session, self.received = endpoint, session, received
        self.space = endpoint.space
        self.label = str(DeviceName.parse(name).worker) if (name := session.peer.name) else "client"
        self.inline = GrpcManager(_Line(session, "grpc"))  # small values need no permission
        self.window_numbers = itertools.count(1)
        self.exports = {PROBE_LEASE: Export(self, Payload(b"", [region_of(PROBE)]))}
        self.reading: dict[int, Scope] = {}  # by lease
        self.proven: list[str] = []  # by this end, for reading
        self.read_by: set[str] = set()  # what the peer has proven, as far as can be seen
        self.refused: dict[str, str] = {}
        self._managers: dict[str, RemoteMemoryManager] = {}
        self._trials: dict[str, tuple[asyncio.Task[None], float]] = {}
        self._stopping: asyncio.Task[None] | None = None
        session.handlers |= {
            "window": self._open_window,
            "close_window": self._close_window,
            "claim": self._claim,
            "revoked": self._revoked,
            "transport": self._answer,
        }
        session.on_close.append(self._on_close)

    async def run(self) -> None:
        try:
            await self.session.run()
        finally:
            await outlast(filter(None, [self._stopping]))

    def _on_close(self) -> None:
        async def stop() -> None:
            for manager in self._managers.values():
                await manager.stop()

        for export in self.exports.values():
            export.revoke(SessionLostError("the connection broke"))
        self._stopping = asyncio.create_task(stop())

    def manager(self, name: str) -> RemoteMemoryManager:
        self.session.check_open()
        if name not in self._managers:
            transport = self.endpoint.transports.get(name)
            if transport is None:
                raise TransportError(self.endpoint.unavailable.get(name, "it is unknown here"))
            self._managers[name] = transport.manager(_Line(self.session, name))
        return self._managers[name]

    async def works(self, name: str) -> bool:
        """Whether this end can read from the peer by a transport. The first call tries it."""
        if name in self.proven:
            return True
        if name not in self.endpoint.transports:
            return False
        self.session.check_open()
        trial, began = self._trials.get(name, (None, 0.0))
        if trial is None or (trial.done() and time.monotonic() > began + RETRY_REFUSED_SECONDS):
            trial = self.session.tasks.spawn(self._try(name))
            self._trials[name] = trial, time.monotonic()
        if name not in self.refused:  # a second opinion is sought in the background
            await asyncio.wait([trial])
            self.session.check_open()
        return name in self.proven

    def forget_refusals(self, names: Sequence[str]) -> None:
        for name in names:
            if name in self.refused and self._trials[name][0].done():
                del self.refused[name], self._trials[name]

    async def _try(self, name: str) -> None:
        peer = self.session.peer
        try:
            manager = self.manager(name)
            if name not in peer.transports:
                raise TransportError(f"at the other end, {peer.unavailable.get(name, 'unknown')}")
            await manager.start()
            if not manager.gpu_only:
                arrived = np.zeros_like(PROBE)
                await Reader(self, PROBE_LEASE, name).read({0: region_of(arrived)})
                if not np.array_equal(arrived, PROBE):
                    raise TransportError("a trial transfer brought the wrong bytes")
        except (TransportError, OSError) as error:
            self.session.check_open()
            self.refuse(name, str(error), self.endpoint.fallback_level)
        else:
            self.refused.pop(name, None)
            self.proven.append(name)

    def refuse(self, name: str, reason: str, level: int) -> None:
        """Pass a transport over for a while."""
        if self.refused.get(name) != reason:
            log.log(level, "cannot read from %s by %s: %s", self.label, name, reason)
        self.refused[name] = reason
        self.proven = [each for each in self.proven if each != name]
        if name in self._trials:
            self._trials[name] = self._trials[name][0], time.monotonic()

    def _export(self, lease: int) -> Export:
        if lease not in self.exports:
            raise LeaseLostError("the lease has ended")
        return self.exports[lease]

    def _open_window(self, window: pb.Window) -> Awaitable[Reply]:
        # Opened now and not in a task, or the message that closes it could overtake it.
        ready = self._export(window.lease).open_window(window)
        if window.lease != PROBE_LEASE:
            self.read_by.add(window.transport)

        async def reply() -> Reply:
            return {"transport": pb.TransportMessage(body=await ready)}

        return reply()

    def _close_window(self, window: pb.Window) -> None:
        if export := self.exports.get(window.lease):
            export.close_window(window.window)

    async def _claim(self, claim: pb.Claim) -> None:
        await self._export(claim.lease).claim(adopted=claim.adopted)

    def _revoked(self, notice: pb.Revoked) -> None:
        if scope := self.reading.get(notice.lease):
            scope.fail(error_named(notice.error.type, notice.error.message))

    async def _answer(self, message: pb.TransportMessage) -> Reply:
        try:
            answer = await self.manager(message.transport).answer(message.body)
        except OSError as error:
            raise (
                error if isinstance(error, TensorexError) else TransportError(str(error))
            ) from None
        return {"transport": pb.TransportMessage(body=pack(answer))}
