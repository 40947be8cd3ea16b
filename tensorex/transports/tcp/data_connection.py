"""One data connection. Its blocking calls run on threads, and `interrupt` ends them."""

from __future__ import annotations

import ctypes
import fcntl
import os
import signal
import socket
import ssl
import struct
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import accumulate

from tensorex.errors import LeaseLostError, TransportError
from tensorex.memory.fences import reading
from tensorex.memory.regions import Region, batches, select
from tensorex.quantities import KIB, MIB
from tensorex.transports.tcp.progress import hang_up
from tensorex.transports.tcp.sockets import break_on_silence, tune

PIPE_BYTES = MIB

_vmsplice = ctypes.CDLL(None, use_errno=True).vmsplice
_vmsplice.restype = ctypes.c_ssize_t
_vmsplice.argtypes = (ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint)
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
            self._refer(array("Q"))
        except OSError:
            self.close()
            raise

    def send(self, regions: Sequence[Region]) -> None:
        for batch in batches(enumerate(region.nbytes for region in regions), PIPE_BYTES):
            vectors = array("Q")  # as struct iovec
            for index, offset, size in batch:
                vectors.extend((regions[index].address + offset, size))
            while vectors:
                left = taken = self._refer(vectors)
                while left:
                    left -= os.splice(self._out, self._socket, left)
                while vectors and taken >= vectors[1]:
                    taken -= vectors[1]
                    del vectors[:2]
                if taken:
                    vectors[0] += taken
                    vectors[1] -= taken

    def _refer(self, vectors: array[int]) -> int:
        taken: int = _vmsplice(self._in, vectors.buffer_info()[0], len(vectors) // 2, 0)
        if taken < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return taken

    def close(self) -> None:
        os.close(self._in)
        os.close(self._out)


class RegionChain:
    """Regions laid back to back, to be addressed by byte."""

    def __init__(self, regions: Sequence[Region]) -> None:
        self._regions = regions
        self._starts = [0, *accumulate(region.nbytes for region in regions)]
        self.nbytes = self._starts[-1]

    def cut(self, start: int, end: int) -> Iterator[list[Region]]:
        """The bytes from `start` to `end`, in lists that one system call can take."""
        regions = []
        index = bisect_right(self._starts, start) - 1
        while start < end:
            size = min(end, self._starts[index + 1]) - start
            regions.append(self._regions[index].slice(start - self._starts[index], size))
            start, index = start + size, index + 1
        for batch in batches(enumerate(region.nbytes for region in regions), _CALL_BYTES):
            yield select(regions, batch)


class DataConnection:
    def __init__(self, sock: socket.socket, timeout: int) -> None:
        sock.setblocking(True)
        tune(sock)
        break_on_silence(sock, timeout)
        # Unsent bytes fall out of the CPU's cache, so keep few. Bytes in flight are not limited.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 256 * KIB)
        self.socket = sock

    def fetch(self, ticket: int, targets: RegionChain, start: int, end: int) -> None:
        self.socket.sendall(_REQUEST.pack(ticket, start, end))
        for regions in targets.cut(start, end):
            self._fill([region.view() for region in regions])

    def serve(self, offers: Mapping[int, RegionChain]) -> None:
        """Answer requests until the connection ends or one is bad."""
        # Neither splice nor OpenSSL has MSG_NOSIGNAL.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        with suppress(OSError, LeaseLostError), ExitStack() as stack:
            send = self._sender(stack)
            while self._serve_one(offers, send):
                pass
        self.interrupt()

    def _serve_one(
        self, offers: Mapping[int, RegionChain], send: Callable[[Sequence[Region]], None]
    ) -> bool:
        self._fill([request := memoryview(bytearray(_REQUEST.size))])
        ticket, start, end = _REQUEST.unpack(request)
        chain = offers.get(ticket)
        if chain is None or not start < end <= chain.nbytes:
            return False
        for regions in chain.cut(start, end):
            if ticket not in offers:
                return False
            with reading(regions[0].fence, self.interrupt):
                send(regions)
        return True

    def _fill(self, views: list[memoryview]) -> None:
        _move(views, lambda rest: self.socket.recvmsg_into(rest, 0, socket.MSG_WAITALL)[0])

    def _sender(self, stack: ExitStack) -> Callable[[Sequence[Region]], None]:
        try:
            return stack.enter_context(closing(Splicer(self.socket))).send
        except OSError:
            return self._send_copy

    def _send_copy(self, regions: Sequence[Region]) -> None:
        views = [region.view() for region in regions]
        _move(views, lambda rest: self.socket.sendmsg(rest, (), socket.MSG_NOSIGNAL))

    def interrupt(self) -> None:
        hang_up(self.socket)

    def close(self) -> None:
        """Call it only when no thread uses the socket, since its fd may then be reused."""
        self.socket.close()


class _TlsDataConnection(DataConnection):
    """OpenSSL takes one buffer at a time, and none by reference."""

    def _fill(self, views: list[memoryview]) -> None:
        for view in views:
            _move([view], lambda rest: self.socket.recv_into(rest[0]))

    def _sender(self, stack: ExitStack) -> Callable[[Sequence[Region]], None]:
        return self._send_copy

    def _send_copy(self, regions: Sequence[Region]) -> None:
        for region in regions:
            self.socket.sendall(region.view())


def data_connection_on(sock: socket.socket, timeout: int) -> DataConnection:
    kind = _TlsDataConnection if isinstance(sock, ssl.SSLSocket) else DataConnection
    return kind(sock, timeout)


def _move(views: list[memoryview], call: Callable[[list[memoryview]], int]) -> None:
    done = 0
    while done < len(views):
        moved = call(views[done:])
        if moved == 0:
            raise TransportError("the data connection closed in mid-transfer")
        while done < len(views) and moved >= len(views[done]):
            moved -= len(views[done])
            done += 1
        if moved:
            views[done] = views[done][moved:]
