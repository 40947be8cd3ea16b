"""The wire over TCP, on which eager data follows its frame."""

from __future__ import annotations

import socket
import ssl
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from tensorex.errors import ResourceExhaustedError
from tensorex.memory.allocator import ALIGNMENT
from tensorex.memory.pool import Pool
from tensorex.memory.regions import Region
from tensorex.transports.socket_wire import SocketWire, eager_size, pack_header
from tensorex.transports.tcp.progress import is_readable, tcp_info
from tensorex.transports.tcp.sockets import tune
from tensorex.transports.wire import EagerData

CHECK_SECONDS = 1.0
MAX_SILENT_CHECKS = 6
MAX_STARVED_CHECKS = 4
_PADDING = bytes(ALIGNMENT)
_MAX_REGIONS = 500  # each with its padding, in one system call


class TcpWire(SocketWire):
    def __init__(self, sock: socket.socket, pool: Pool) -> None:
        tune(sock)
        super().__init__(sock)
        self._pool = pool
        self._arriving: tuple[bytes, Region] | None = None
        self._filled = self._silent_checks = self._starved_checks = 0
        self.report: Callable[[int], None] = lambda _: None  # sets `bytes_due` at the other end
        self.bytes_due = 0
        self._last = tcp_info(sock)
        self._check = self._loop.call_later(CHECK_SECONDS, self._check_path)

    def _check_path(self) -> None:
        """Unlike `break_on_silence`, this spares a peer that is merely not reading."""
        last, info = self._last, tcp_info(self._sock)
        self._last = info
        if info.bytes_acked != last.bytes_acked:
            self.report(info.bytes_acked)
        is_silent = info.retransmits and info.last_ack_recv >= 1000 * CHECK_SECONDS
        self._silent_checks = self._silent_checks + 1 if is_silent else 0
        # Something between the two ends has acked bytes, and kept them. A SYN counts as one.
        is_starved = last.bytes_received == info.bytes_received < self.bytes_due - 1
        self._starved_checks = self._starved_checks + 1 if is_starved and info.counts_bytes else 0
        is_starved = self._starved_checks >= MAX_STARVED_CHECKS and not is_readable(self._sock)
        if (self._silent_checks >= MAX_SILENT_CHECKS or is_starved) and self._sink is not None:
            self._sink.close()
        else:
            self._check = self._loop.call_later(CHECK_SECONDS, self._check_path)

    def takes(self, regions: Sequence[Region]) -> bool:
        return len(regions) <= _MAX_REGIONS and eager_size(regions) > 0

    def send(self, frame: bytes, eager_data: Sequence[Region] = ()) -> None:
        buffers: list[bytes | memoryview] = []
        for region in eager_data:
            buffers += region.view(), _PADDING[: -region.nbytes % ALIGNMENT]
        self._write(pack_header(len(frame), eager_size(eager_data), 0, 0) + frame, buffers)

    def _receive(self, frame: bytes, nbytes: int, first: int, second: int, rest: memoryview) -> int:
        try:
            region = self._pool.allocate_now(nbytes).region().slice(0, nbytes)
        except ResourceExhaustedError as error:
            raise ConnectionError(str(error)) from None
        self._filled = taken = min(nbytes, len(rest))
        region.view()[:taken] = rest[:taken]
        self._arriving = frame, region
        self._deliver_if_whole()
        return taken

    def _read(self) -> bool:
        if self._arriving is None:
            return super()._read()
        got = self._sock.recv_into(self._arriving[1].view()[self._filled :])
        self._filled += got
        self._deliver_if_whole()
        return got > 0

    def _deliver_if_whole(self) -> None:
        assert self._arriving is not None
        frame, region = self._arriving
        if self._filled == region.nbytes:
            self._arriving = None
            self._deliver(frame, EagerData(region, keepable=True))

    def close(self) -> None:
        super().close()
        self._check.cancel()
        self._arriving = None


class _TlsWire(TcpWire):
    _sock: ssl.SSLSocket

    def __init__(self, sock: ssl.SSLSocket, pool: Pool) -> None:
        super().__init__(sock, pool)
        self._put, self._get = partial(_put_records, sock), sock.recv

    def _write(self, data: bytes, more: Sequence[bytes | memoryview] = ()) -> None:
        # Joined, since OpenSSL requires that an unfinished write is retried with no fewer bytes.
        super()._write(b"".join([data, *more]))

    def _read(self) -> bool:
        with suppress(ssl.SSLWantReadError, ssl.SSLWantWriteError):
            while super()._read():
                # OpenSSL may still hold part of a record, which would not wake the loop.
                if self._closed or not (self._arriving or self._sock.pending()):
                    return True
            return False
        return True


def _put_records(sock: ssl.SSLSocket, data: bytes | memoryview, _flags: int) -> int:
    sent = 0
    with suppress(ssl.SSLWantReadError, ssl.SSLWantWriteError):
        while sent < len(data):
            sent += sock.send(memoryview(data)[sent:])
    return sent


def wire_on(sock: socket.socket, pool: Pool) -> TcpWire:
    return _TlsWire(sock, pool) if isinstance(sock, ssl.SSLSocket) else TcpWire(sock, pool)
