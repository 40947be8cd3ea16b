"""The data port. It admits a connection only with a secret that the control plane agreed."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from tensorex.concurrency import Tasks
from tensorex.errors import FailedPreconditionError, TransportError
from tensorex.forks import guard_socket
from tensorex.threads import waiters
from tensorex.transports.tcp.lane import hang_up

SECRET_BYTES = 16
HANDSHAKE_SECONDS = 5.0
MAX_STRANGERS = 256


def _family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


class Listener:
    def __init__(self, ip: str, port: int) -> None:
        try:
            sock = socket.create_server(
                (ip, port), family=_family(ip), backlog=1024, dualstack_ipv6=ip == "::"
            )
        except OSError as error:
            raise FailedPreconditionError(
                f"cannot listen on data port {port} of {ip}: {error.strerror}"
            ) from error
        sock.setblocking(False)
        self._sock = guard_socket(sock)
        self.port: int = sock.getsockname()[1]
        self.expected: dict[bytes, Callable[[socket.socket], None]] = {}
        self._strangers: dict[socket.socket, asyncio.Task[None]] = {}
        self._tasks = Tasks()
        asyncio.get_running_loop().add_reader(sock.fileno(), self._accept)

    async def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._sock.fileno())
        await self._tasks.close()
        for sock in (self._sock, *self._strangers):
            sock.close()

    def _accept(self) -> None:
        with suppress(OSError):
            sock = guard_socket(self._sock.accept()[0])
            sock.setblocking(False)
            if len(self._strangers) >= MAX_STRANGERS:
                next(iter(self._strangers.values())).cancel()
            self._strangers[sock] = self._tasks.spawn(self._admit(sock))

    async def _admit(self, sock: socket.socket) -> None:
        # No deadline, since a peer's loop may be busy: the oldest stranger makes way instead.
        loop, secret, welcome = asyncio.get_running_loop(), b"", None
        try:
            with suppress(OSError):
                while len(secret) < SECRET_BYTES and (
                    more := await loop.sock_recv(sock, SECRET_BYTES - len(secret))
                ):
                    secret += more
            welcome = self.expected.pop(secret, None)
        finally:
            del self._strangers[sock]
            (welcome or socket.socket.close)(sock)


async def dial(ip: str, port: int, secret: bytes) -> socket.socket:
    """Connect to a data port."""
    sock = guard_socket(socket.socket(_family(ip)))
    sock.settimeout(HANDSHAKE_SECONDS)
    try:
        # Not `sock_connect`: it starts libuv's threads, and a forked child then crashes at exit.
        await waiters.run(partial(sock.connect, (ip, port)), partial(hang_up, sock))
        sock.send(secret)
    except BaseException as error:
        sock.close()
        if not isinstance(error, OSError):
            raise
        raise TransportError(
            f"cannot reach data port {port} of {ip}: {error.strerror or 'timed out'} "
            "(set `data_port` to one that the firewall lets through)"
        ) from error
    return sock
