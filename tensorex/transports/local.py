"""What `shm` and `cma` share: the fd socket, and the wire between two ends on one host.

The fd socket is a Unix socket between two managers. That it connects proves that they share a host,
and it passes file descriptors. The wire is another Unix socket, which is passed over the first.
"""

from __future__ import annotations

import hmac
import os
import secrets
import select
import socket
import struct
from contextlib import suppress

from tensorex.errors import TransportError
from tensorex.forks import guard_socket
from tensorex.memory.slabs import SharedSlab
from tensorex.transports.base import ControlChannel
from tensorex.transports.open_files import check_spare_files
from tensorex.transports.shared_wire import RING_BYTES, SharedWire
from tensorex.transports.socket_wire import SocketWire
from tensorex.transports.wire import Wire
from tensorex.v1.transport_pb2 import LocalDial

_CREDENTIALS = struct.Struct("iII")  # struct ucred


def pid_of_peer(sock: socket.socket) -> int:
    """The process at the other end, as the kernel names it. It must be this user's."""
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, user, _ = _CREDENTIALS.unpack(credentials)
    if user != (own := os.geteuid()):
        raise TransportError(f"the two ends run as different users, {own} and {user}")
    return int(pid)


def has_hung_up(fd_socket: socket.socket) -> bool:
    poll = select.poll()
    poll.register(fd_socket, select.POLLHUP)
    return bool(poll.poll(0))


def _new_socket() -> socket.socket:
    check_spare_files()
    sock = guard_socket(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    sock.setblocking(False)
    return sock


def _path(dial: LocalDial) -> str:
    return f"\0tensorex-{dial.name.hex()}"


async def invite(control: ControlChannel, *, wire: bool = False) -> socket.socket:
    """Have the peer connect to this end."""
    dial = LocalDial(name=secrets.token_bytes(16), secret=secrets.token_bytes(16), wire=wire)
    with _new_socket() as listener:
        listener.bind(_path(dial))
        listener.listen()
        await control.ask(dial)
        # The peer connected and wrote before it answered, so nothing here waits.
        while True:
            sock = guard_socket(listener.accept()[0])
            sock.setblocking(False)
            with suppress(OSError):  # a connection that is not the peer's
                pid_of_peer(sock)
                if hmac.compare_digest(sock.recv(64), dial.secret):
                    return sock
            sock.close()


def accept_invitation(dial: LocalDial) -> socket.socket:
    sock = _new_socket()
    try:
        sock.connect(_path(dial))
        pid_of_peer(sock)
        sock.send(dial.secret)
    except OSError as error:
        sock.close()
        if isinstance(error, TransportError):
            raise
        raise TransportError("the two ends are not on one host and network namespace") from error
    return sock


async def open_wire(control: ControlChannel, *, with_rings: bool) -> Wire:
    with await invite(control, wire=True) as fd_socket:
        fds = socket.recv_fds(fd_socket, 1, 2)[1]
    for fd in fds:
        os.set_inheritable(fd, False)
    if len(fds) != 1 + with_rings:
        for fd in fds:
            os.close(fd)
        raise TransportError("no file descriptor arrived: is `ulimit -n` too low?")
    sock = guard_socket(socket.socket(fileno=fds[0]))
    if not with_rings:
        return SocketWire(sock)
    return SharedWire(sock, SharedSlab(secrets.randbits(64), fds[1]), half=0)


def answer_wire(control: ControlChannel, dial: LocalDial, *, with_rings: bool) -> None:
    slab = SharedSlab.create(2 * RING_BYTES) if with_rings else None
    with accept_invitation(dial) as fd_socket:
        mine, theirs = socket.socketpair()
        guard_socket(mine)
        control.accept_wire(SocketWire(mine) if slab is None else SharedWire(mine, slab, half=1))
        with theirs:
            socket.send_fds(fd_socket, [b"w"], [theirs.fileno(), *([slab.fd] if slab else [])])
