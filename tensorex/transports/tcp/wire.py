"""The wire over TCP, on which eager data follows its frame."""

from __future__ import annotations

import socket
import ssl
import struct
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from tensorex.errors import ResourceExhaustedError
from tensorex.memory.allocator import ALIGNMENT
from tensorex.memory.pool import Pool
from tensorex.memory.regions import Region
from tensorex.transports.socket_wire import READ_BYTES, SocketWire, eager_size, pack_header
from tensorex.transports.tcp.sockets import tune
from tensorex.transports.wire import EagerData, Wire

CHECK_SECONDS = 1.0
MAX_SILENT_CHECKS = 6
_INFO = struct.Struct("2xB53xI")  # of tcp_info: retransmits, and last_ack_recv in milliseconds
_PADDING = bytes(ALIGNMENT)
_MAX_REGIONS = 500  # each with its padding, in one system call


class TcpWire(SocketWire):
    def __init__(self, sock: socket.socket, pool: Pool) -> None:
        tune(sock)
        super().__init__(sock)
        self._pool = pool
        self._arriving: tuple[bytes, Region] | None = None
        self._filled = self._silent_checks = 0
        self._check = self._loop.call_later(CHECK_SECONDS, self._check_path)

    def _check_path(self) -> None:
        """Unlike `break_on_silence`, this spares a peer that is merely not reading."""
        info = self._sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _INFO.size)
        retransmissions, unanswered = _INFO.unpack(info)
        is_silent = retransmissions and unanswered >= 1000 * CHECK_SECONDS
        self._silent_checks = self._silent_checks + 1 if is_silent else 0
        if self._silent_checks >= MAX_SILENT_CHECKS and self._sink is not None:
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
        self._put, self._get = partial(_put_records, sock), partial(sock.recv, READ_BYTES)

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


def wire_on(sock: socket.socket, pool: Pool) -> Wire:
    return _TlsWire(sock, pool) if isinstance(sock, ssl.SSLSocket) else TcpWire(sock, pool)
