"""What every connection to a data port needs, with TLS or without."""

from __future__ import annotations

import asyncio
import select
import socket
import ssl
from contextlib import suppress

from tensorex.concurrency import resolve

_IDLE_SECONDS = 30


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


def hang_up(sock: socket.socket) -> None:
    """Wake the thread that is blocked on a socket."""
    with suppress(OSError):
        # Not `SSLSocket.shutdown`, which would turn TLS off while that thread uses it.
        socket.socket.shutdown(sock, socket.SHUT_RDWR)


def _is_readable(sock: socket.socket) -> bool:
    (poller := select.poll()).register(sock, select.POLLIN)
    return bool(poller.poll(0))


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
                is_late = not (ready.done() or _is_readable(sock))
            finally:
                loop.remove_reader(sock.fileno())
                loop.remove_writer(sock.fileno())
    return data
