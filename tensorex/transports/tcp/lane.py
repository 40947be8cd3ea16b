"""One data connection. Its blocking calls run on threads, and `interrupt` ends them."""

from __future__ import annotations

import socket
import struct
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import accumulate

from tensorex.errors import TransportError
from tensorex.memory.regions import Region, batches, select
from tensorex.quantities import KIB, MIB
from tensorex.transports.tcp.splice import Splicer

_REQUEST = struct.Struct("<3Q")  # ticket, first byte, end byte
_CALL_BYTES = 64 * MIB
_IDLE_SECONDS = 30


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


def tune(sock: socket.socket) -> None:
    # No TCP_USER_TIMEOUT: it drops a live peer that is not reading. The control stream's
    # keep-alive notices a dead one.
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # So that a firewall does not forget an idle connection.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _IDLE_SECONDS)


class Lane:
    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(True)
        tune(sock)
        # What waits in the socket goes cold. This does not limit what is in flight.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 256 * KIB)
        self._sock = sock

    def fetch(self, ticket: int, targets: Run, start: int, end: int) -> None:
        self._sock.sendall(_REQUEST.pack(ticket, start, end))
        for regions in targets.cut(start, end):
            _move(regions, lambda rest: self._sock.recvmsg_into(rest, 0, socket.MSG_WAITALL)[0])

    def serve(self, offers: Mapping[int, Run]) -> None:
        """Answer requests until the connection ends or one is bad."""
        with suppress(OSError, struct.error), ExitStack() as stack:
            try:
                send = stack.enter_context(closing(Splicer(self._sock))).send
            except OSError:
                send = self._send_copy
            while self._serve_one(offers, send):
                pass
        self.interrupt()

    def _serve_one(
        self, offers: Mapping[int, Run], send: Callable[[Sequence[Region]], None]
    ) -> bool:
        ticket, start, end = _REQUEST.unpack(self._sock.recv(_REQUEST.size, socket.MSG_WAITALL))
        run = offers.get(ticket)
        if run is None or not start < end <= run.nbytes:
            return False
        for regions in run.cut(start, end):
            if ticket not in offers:
                return False
            send(regions)
        return True

    def _send_copy(self, regions: Sequence[Region]) -> None:
        _move(regions, lambda rest: self._sock.sendmsg(rest, (), socket.MSG_NOSIGNAL))

    def interrupt(self) -> None:
        hang_up(self._sock)

    def close(self) -> None:
        """Only when no thread uses the lane, or its descriptor could be reused under it."""
        self._sock.close()


def hang_up(sock: socket.socket) -> None:
    """Wake the thread that is blocked on a socket."""
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


def _move(regions: Sequence[Region], call: Callable[[list[memoryview]], int]) -> None:
    views, done = [region.view() for region in regions], 0
    while done < len(views):
        moved = call(views[done:])
        if moved == 0:
            raise TransportError("the data connection closed in mid-transfer")
        while done < len(views) and moved >= len(views[done]):
            moved -= len(views[done])
            done += 1
        if moved:
            views[done] = views[done][moved:]
