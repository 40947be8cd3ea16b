"""One data connection. Its blocking calls run on threads, and `interrupt` ends them."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import signal
import socket
import ssl
import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from typing import TypeAlias

import numpy as np

from tensorex.errors import LeaseLostError, TransportError
from tensorex.memory.extents import MAX_IOVECS, Extents
from tensorex.memory.fences import reading
from tensorex.memory.layouts import region_of
from tensorex.memory.regions import MEMORY, Region, extents_of
from tensorex.quantities import KIB, MIB
from tensorex.transports.scattered import iovecs
from tensorex.transports.tcp.progress import hang_up
from tensorex.transports.tcp.sockets import break_on_silence, tune

PIPE_BYTES = MIB
_TCP_NOTSENT_LOWAT = 25  # which Pythons built against an old libc, such as conda's, lack

_libc = ctypes.CDLL(None, use_errno=True)
_vmsplice, _recvmsg, _sendmsg = _libc.vmsplice, _libc.recvmsg, _libc.sendmsg
_vmsplice.restype = _recvmsg.restype = _sendmsg.restype = ctypes.c_ssize_t
_vmsplice.argtypes = (ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint)
_recvmsg.argtypes = _sendmsg.argtypes = (ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_Message = ctypes.c_size_t * 7  # struct msghdr, with each field padded to a word
_Move: TypeAlias = Callable[[Extents], int]  # moves some bytes from their start, and says how many
_REQUEST = struct.Struct("<3Q")  # ticket, first byte, end byte
_CALL_BYTES = 64 * MIB
# The seconds of silence that break a connection. Linux also counts a peer that does not read as
# silent. A reader's requests always fit in the holder's socket, so its timeout can be short.
READER_TIMEOUT = 6
HOLDER_TIMEOUT = 60  # a live reader that stops for longer has to ask again


class Splicer:
    """Sends memory by reference, which saves the sender its copy into the kernel.

    The kernel reads the pages later, so this is only for bytes that their reader claims afterwards.
    It serves the thread that makes it, and raises OSError where a sandbox or a limit rules it out.
    """

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock.fileno()
        self._out, self._in = os.pipe()
        try:
            fcntl.fcntl(self._in, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
            self._refer(0, 0)
        except OSError:
            self.close()
            raise

    def send(self, extents: Extents) -> int:
        """Returns how many of their bytes it took."""
        left = taken = self._refer(*iovecs(extents))
        while left:
            left -= os.splice(self._out, self._socket, left)
        return taken

    def _refer(self, vectors: int, count: int) -> int:
        return _checked(_vmsplice, self._in, vectors, count, 0)

    def close(self) -> None:
        os.close(self._in)
        os.close(self._out)


class RegionChain:
    """Regions laid back to back, to be addressed by byte."""

    def __init__(self, regions: Sequence[Region]) -> None:
        self._regions, self._extents = regions, extents_of(regions)
        self.nbytes, self.fence = self._extents.nbytes, regions[0].fence

    def move(self, start: int, end: int, call: _Move, call_bytes: int = _CALL_BYTES) -> None:
        """Pass the bytes from `start` to `end` to as many system calls as they take."""
        while start < end:
            if not (
                moved := call(self._extents.cut(start, min(end, start + call_bytes), MAX_IOVECS))
            ):
                raise TransportError("the data connection closed in mid-transfer")
            start += moved


class DataConnection:
    def __init__(self, sock: socket.socket, timeout: int) -> None:
        sock.setblocking(True)
        tune(sock)
        break_on_silence(sock, timeout)
        # Unsent bytes fall out of the CPU's cache, so keep few. Bytes in flight are not limited.
        sock.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, 256 * KIB)
        self.socket = sock

    def fetch(self, ticket: int, targets: RegionChain, start: int, end: int) -> None:
        self.socket.sendall(_REQUEST.pack(ticket, start, end))
        targets.move(start, end, self._receive)

    def serve(self, offers: Mapping[int, RegionChain], *, is_extra: bool) -> None:
        """Answer requests until the connection ends or one is bad."""
        # Neither splice nor OpenSSL has MSG_NOSIGNAL.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        with suppress(OSError, LeaseLostError), ExitStack() as stack:
            if is_extra:
                self.socket.sendall(b"e")
            # An extra connection copies. A pipe takes two descriptors, and Linux allows a user
            # only 64 of this size.
            splicer = None if is_extra else self._splicer(stack)
            request = region_of(np.empty(_REQUEST.size, np.uint8))
            while self._serve_one(offers, splicer, request):
                pass
        self.interrupt()

    def _serve_one(
        self, offers: Mapping[int, RegionChain], splicer: Splicer | None, request: Region
    ) -> bool:
        send, call_bytes = (splicer.send, PIPE_BYTES) if splicer else (self._send, _CALL_BYTES)
        RegionChain([request]).move(0, request.nbytes, self._receive)
        ticket, start, end = _REQUEST.unpack(request.view())
        chain = offers.get(ticket)
        if chain is None or not start < end <= chain.nbytes:
            return False
        for first in range(start, end, _CALL_BYTES):
            if ticket not in offers:
                return False
            with reading(chain.fence, self.interrupt):
                chain.move(first, min(end, first + _CALL_BYTES), send, call_bytes)
        return True

    def _receive(self, extents: Extents) -> int:
        return self._pass(_recvmsg, extents, socket.MSG_WAITALL)

    def _send(self, extents: Extents) -> int:
        return self._pass(_sendmsg, extents, socket.MSG_NOSIGNAL)

    def _splicer(self, stack: ExitStack) -> Splicer | None:
        try:
            return stack.enter_context(closing(Splicer(self.socket)))
        except OSError:
            return None

    def _pass(self, call: Callable[..., int], extents: Extents, flags: int) -> int:
        """Python's own calls would need an object for each extent."""
        message = _Message(0, 0, *iovecs(extents))
        return _checked(call, self.socket.fileno(), message, int(flags))

    def interrupt(self) -> None:
        hang_up(self.socket)

    def close(self) -> None:
        """Call it only when no thread uses the socket, since its fd may then be reused."""
        self.socket.close()


class _TlsDataConnection(DataConnection):
    """OpenSSL takes one buffer at a time, and none by reference."""

    def _receive(self, extents: Extents) -> int:
        view, filled = _first_of(extents), 0
        while filled < len(view) and (more := self.socket.recv_into(view[filled:])):
            filled += more
        return filled

    def _send(self, extents: Extents) -> int:
        return self.socket.send(_first_of(extents))

    def _splicer(self, stack: ExitStack) -> None:
        return None


def data_connection_on(sock: socket.socket, timeout: int) -> DataConnection:
    kind = _TlsDataConnection if isinstance(sock, ssl.SSLSocket) else DataConnection
    return kind(sock, timeout)


def _first_of(extents: Extents) -> memoryview:
    address, size = extents.table[0].tolist()
    return MEMORY[address : address + size]


def _checked(call: Callable[..., int], *arguments: object) -> int:
    while (result := call(*arguments)) < 0:
        if (code := ctypes.get_errno()) != errno.EINTR:
            raise OSError(code, os.strerror(code))
    return result
