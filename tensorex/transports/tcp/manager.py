"""Opens data connections towards one peer, and stripes transfers over them."""

from __future__ import annotations

import asyncio
import logging
import secrets
import socket
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial

from google.protobuf.any_pb2 import Any as Packed

from tensorex.concurrency import run_all
from tensorex.errors import ResourceExhaustedError, TransportError
from tensorex.limits import GREETING_SECONDS, MAX_TCP_CONNECTIONS
from tensorex.memory.regions import Region
from tensorex.quantities import KIB
from tensorex.threads import call_on, start_thread, waiters
from tensorex.transports.base import (
    ControlChannel,
    PromptManager,
    RemoteMemoryManager,
    Transport,
    TransportContext,
    holds,
    require_host,
    unpack,
)
from tensorex.transports.open_files import check_spare_files
from tensorex.transports.scattered import require_contiguous, require_long_extents
from tensorex.transports.tcp.connection_pool import ConnectionPool, ExtraBudget
from tensorex.transports.tcp.data_connection import (
    HOLDER_TIMEOUT,
    DataConnection,
    RegionChain,
    data_connection_on,
)
from tensorex.transports.tcp.progress import unless_silent
from tensorex.transports.tcp.sockets import (
    SECRET_BYTES,
    Listener,
    dial,
    fingerprint,
    leaves_host,
    receive,
)
from tensorex.transports.tcp.striping import BASE_CONNECTIONS, count_connections, cut_stripes
from tensorex.transports.tcp.wire import TcpWire, wire_on
from tensorex.transports.wire import Wire
from tensorex.v1.transport_pb2 import TcpDial, TcpOptions, TcpProgress

log = logging.getLogger("tensorex")
# The shortest extents that are moved where they lie.
LEAST_SOURCE_BYTES, LEAST_TARGET_BYTES = 2 * KIB, KIB // 4


class TcpTransport(Transport):
    name = "tcp"
    _listener: Listener | None = None

    async def start(self) -> None:
        self._extras = ExtraBudget()
        if (ip := self.context.listen_ip) is not None:
            self._listener = Listener(ip, self.context.data_port, self.context.tls)

    async def stop(self) -> None:
        if self._listener is not None:
            await self._listener.close()

    def manager(self, control: ControlChannel) -> RemoteMemoryManager:
        return TcpManager(control, self._listener, self._extras, self.context)


class TcpManager(PromptManager):
    """The end that dialled the session also dials the data connections, for both directions."""

    def __init__(
        self,
        control: ControlChannel,
        listener: Listener | None,
        extras: ExtraBudget,
        context: TransportContext,
    ) -> None:
        super().__init__(control)
        self._listener, self._pool, self._tls = listener, context.allocator.pool, context.tls
        self._expected: set[bytes] = set()
        self._offers: dict[int, RegionChain] = {}
        self._extras, self._setting = extras, context.tcp_connections
        self._reading = ConnectionPool(self._connect_to_read, extras)
        self._serving: set[DataConnection] = set()
        self._is_remote = False  # until the trial transfer's connection shows it
        self._wire: TcpWire | None = None

    async def stop(self) -> None:
        for known in list(self._expected):
            self._stop_expecting(known)
        for connection in self._serving:
            connection.interrupt()
        await self._reading.stop()

    def offer(self, regions: Sequence[Region]) -> tuple[TcpOptions, Callable[[], object]]:
        self._require_reach(regions, LEAST_SOURCE_BYTES)
        ticket = secrets.randbits(64)
        self._offers[ticket] = RegionChain(regions)
        options = TcpOptions(ticket=ticket, connections=self._setting or 0)
        return options, partial(self._offers.pop, ticket)

    def _require_reach(self, regions: Sequence[Region], least_bytes: int) -> None:
        require_host(regions)
        require_long_extents(regions, least_bytes)
        if self._tls is not None:  # OpenSSL takes one buffer at a time
            require_contiguous(regions)

    async def open_wire(self) -> Wire:
        with ExitStack() as on_failure:
            sock = on_failure.enter_context(await self._connect(wire=True))
            await _await_confirmation(sock)
            wire = self._wire_on(sock)
            on_failure.pop_all()
        return wire

    async def _connect_to_read(self, is_extra: bool) -> socket.socket:
        with ExitStack() as on_failure:
            sock = on_failure.enter_context(await self._connect(extra=is_extra))
            if is_extra:
                await _await_confirmation(sock)
            self._is_remote = leaves_host(sock)
            on_failure.pop_all()
        return sock

    def hear(self, message: Packed) -> bool:
        if (is_progress := holds(message, TcpProgress)) and self._wire is not None:
            self._wire.bytes_due = unpack(message, TcpProgress).bytes_acked
        return is_progress

    async def answer(self, question: Packed) -> TcpDial | None:
        asked = unpack(question, TcpDial)
        if asked.extra:
            self._extras.check()
        serve = partial(self._serve, is_extra=asked.extra)
        if self.control.dialed_ip is None:
            on_admitted = self._accept_wire if asked.wire else serve
            return TcpDial(port=self._expect(asked.secret, on_admitted))
        serve(await dial(self.control, asked.port, asked.secret, self._tls))
        return None

    def _accept_wire(self, sock: socket.socket) -> None:
        with suppress(OSError):
            sock.send(b"w", 0 if self._tls else socket.MSG_NOSIGNAL)
        self.control.accept_wire(self._wire_on(sock))

    def _wire_on(self, sock: socket.socket) -> Wire:
        def report(nbytes: int) -> None:
            self.control.tell_by_grpc(TcpProgress(bytes_acked=nbytes))

        self._wire = wire_on(sock, self._pool)
        self._wire.report = report
        return self._wire

    def _serve(self, sock: socket.socket, *, is_extra: bool) -> None:
        connection, loop = data_connection_on(sock, HOLDER_TIMEOUT), asyncio.get_running_loop()
        cleanup = ExitStack()
        cleanup.callback(connection.close)

        def serve() -> None:
            connection.serve(self._offers, is_extra=is_extra)
            call_on(loop, cleanup.close)

        try:
            if is_extra:
                self._extras.take()
                cleanup.callback(self._extras.give)
            start_thread(serve, "tensorex-tcp")
        except (ResourceExhaustedError, TransportError, OSError) as error:
            cleanup.close()  # so that the reader goes on without it, or to its next transport
            level = logging.DEBUG if is_extra else logging.WARNING
            log.log(level, "a data connection cannot be served: %s", error)
        else:
            self._serving.add(connection)
            cleanup.callback(self._serving.discard, connection)

    async def tensor_from_transport_options(
        self, options: Packed, targets: Sequence[Region]
    ) -> None:
        self._require_reach(targets, LEAST_TARGET_BYTES)
        offer, chain, pool = unpack(options, TcpOptions), RegionChain(targets), self._reading
        # An older holder cannot refuse extra connections, and might run out of descriptors.
        holders = offer.connections if offer.HasField("connections") else BASE_CONNECTIONS
        wanted = count_connections(self._setting, holders, is_remote=self._is_remote)
        pool.widen(min(wanted, MAX_TCP_CONNECTIONS))
        stripes = deque(cut_stripes(chain.nbytes, pool.width))

        async def fetch(start: int, end: int, connection: DataConnection) -> None:
            job = partial(connection.fetch, offer.ticket, chain, start, end)
            work = waiters.run(job, connection.interrupt)
            await unless_silent(connection.socket, self.control.ping, work)

        async def drain() -> None:
            while stripes:
                await pool.run(partial(fetch, *stripes.popleft()))

        await run_all(drain() for _ in range(min(pool.width, len(stripes))))

    async def _connect(self, *, wire: bool = False, extra: bool = False) -> socket.socket:
        secret = secrets.token_bytes(SECRET_BYTES)
        if self.control.dialed_ip is not None:
            answer = await self.control.ask(TcpDial(secret=secret, wire=wire, extra=extra))
            return await dial(self.control, unpack(answer, TcpDial).port, secret, self._tls)
        arrivals: asyncio.Queue[socket.socket] = asyncio.Queue()
        try:
            port = self._expect(secret, arrivals.put_nowait)
            await self.control.ask(TcpDial(secret=secret, port=port, extra=extra))
            async with asyncio.timeout(GREETING_SECONDS):
                return await arrivals.get()
        except TimeoutError:
            raise TransportError(f"the peer's connection to data port {port} never came") from None
        finally:
            self._stop_expecting(fingerprint(secret))
            if not arrivals.empty():
                arrivals.get_nowait().close()

    def _expect(self, secret: bytes, on_admitted: Callable[[socket.socket], None]) -> int:
        assert self._listener is not None
        check_spare_files()
        if len(secret) != SECRET_BYTES:
            raise TransportError(f"the secret of a TcpDial must be {SECRET_BYTES} bytes")
        self._expected = {known for known in self._expected if known in self._listener.expected}
        self._expected.add(fingerprint(secret))
        self._listener.expected[fingerprint(secret)] = on_admitted
        return self._listener.port

    def _stop_expecting(self, known: bytes) -> None:
        assert self._listener is not None
        self._expected.discard(known)
        self._listener.expected.pop(known, None)


async def _await_confirmation(sock: socket.socket) -> None:
    if not await receive(sock, 1, GREETING_SECONDS):
        raise TransportError("the data port turned the connection away")
