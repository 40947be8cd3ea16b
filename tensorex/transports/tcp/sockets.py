"""Dials, accepts and tunes the connections to a data port, with TLS or without.

The port admits a connection only with a secret that the two ends agreed on their session.
"""

from __future__ import annotations

import asyncio
import errno
import hashlib
import ipaddress
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from tensorex.concurrency import Tasks, resolve
from tensorex.errors import FailedPreconditionError, TransportError
from tensorex.forks import guard_socket
from tensorex.limits import GREETING_SECONDS, MAX_UNAUTHENTICATED
from tensorex.threads import waiters
from tensorex.tls import Tls
from tensorex.transports.base import ControlChannel
from tensorex.transports.open_files import check_spare_files
from tensorex.transports.tcp.progress import hang_up, is_readable, unless_silent

_IDLE_SECONDS = 30
SECRET_BYTES = 16
PAUSE_SECONDS = 0.1  # when file descriptors have run out


def tune(sock: socket.socket) -> None:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0)
    # So that a firewall does not forget an idle connection.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _IDLE_SECONDS)


def break_on_silence(sock: socket.socket, seconds: int) -> None:
    """Detect a cut that affects only the data port, which gRPC's keep-alive would not see.

    Linux also counts a peer that does not read as silent, so this does not suit every socket.
    """
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, seconds // 2)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * seconds)


async def receive(sock: socket.socket, size: int, seconds: float) -> bytes:
    """Read a few bytes, after any TLS handshake. A close or `seconds` of silence leave fewer."""
    loop, is_late, data = asyncio.get_running_loop(), False, b""
    sock.setblocking(False)
    while len(data) < size:
        try:
            if not (more := sock.recv(size - len(data))):
                break
            data += more
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError) as error:
            if is_late:
                break
            ready: asyncio.Future[None] = loop.create_future()
            watch = loop.add_writer if isinstance(error, ssl.SSLWantWriteError) else loop.add_reader
            watch(sock.fileno(), resolve, ready, None)
            try:
                await asyncio.wait([ready], timeout=seconds)
                # Ask the socket too, since the timeout may mean only that this loop was busy.
                is_late = not (ready.done() or is_readable(sock))
            finally:
                loop.remove_reader(sock.fileno())
                loop.remove_writer(sock.fileno())
    return data


def family_of(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def leaves_host(sock: socket.socket) -> bool:
    """A container with a network of its own counts as another host."""
    own, peer = (
        name[0].removeprefix("::ffff:") for name in (sock.getsockname(), sock.getpeername())
    )
    return own != peer and not ipaddress.ip_address(peer).is_loopback


class Listener:
    def __init__(self, ip: str, port: int, tls: Tls | None) -> None:
        self._tls = tls
        try:
            sock = socket.create_server(
                (ip, port), family=family_of(ip), backlog=1024, dualstack_ipv6=ip == "::"
            )
        except OSError as error:
            raise FailedPreconditionError(
                f"cannot listen on data port {port} of {ip}: {error.strerror}"
            ) from error
        sock.setblocking(False)
        self._sock = guard_socket(sock)
        self.port: int = sock.getsockname()[1]
        self.expected: dict[bytes, Callable[[socket.socket], None]] = {}  # by fingerprint
        self._unauthenticated: dict[socket.socket, None] = {}  # oldest first
        self._tasks = Tasks()
        asyncio.get_running_loop().add_reader(sock.fileno(), self._accept)

    async def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._sock.fileno())
        await self._tasks.close()
        for sock in (self._sock, *self._unauthenticated):
            sock.close()

    def _accept(self) -> None:
        try:
            sock = self._sock.accept()[0]
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):  # it stays readable meanwhile
                asyncio.get_running_loop().remove_reader(self._sock.fileno())
                self._tasks.spawn(self._listen_again())
            return
        with suppress(OSError):
            if self._tls is not None:
                sock = self._tls.answering.wrap_socket(sock, True, do_handshake_on_connect=False)
            if len(self._unauthenticated) >= MAX_UNAUTHENTICATED:
                del self._unauthenticated[oldest := next(iter(self._unauthenticated))]
                hang_up(oldest)
            self._unauthenticated[guard_socket(sock)] = None
            self._tasks.spawn(self._admit(sock))

    async def _listen_again(self) -> None:
        await asyncio.sleep(PAUSE_SECONDS)
        asyncio.get_running_loop().add_reader(self._sock.fileno(), self._accept)

    async def _admit(self, sock: socket.socket) -> None:
        on_admitted = None
        try:
            with suppress(OSError):
                secret = await receive(sock, SECRET_BYTES, GREETING_SECONDS)
                on_admitted = self.expected.pop(fingerprint(secret), None)
        finally:
            self._unauthenticated.pop(sock, None)
            (on_admitted or socket.socket.close)(sock)


def fingerprint(secret: bytes) -> bytes:
    """Secrets are looked up by their hash, so that the lookup's timing reveals nothing."""
    return hashlib.sha256(secret).digest()


async def dial(control: ControlChannel, port: int, secret: bytes, tls: Tls | None) -> socket.socket:
    """Connect to the data port of the peer that this end dialled."""
    check_spare_files()
    ip, name = control.dialed_ip, control.dialed_name
    assert ip is not None
    sock = socket.socket(family_of(ip))
    if tls is not None:
        sock = tls.calling.wrap_socket(sock, server_hostname=name, do_handshake_on_connect=False)
    guard_socket(sock).setblocking(True)
    # The socket has no timeout, because the handshake waits for a peer whose loop may be busy.
    break_on_silence(sock, int(GREETING_SECONDS))

    def connect() -> None:
        sock.connect((ip, port))
        sock.sendall(secret)  # from here, since the loop may be too busy to do so in time

    try:
        # Not `sock_connect`: it starts libuv's threads, and a forked child then crashes at exit.
        await unless_silent(sock, control.ping, waiters.run(connect, partial(hang_up, sock)))
    except BaseException as error:
        sock.close()
        if not isinstance(error, OSError):
            raise
        raise TransportError(
            f"cannot reach data port {port} of {ip}: {error.strerror or 'timed out'} "
            "(set `data_port` to one that the firewall lets through)"
        ) from error
    return sock
