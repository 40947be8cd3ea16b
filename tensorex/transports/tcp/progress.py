"""Notices a path that is up but carries nothing, as behind a proxy that has stopped forwarding.

TCP's own timeouts cannot, since the proxy's kernel still answers.
"""

from __future__ import annotations

import asyncio
import select
import socket
import struct
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple, TypeVar

from tensorex.errors import SessionLostError, TransportError

T = TypeVar("T")
ROUND_SECONDS = 0.5
SILENT_ROUNDS = 7  # so that two attempts at a transfer end within 10 s
_INFO = struct.Struct("2xB53xI60xQQ")


class TcpInfo(NamedTuple):
    retransmits: int
    last_ack_recv: int  # milliseconds ago
    bytes_acked: int
    bytes_received: int

    @property
    def counts_bytes(self) -> bool:
        """A sandbox's kernel may not. On Linux, the greeting has made one of these positive."""
        return bool(self.bytes_acked or self.bytes_received)


def tcp_info(sock: socket.socket) -> TcpInfo:
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _INFO.size)
    return TcpInfo(*_INFO.unpack(info.ljust(_INFO.size, b"\0")))


def is_readable(sock: socket.socket) -> bool:
    (poller := select.poll()).register(sock, select.POLLIN)
    return bool(poller.poll(0))


def hang_up(sock: socket.socket) -> None:
    """Wake the thread that is blocked on a socket."""
    with suppress(OSError):
        # Not `SSLSocket.shutdown`, which would turn TLS off while that thread uses it.
        socket.socket.shutdown(sock, socket.SHUT_RDWR)


async def unless_silent(
    sock: socket.socket, ping: Callable[[], Awaitable[object]], work: Awaitable[T]
) -> T:
    """Await a thread's work on a socket, and break that if the peer is awake but nothing comes."""
    watching: list[asyncio.Task[bool]] = []
    timer = asyncio.get_running_loop().call_later(
        ROUND_SECONDS, lambda: watching.append(asyncio.create_task(_watch(sock, ping)))
    )
    try:
        return await work
    except OSError:
        if any(task.done() and not task.cancelled() and task.result() for task in watching):
            raise TransportError("the peer is up, but nothing comes from its data port") from None
        raise
    finally:
        timer.cancel()
        for task in watching:
            task.cancel()


async def _watch(sock: socket.socket, ping: Callable[[], Awaitable[object]]) -> bool:
    """A round needs a turn of the peer's loop, so a peer that is merely busy is never blamed."""
    with suppress(SessionLostError, OSError):
        received, rounds = tcp_info(sock).bytes_received, 0
        while rounds < SILENT_ROUNDS:
            await ping()
            await asyncio.sleep(ROUND_SECONDS)
            before, received = received, (info := tcp_info(sock)).bytes_received
            is_silent = info.counts_bytes and received == before and not is_readable(sock)
            rounds = rounds + 1 if is_silent else 0
        hang_up(sock)
        return True
    return False
