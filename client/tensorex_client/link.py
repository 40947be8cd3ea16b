"""A session with its transports: which of them work towards the peer, and what it may read."""

from __future__ import annotations

import asyncio
import itertools
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np
from google.protobuf.any_pb2 import Any as Packed
from google.protobuf.message import Message

from tensorex.concurrency import outlast
from tensorex.errors import (
    TensorexError,
    TransportError,
)
from tensorex.forms import Form
from tensorex.memory.layouts import region_of
from tensorex.names import DeviceName
from tensorex.payloads import Payload
from tensorex.polling import Poller
from tensorex.transports import WIRES
from tensorex.transports.base import RemoteMemoryManager, pack
from tensorex.transports.wire import Wire
from tensorex.v1 import worker_pb2 as pb
from tensorex_client import frail_wires
from tensorex_client.endpoint import Endpoint
from tensorex_client.inbound import Inbound
from tensorex_client.outbound import Outbound
from tensorex_client.reader import Reader
from tensorex_client.records import PROBE_LEASE
from tensorex_client.session import Reply, Session

log = logging.getLogger("tensorex")

PROBE = np.arange(4096).astype(np.uint8)
_PROBE_FORM = Form(b"", [PROBE.nbytes])
RETRY_REFUSED_SECONDS = 60.0


@dataclass
class _Line:
    session: Session
    transport: str
    poller: Poller

    @property
    def dialed_ip(self) -> str | None:
        return self.session.dialed_ip

    @property
    def dialed_name(self) -> str:
        return self.session.dialed_name

    async def ask(self, question: Message) -> Packed:
        return (await self.session.call(transport=self._wrap(question))).transport.body

    def tell(self, notice: Message) -> None:
        self.session.tell(lazy=True, transport=self._wrap(notice))

    def accept_wire(self, wire: Wire) -> None:
        self.session.accept_wire(self.transport, wire, self.poller)

    def _wrap(self, body: Message) -> pb.TransportMessage:
        return pb.TransportMessage(transport=self.transport, body=pack(body))


class Link:
    def __init__(self, endpoint: Endpoint, session: Session, received: Counter[str]) -> None:
        self.endpoint, self.session, self.space = endpoint, session, endpoint.space
        self.label = str(DeviceName.parse(name).worker) if (name := session.peer.name) else "client"
        self.is_to_peer = bool(name)
        self.window_numbers = itertools.count(1)
        self.proven: list[str] = []  # by this end, for reading
        self.refused: dict[str, str] = {}
        self.inbound, self.outbound = Inbound(self, received), Outbound(self)
        self.outbound.export(PROBE_LEASE, Payload(_PROBE_FORM, b"", [region_of(PROBE)]), None)
        self._managers: dict[str, RemoteMemoryManager] = {}
        self._trials: dict[str, tuple[asyncio.Task[None], float]] = {}
        self._stopping: asyncio.Task[None] | None = None
        self._seeks_wire = session.dialed_ip is not None
        session.handlers["transport"] = self._hear
        session.on_close.append(self._on_close)
        session.on_busy = self.seek_wire

    async def run(self) -> None:
        try:
            await self.session.run()
        finally:
            await outlast(filter(None, [self._stopping]))

    def _on_close(self) -> None:
        async def stop() -> None:
            async with AsyncExitStack() as stack:  # each is stopped, whichever raises
                for manager in self._managers.values():
                    stack.push_async_callback(manager.stop)

        self._stopping = asyncio.create_task(stop())

    def manager(self, name: str) -> RemoteMemoryManager:
        self.session.check_open()
        if name not in self._managers:
            transport = self.endpoint.transports.get(name)
            if transport is None:
                raise TransportError(self.endpoint.unavailable.get(name, "it is unknown here"))
            self._managers[name] = transport.manager(
                _Line(self.session, name, self.endpoint.poller)
            )
        return self._managers[name]

    async def works(self, name: str) -> bool:
        """Whether this end can read from the peer by a transport. The first call tries it."""
        if name in self.proven:
            return True
        if name not in self.endpoint.transports:
            return False
        self.session.check_open()
        trial, began = self._trials.get(name, (None, 0.0))
        if trial is None:
            self.refused.pop(name, None)
        if trial is None or (trial.done() and time.monotonic() > began + RETRY_REFUSED_SECONDS):
            trial = self.session.tasks.spawn(self._try(name))
            self._trials[name] = trial, time.monotonic()
        if name not in self.refused:  # a second opinion is sought in the background
            await asyncio.wait([trial])
            self.session.check_open()
        return name in self.proven

    def forget_refusals(self, names: Sequence[str]) -> None:
        """Have the next call try these again. Their reasons stay on show until then."""
        for name in names:
            if name in self.refused and name in self._trials and self._trials[name][0].done():
                del self._trials[name]

    async def _try(self, name: str) -> None:
        peer = self.session.peer
        try:
            manager = self.manager(name)
            if name not in peer.transports:
                raise TransportError(f"at the other end, {peer.unavailable.get(name, 'unknown')}")
            await manager.start()
            if not manager.gpu_only:
                arrived = np.zeros_like(PROBE)
                await Reader(self, PROBE_LEASE, name).read(
                    [(0, 0, PROBE.nbytes)], [region_of(arrived)]
                )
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

    def seek_wire(self) -> None:
        """Move the session off gRPC if some transport can take it. The end that dialled does so."""
        if self._seeks_wire:
            self._seeks_wire = False
            self.session.tasks.spawn(self._open_wire())

    async def _open_wire(self) -> None:
        peer = self.session.peer
        for name in WIRES:
            path = self.endpoint.incarnation, peer.incarnation, name
            is_shared = name in peer.transports and name in self.endpoint.transports
            if is_shared and frail_wires.seconds_passed_over(path) > RETRY_REFUSED_SECONDS:
                try:
                    wire = await self.manager(name).open_wire()
                except (TensorexError, OSError) as error:
                    self.session.check_open()
                    log.info("%s has no wire to %s: %s", name, self.label, error)
                else:
                    self.session.accept_wire(name, wire, self.endpoint.poller)
                    self.session.on_close.append(partial(self._blame, path, time.monotonic()))
                    return self.session.switch()
        await asyncio.sleep(RETRY_REFUSED_SECONDS)
        self._seeks_wire = True

    def _blame(self, path: frail_wires.Path, opened: float) -> None:
        if frail_wires.note_end(path, opened):
            log.warning(
                "the %s wire to %s keeps breaking, so it is passed over", path[2], self.label
            )

    def _hear(self, message: pb.TransportMessage) -> Awaitable[Reply] | None:
        return None if self.manager(message.transport).hear(message.body) else self._answer(message)

    async def _answer(self, message: pb.TransportMessage) -> Reply:
        try:
            answer = await self.manager(message.transport).answer(message.body)
        except OSError as error:
            raise (
                error if isinstance(error, TensorexError) else TransportError(str(error))
            ) from None
        return {"transport": pb.TransportMessage(body=pack(answer))}
