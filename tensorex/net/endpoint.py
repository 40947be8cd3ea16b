"""What a worker or a client has once, whoever it talks to."""

from __future__ import annotations

import asyncio
import itertools
import logging
import secrets
import time
from typing import Any
from weakref import WeakSet

from tensorex.concurrency import Tasks
from tensorex.errors import FailedPreconditionError, TransportError
from tensorex.memory.allocator import Allocator
from tensorex.net.polling import Poller
from tensorex.net.settings import ConnectionSettings
from tensorex.net.tracing import Tracer, find_tracer
from tensorex.quoting import printable
from tensorex.tls import Tls
from tensorex.transports import FABRIC_TRANSPORT, SLOW_TRANSPORTS, TRANSPORTS
from tensorex.transports.base import Transport, TransportContext
from tensorex.v1 import worker_pb2 as pb

log = logging.getLogger("tensorex")
STRAGGLER_SECONDS = 0.25
OLDEST_PROTOCOL = 1  # that another end may speak
PROTOCOL = 2  # which added groups, rosters, deltas, lent versions and extents


def is_first_release(hello: pb.Hello) -> bool:
    return hello.newest_protocol < 2


def check_protocol(hello: pb.Hello) -> pb.Hello:
    if hello.protocol > PROTOCOL:
        raise FailedPreconditionError(
            f"one end needs protocol version {hello.protocol}, and the other speaks "
            f"{PROTOCOL}: upgrade the older tensorex"
        )
    return hello


class Endpoint:
    def __init__(self, allocator: Allocator, settings: ConnectionSettings, name: str = "") -> None:
        self.allocator, self._settings = allocator, settings
        self.demanded, self.connect_timeout = settings.transports, settings.connect_timeout
        self.name, self.address = name, ""  # a client has neither
        self.token: str | None = None
        self.tls: Tls | None = None
        self.tracer: Tracer | None = None
        self.incarnation = secrets.randbits(64) or 1
        self.request_ids = itertools.count(1)
        self.tasks = Tasks()
        # gRPC's own tasks outlive a cancelled call by a moment. If the loop closes first, their
        # completions raise in whichever loop runs next.
        self.stragglers: WeakSet[asyncio.Task[Any]] = WeakSet()
        self.transports: dict[str, Transport] = {}
        self.unavailable: dict[str, str] = {}
        self.warns_of_fallback = False
        self.stopped = False
        self._born = time.monotonic()

    def load_credentials(self) -> None:
        self.token, self.tls = self._settings.find_token(), self._settings.load_tls()

    async def start(self, listen_ip: str | None = None, data_port: int = 0) -> None:
        self._born = time.monotonic()
        self.poller, self.tracer = Poller(), find_tracer()
        context = TransportContext(
            self.allocator, listen_ip, data_port, self.tls, self._settings.tcp_connections
        )
        for name, kind in TRANSPORTS.items():
            if self.demanded is not None and name not in self.demanded:
                self.unavailable[name] = "`transports` leaves it out"
                continue
            if name == FABRIC_TRANSPORT and self.tls and not self._settings.plaintext_rdma:
                self.unavailable[name] = "TLS cannot cover it: set `plaintext_rdma` to allow it"
                continue
            transport = kind(context)
            try:
                await transport.start()
            except TransportError as error:
                self.unavailable[name] = str(error)
            else:
                self.transports[name] = transport
        failed = [name for name in self.demanded or TRANSPORTS if name in self.unavailable]
        reasons = [f"{name} is unavailable: {self.unavailable[name]}" for name in failed]
        if not self.transports:
            raise FailedPreconditionError("; ".join(reasons))
        for reason in reasons:
            log.log(self.fallback_level, "%s", reason)
        self.warns_of_fallback = self.demanded is None and TRANSPORTS[FABRIC_TRANSPORT].has_device()

    def note_fallback(self, transport: str, peer: str, reason: str | None) -> None:
        """Warn, once, that a machine with an RDMA device uses a slower transport for some peer."""
        reason = self.unavailable.get(FABRIC_TRANSPORT) or reason
        if self.warns_of_fallback and transport in SLOW_TRANSPORTS and reason:
            self.warns_of_fallback = False
            message = "this host has an RDMA device, but reaches %s by %s: %s"
            log.warning(message, peer, transport, printable(reason))

    def bytes_received_by_nic(self) -> dict[str, int]:
        fabric = self.transports.get(FABRIC_TRANSPORT)
        return fabric.bytes_received_by_nic() if fabric else {}

    @property
    def fallback_level(self) -> int:
        """Most machines lack some transport, which is news only if the user named it."""
        return logging.INFO if self.demanded is None else logging.WARNING

    def hello(self, expects: str = "") -> pb.Hello:
        return pb.Hello(
            protocol=OLDEST_PROTOCOL,
            newest_protocol=PROTOCOL,
            name=self.name,
            incarnation=self.incarnation,
            address=self.address,
            transports=self.transports,
            unavailable=self.unavailable,
            uptime=time.monotonic() - self._born,
            expects=expects,
        )

    async def stop(self) -> None:
        self.stopped = True
        await self.tasks.close()
        if stragglers := set(self.stragglers):
            await asyncio.wait(stragglers, timeout=STRAGGLER_SECONDS)
        for transport in self.transports.values():
            await transport.stop()
        self.transports.clear()
        self.allocator.close()
