"""One data connection. Its blocking calls run on threads, and `interrupt` ends them."""

from __future__ import annotations

import signal
import socket
import ssl
import struct
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import accumulate

from tensorex.errors import LeaseLostError, TransportError
from tensorex.memory.fences import reading
from tensorex.memory.regions import Region, batches, select
from tensorex.quantities import KIB, MIB
from tensorex.transports.tcp.sockets import break_on_silence, hang_up, tune
from tensorex.transports.tcp.splice import Splicer

_REQUEST = struct.Struct("<3Q")  # ticket, first byte, end byte
_CALL_BYTES = 64 * MIB
READER_PATIENCE = 6  # seconds. It sends too little for a busy holder to leave unread.
HOLDER_PATIENCE = 60  # a live reader that stops for longer has to ask again


class Run:
    """Regions laid back to back, to be addressed by byte."""

    def __init__(self, regions: Sequence[Region]) -> None:
        self._regions = regions
        self._starts = [0, *accumulate(region.nbytes for region in regions)]
        self.nbytes = self._starts[-1]

    def cut(self, start: int, end: int) -> Iterator[list[Region]]:
        """The bytes from `start` to `end`, in lists that one system call can take."""
        span = []
        index = bisect_right(self._starts, start) - 1
        while start < end:
            size = min(end, self._starts[index + 1]) - start
            span.append(self._regions[index].slice(start - self._starts[index], size))
            start, index = start + size, index + 1
        for batch in batches(enumerate(region.nbytes for region in span), _CALL_BYTES):
            yield select(span, batch)


class Lane:
    def __init__(self, sock: socket.socket, patience: int) -> None:
        sock.setblocking(True)
        tune(sock)
        break_on_silence(sock, patience)
        # What waits in the socket goes cold. This does not limit what is in flight.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 256 * KIB)
        self._sock = sock

    def fetch(self, ticket: int, targets: Run, start: int, end: int) -> None:
        self._sock.sendall(_REQUEST.pack(ticket, start, end))
        for regions in targets.cut(start, end):
            self._fill([region.view() for region in regions])

    def serve(self, offers: Mapping[int, Run]) -> None:
        """Answer requests until the connection ends or one is bad."""
        # Neither splice nor OpenSSL has MSG_NOSIGNAL.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        with suppress(OSError, LeaseLostError), ExitStack() as stack:
            send = self._sender(stack)
            while self._serve_one(offers, send):
                pass
        self.interrupt()

    def _serve_one(
        self, offers: Mapping[int, Run], send: Callable[[Sequence[Region]], None]
    ) -> bool:
        self._fill([request := memoryview(bytearray(_REQUEST.size))])
        ticket, start, end = _REQUEST.unpack(request)
        run = offers.get(ticket)
        if run is None or not start < end <= run.nbytes:
            return False
        for regions in run.cut(start, end):
            if ticket not in offers:
                return False
            with reading(regions[0].fence, self.interrupt):
                send(regions)
        return True

    def _fill(self, views: list[memoryview]) -> None:
        _move(views, lambda rest: self._sock.recvmsg_into(rest, 0, socket.MSG_WAITALL)[0])

    def _sender(self, stack: ExitStack) -> Callable[[Sequence[Region]], None]:
        try:
            return stack.enter_context(closing(Splicer(self._sock))).send
        except OSError:
            return self._send_copy

    def _send_copy(self, regions: Sequence[Region]) -> None:
        views = [region.view() for region in regions]
        _move(views, lambda rest: self._sock.sendmsg(rest, (), socket.MSG_NOSIGNAL))

    def interrupt(self) -> None:
        hang_up(self._sock)

    def close(self) -> None:
        """Only when no thread uses the lane, or its descriptor could be reused under it."""
        self._sock.close()


class _TlsLane(Lane):
    """OpenSSL takes one buffer at a time, and none by reference."""

    def _fill(self, views: list[memoryview]) -> None:
        for view in views:
            _move([view], lambda rest: self._sock.recv_into(rest[0]))

    def _sender(self, stack: ExitStack) -> Callable[[Sequence[Region]], None]:
        return self._send_copy

    def _send_copy(self, regions: Sequence[Region]) -> None:
        for region in regions:
            self._sock.sendall(region.view())


def lane_on(sock: socket.socket, patience: int) -> Lane:
    return (_TlsLane if isinstance(sock, ssl.SSLSocket) else Lane)(sock, patience)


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
