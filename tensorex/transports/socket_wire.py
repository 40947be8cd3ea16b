"""A wire over a stream socket. Subclasses say how cargo travels."""

from __future__ import annotations

import asyncio
import os
import socket
import struct
from collections import deque
from collections.abc import Sequence

from tensorex.memory.regions import Region
from tensorex.quantities import KIB, MIB
from tensorex.transports.wire import MAX_FRAME_BYTES, Cargo, Sink, Wire

HEADER = struct.Struct("<IIII")  # the frame's size, the cargo's, and two numbers for subclasses
MAX_CARGO_BYTES = 2 * MIB  # more would hold the loop too long, and threads would be faster
READ_BYTES = 32 * KIB  # bounds the messages that are handled in one turn of the loop


class SocketWire(Wire):
    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._sock, self._descriptor = sock, sock.fileno()
        self._loop = asyncio.get_running_loop()
        self._sink: Sink | None = None
        self._unread = bytearray()
        self._backlog: deque[memoryview] = deque()
        self._drained = asyncio.Event()
        self._drained.set()
        self._closed = False

    def start(self, sink: Sink) -> None:
        self._sink = sink
        self._loop.add_reader(self._descriptor, self.poll)

    def send(self, frame: bytes, cargo: Sequence[Region] = ()) -> None:
        self._write([HEADER.pack(len(frame), 0, 0, 0), frame])

    async def drain(self) -> None:
        await self._drained.wait()

    def close(self) -> None:
        if not self._closed:
            self._closed, self._sink = True, None
            self._loop.remove_reader(self._descriptor)
            self._loop.remove_writer(self._descriptor)
            self._sock.close()
            self._backlog.clear()
            self._drained.set()

    def _write(self, pieces: list[bytes | memoryview]) -> None:
        """What the socket does not take at once is copied."""
        sent = 0
        if not self._backlog:
            try:
                sent = self._sock.sendmsg(pieces, (), socket.MSG_NOSIGNAL)
            except BlockingIOError:
                pass
            except OSError:  # reading finds out too, after what is still there to be read
                return
            if sent == sum(map(len, pieces)):
                return
            self._drained.clear()
            self._loop.add_writer(self._descriptor, self._write_backlog)
        for piece in pieces:
            if sent < len(piece):
                self._backlog.append(memoryview(bytes(piece[sent:])))
            sent = max(0, sent - len(piece))

    def _write_backlog(self) -> None:
        try:
            while self._backlog:
                piece = self._backlog[0]
                sent = self._sock.send(piece[:MAX_CARGO_BYTES], socket.MSG_NOSIGNAL)
                if sent < len(piece):
                    self._backlog[0] = piece[sent:]
                    return
                self._backlog.popleft()
        except BlockingIOError:
            return
        except OSError:
            self._backlog.clear()
        self._loop.remove_writer(self._descriptor)
        self._drained.set()

    def poll(self) -> None:
        if self._sink is None:
            return
        try:
            if self._read():
                return
        except BlockingIOError:
            return
        except OSError:
            pass
        if self._sink is not None:
            self._sink.close()

    def _read(self) -> bool:
        """Deliver the frames that have come. False if the stream has ended or is malformed."""
        data = os.read(self._descriptor, READ_BYTES)
        if not data:
            return False
        if unread := self._unread:
            unread += data
            if len(unread) >= HEADER.size:
                size: int = HEADER.unpack_from(unread)[0]
                if len(unread) < HEADER.size + size:
                    return size <= MAX_FRAME_BYTES
            data = bytes(unread)
            unread.clear()
        at, end = 0, len(data)
        while end - at >= HEADER.size and self._sink is not None:
            size, cargo, first, second = HEADER.unpack_from(data, at)
            stop = at + HEADER.size + size
            if cargo > MAX_CARGO_BYTES or size > MAX_FRAME_BYTES:
                return False
            if stop > end:
                break
            frame, at = data[at + HEADER.size : stop], stop
            if cargo or first or second:
                at += self._unload(frame, cargo, first, second, memoryview(data)[at:])
            else:
                self._sink.on_frame(frame, None)
        if at < end:
            unread += data[at:]
        return True

    def _unload(self, frame: bytes, cargo: int, first: int, second: int, rest: memoryview) -> int:
        """Handle a frame with a full header. Returns how much of `rest` belongs to it."""
        raise ConnectionError("this wire takes no cargo")

    def _deliver(self, frame: bytes, cargo: Cargo | None) -> None:
        if self._sink is not None:
            self._sink.on_frame(frame, cargo)
