"""What `shm` and `cma` share: the fd socket, and the wire between two ends on one host.

The fd socket is a Unix socket between two managers. That it connects proves that they share a host,
and it passes file descriptors. The wire is another Unix socket, to which `shm` adds a ring of
shared memory for the eager data in each direction.
"""

from __future__ import annotations

import hmac
import os
import secrets
import socket
import struct
from array import array
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from tensorex.errors import ProtocolError, TransportError
from tensorex.forks import guard_socket
from tensorex.memory.allocator import ALIGNMENT
from tensorex.memory.regions import MEMORY, Region
from tensorex.memory.slabs import SharedSlab
from tensorex.quantities import KIB, MIB
from tensorex.transports.base import ControlChannel
from tensorex.transports.socket_wire import SocketWire, eager_size, pack_header
from tensorex.transports.wire import EagerData, Wire
from tensorex.v1.transport_pb2 import LocalDial

_CREDENTIALS = struct.Struct("iII")  # struct ucred


def pid_of_peer(sock: socket.socket) -> int:
    """The process at the other end, as the kernel names it. It must be this user's."""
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


RING_BYTES = 16 * MIB
PAGE_BYTES = 64 * KIB
PAGES = RING_BYTES // PAGE_BYTES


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


class _Slot:
    """The owner of one value's pages in the peer's ring. When it dies they can be reused."""

    __slots__ = ("_emptied", "_page", "_slab")

    def __init__(self, slab: SharedSlab, page: int, emptied: deque[int]) -> None:
        self._slab, self._page, self._emptied = slab, page, emptied

    def allocation(self) -> None:
        return None

    def __del__(self) -> None:
        self._emptied.append(self._page)


class SharedWire(SocketWire):
    """Eager data goes through a shared ring: two copies in cache beat `process_vm_readv`.

    It also needs no claim afterwards. The header's first number is the page at which the eager data
    starts. The second counts the slots that this end has emptied: the frame ends with a byte for
    each, which is its first page.
    """

    def __init__(self, sock: socket.socket, slab: SharedSlab, *, half: int) -> None:
        super().__init__(sock)
        self._slab = slab
        self._outward = slab.address + half * RING_BYTES
        self._inward = slab.address + (1 - half) * RING_BYTES
        self._used = bytearray(PAGES)
        self._lengths = array("H", bytes(2 * PAGES))
        self._emptied: deque[int] = deque()

    def takes(self, regions: Sequence[Region]) -> bool:
        nbytes = eager_size(regions)
        return nbytes > 0 and bytes(-(-nbytes // PAGE_BYTES)) in self._used

    def send(self, frame: bytes, eager_data: Sequence[Region] = ()) -> None:
        nbytes = page = emptied = 0
        if eager_data:
            nbytes, page = self._fill_slot(eager_data)
        if self._emptied:
            emptied = len(self._emptied)
            frame += bytes([self._emptied.popleft() for _ in range(emptied)])
        self._write(pack_header(len(frame), nbytes, page, emptied) + frame)

    def _fill_slot(self, eager_data: Sequence[Region]) -> tuple[int, int]:
        nbytes = eager_size(eager_data)
        pages = -(-nbytes // PAGE_BYTES)
        page = self._used.index(bytes(pages))  # the lowest is likeliest to be in cache
        self._used[page : page + pages], self._lengths[page] = b"\1" * pages, pages
        address = self._outward + page * PAGE_BYTES
        for region in eager_data:
            MEMORY[address : address + region.nbytes] = region.view()
            address += region.nbytes + -region.nbytes % ALIGNMENT
        return nbytes, page

    def _receive(self, frame: bytes, nbytes: int, first: int, second: int, rest: memoryview) -> int:
        if first * PAGE_BYTES + nbytes > RING_BYTES or second > len(frame):
            raise ProtocolError("a frame names pages that are not in the ring")
        if second:
            for page in frame[-second:]:
                self._used[page : page + self._lengths[page]] = bytes(self._lengths[page])
            frame = frame[:-second]
        eager = None
        if nbytes:
            slot = _Slot(self._slab, first, self._emptied)
            eager = EagerData(Region(self._inward + first * PAGE_BYTES, nbytes, slot), False)
        self._deliver(frame, eager)
        return 0
