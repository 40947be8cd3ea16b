"""A wire over a stream socket. Subclasses say how eager data travels."""

from __future__ import annotations

import asyncio
import os
import select
import socket
import struct
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from tensorex.errors import ProtocolError
from tensorex.limits import MAX_FRAME_BYTES
from tensorex.memory.allocator import ALIGNMENT
from tensorex.memory.regions import Region
from tensorex.quantities import KIB, MIB
from tensorex.transports.wire import EagerData, Sink, Wire

# The size of the frame, the size of its eager data, and two numbers for subclasses.
_HEADER = struct.Struct("<IIII")
pack_header, _unpack, _HEADER_BYTES = _HEADER.pack, _HEADER.unpack_from, _HEADER.size
MAX_EAGER_BYTES = 2 * MIB  # more would hold the loop too long, and threads would be faster
READ_BYTES = 32 * KIB  # bounds the messages that are handled in one turn of the loop
_NO_SIGNAL = int(socket.MSG_NOSIGNAL)


class SocketWire(Wire):
    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._sock, self._fd = sock, sock.fileno()
        self._loop = asyncio.get_running_loop()
        self._put: Callable[[bytes | memoryview, int], int] = sock.send
        self._get: Callable[[int], bytes] = partial(os.read, self._fd)
        self._readable = select.poll()
        self._readable.register(self._fd, select.POLLIN)
        self._sink: Sink | None = None
        self._unread = bytearray()
        self._backlog: deque[memoryview] = deque()
        self._drained = asyncio.Event()
        self._drained.set()
        self._closed = False
        self._is_local = sock.family == socket.AF_UNIX

    @property
    def outlives_this_process(self) -> bool:
        return self._is_local and not self._backlog  # TCP's reset discards what is unread

    def start(self, sink: Sink) -> None:
        self._sink = sink
        self._loop.add_reader(self._fd, self._on_readable)

    def send(self, frame: bytes, eager_data: Sequence[Region] = ()) -> None:
        self._write(pack_header(len(frame), 0, 0, 0) + frame)

    async def drain(self) -> None:
        await self._drained.wait()

    def close(self) -> None:
        if not self._closed:
            self._closed, self._sink = True, None
            self._loop.remove_reader(self._fd)
            self._loop.remove_writer(self._fd)
            self._sock.close()
            self._backlog.clear()
            self._drained.set()

    def _write(self, data: bytes, more: Sequence[bytes | memoryview] = ()) -> None:
        """What the socket does not take at once is copied."""
        sent = 0
        if not self._backlog:
            try:
                if more:
                    sent = self._sock.sendmsg([data, *more], (), _NO_SIGNAL)
                elif (sent := self._put(data, _NO_SIGNAL)) == len(data):
                    return None
            except BlockingIOError:
                pass
            except OSError:
                return self._break()
        was_drained = not self._backlog
        for buffer in (data, *more):
            if sent < len(buffer):
                self._backlog.append(memoryview(bytes(buffer[sent:])))
            sent = max(0, sent - len(buffer))
        if was_drained and self._backlog:
            self._drained.clear()
            self._loop.add_writer(self._fd, self._write_backlog)

    def _break(self) -> None:
        """No frame may follow one that was lost. Both ends read what has come, and then the end."""
        self._backlog.clear()
        self._is_local = False
        with suppress(OSError):
            socket.socket.shutdown(self._sock, socket.SHUT_RDWR)  # an SSLSocket's turns TLS off

    def _write_backlog(self) -> None:
        try:
            while self._backlog:
                buffer = self._backlog[0]
                sent = self._put(buffer[:MAX_EAGER_BYTES], _NO_SIGNAL)
                if sent < len(buffer):
                    self._backlog[0] = buffer[sent:]
                    return
                self._backlog.popleft()
        except BlockingIOError:
            return
        except OSError:
            self._break()
        self._loop.remove_writer(self._fd)
        self._drained.set()

    def poll(self) -> bool:
        if self._sink is None or not self._readable.poll(0):
            return False
        self._on_readable()
        return True

    def _on_readable(self) -> None:
        try:
            if self._read():
                return
        except BlockingIOError:
            return
        except ProtocolError as error:
            if self._sink is not None:
                self._sink.refuse(error)
        except OSError:
            pass
        if self._sink is not None:
            self._sink.close()

    def _read(self) -> bool:
        """Deliver the frames that have come. False if the stream has ended."""
        wanted = READ_BYTES
        if len(unread := self._unread) >= _HEADER_BYTES:  # an ack may wait behind a large frame
            missing = _HEADER_BYTES + _unpack(unread)[0] - len(unread)
            wanted = max(wanted, min(missing, MAX_EAGER_BYTES))
        if not (data := self._get(wanted)):
            return False
        if unread:
            unread += data
            if len(unread) >= _HEADER_BYTES:
                size: int = _unpack(unread)[0]
                if len(unread) < _HEADER_BYTES + size:
                    _check_size(size)
                    return True
            data = bytes(unread)
            unread.clear()
        at, end = 0, len(data)
        while (start := at + _HEADER_BYTES) <= end and self._sink is not None:
            size, nbytes, first, second = _unpack(data, at)
            if start + size > end:
                _check_size(size)
                break
            at = start + size
            if not (nbytes or second):
                self._sink.on_frame(data[start:at], None)
            elif nbytes > MAX_EAGER_BYTES:
                raise ProtocolError(f"eager data of {nbytes} bytes is over {MAX_EAGER_BYTES}")
            else:
                at += self._receive(data[start:at], nbytes, first, second, memoryview(data)[at:])
            if at == end:
                return True
        unread += data[at:]
        return True

    def _receive(self, frame: bytes, nbytes: int, first: int, second: int, rest: memoryview) -> int:
        """Handle a frame with a full header. Returns how much of `rest` belongs to it."""
        raise ProtocolError("this wire takes no eager data")

    def _deliver(self, frame: bytes, eager_data: EagerData | None) -> None:
        if self._sink is not None:
            self._sink.on_frame(frame, eager_data)


def eager_size(regions: Sequence[Region]) -> int:
    """Their size as eager data, with padding. It is 0 if they are too large, or on a GPU."""
    nbytes = 0
    for region in regions:
        if region.gpu is not None:
            return 0
        nbytes += region.nbytes + -region.nbytes % ALIGNMENT
    return nbytes if nbytes <= MAX_EAGER_BYTES else 0


def _check_size(size: int) -> None:
    if size > MAX_FRAME_BYTES:
        raise ProtocolError(f"a frame of {size} bytes is over the limit of {MAX_FRAME_BYTES}")
