"""A Unix socket between two managers. That it connects proves that they share a host."""

from __future__ import annotations

import hmac
import os
import secrets
import socket
import struct
from contextlib import suppress

from tensorex.errors import TransportError
from tensorex.forks import guard_socket
from tensorex.transports.base import ControlChannel
from tensorex.v1.transport_pb2 import LocalDial

_CREDENTIALS = struct.Struct("iII")  # struct ucred


def pid_of_peer(sock: socket.socket) -> int:
    """The kernel's word on the process at the other end, which must be this user's."""
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, user, _ = _CREDENTIALS.unpack(credentials)
    if user != (own := os.geteuid()):
        raise TransportError(f"the two ends run as different users, {own} and {user}")
    return int(pid)


def _new_socket() -> socket.socket:
    sock = guard_socket(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    sock.setblocking(False)
    return sock


def _path(dial: LocalDial) -> str:
    return f"\0tensorex-{dial.name.hex()}"


async def invite(line: ControlChannel, *, wire: bool = False) -> socket.socket:
    """Have the twin connect to this end."""
    dial = LocalDial(name=secrets.token_bytes(16), secret=secrets.token_bytes(16), wire=wire)
    with _new_socket() as listener:
        listener.bind(_path(dial))
        listener.listen()
        await line.ask(dial)
        # The twin connected and wrote before it answered, so nothing here waits.
        while True:
            sock = guard_socket(listener.accept()[0])
            sock.setblocking(False)
            with suppress(OSError):  # a stranger's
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
