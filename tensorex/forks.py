"""Keeps a forked child off its parent's connections.

Inherited sockets would hide the parent's death from its peers, and the child's exit would shut
them down under the parent. So the child gets /dev/null in their place.
"""

from __future__ import annotations

import os
import resource
import socket
from contextlib import suppress
from ipaddress import IPv6Address, ip_address
from weakref import WeakKeyDictionary, WeakSet

from tensorex.errors import FailedPreconditionError

_claimed = _forked = False
_spare_fd: int | None = None  # so that a child can do its work when descriptors have run out
_sockets: WeakSet[socket.socket] = WeakSet()
# gRPC hides its file descriptors, so they are recognised by the address that they serve or call.
_endpoints: WeakKeyDictionary[object, tuple[str, int, bool]] = WeakKeyDictionary()


def is_forked() -> bool:
    """Whether tensorex ran in a process that forked this one."""
    return _forked


def claim_process() -> None:
    """Note that tensorex runs in this process, unless it ran in one that forked it."""
    global _claimed, _spare_fd
    if not _claimed:
        with suppress(OSError):
            _spare_fd = os.open(os.devnull, os.O_RDONLY)
    _claimed = True
    if _forked:
        raise FailedPreconditionError(
            "tensorex was in use in the process that forked this one, and gRPC does not survive "
            "a fork: use it in a process that was started with 'spawn'"
        )


def guard_socket(sock: socket.socket) -> socket.socket:
    _sockets.add(sock)
    return sock


def guard_endpoint(owner: object, ip: str, port: int, *, listening: bool) -> None:
    """While `owner` lives, guard the TCP sockets that serve or call an address."""
    _endpoints[owner] = (ip, port, listening)


def _plain(ip: str) -> object:
    address = ip_address(ip)
    return address.ipv4_mapped or address if isinstance(address, IPv6Address) else address


def _is_guarded(sock: socket.socket) -> bool:
    if sock.family not in (socket.AF_INET, socket.AF_INET6) or sock.type != socket.SOCK_STREAM:
        return False
    for ip, port, listening in _endpoints.values():
        with suppress(OSError):
            found = sock.getsockname() if listening else sock.getpeername()
            anywhere = ip_address(ip).is_unspecified
            if found[1] == port and (anywhere or _plain(found[0]) == _plain(ip)):
                return True
    return False


def _disown() -> None:
    global _forked, _spare_fd
    _forked = _claimed
    if not _sockets and not _endpoints:
        return
    if _spare_fd is not None:
        os.close(_spare_fd)
        _spare_fd = None
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    try:
        _replace_sockets()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def _replace_sockets() -> None:
    fds = {sock.fileno() for sock in _sockets} - {-1}
    socket_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)  # else wrapping a file descriptor would make it non-blocking
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            sock = socket.socket(fileno=int(name))
            try:
                if _is_guarded(sock):
                    fds.add(sock.fileno())
            finally:
                sock.detach()
    socket.setdefaulttimeout(socket_timeout)
    null = os.open(os.devnull, os.O_RDWR)
    for fd in fds:
        os.dup2(null, fd, inheritable=False)
    os.close(null)
    _sockets.clear()
    _endpoints.clear()


os.register_at_fork(after_in_child=_disown)
