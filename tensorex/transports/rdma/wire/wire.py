"""A wire on one reliable connection: frames go to the peer's ring, and eager data to its pool."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from tensorex.errors import ProtocolError, TransportError
from tensorex.memory.layouts import region_of
from tensorex.memory.regions import Region
from tensorex.transports.rdma.device.spans import Span, from_options, remote_span
from tensorex.transports.rdma.wire.eager import (
    MAX_EAGER_BYTES,
    EagerSender,
    RdmaContext,
    TensorBuffers,
)
from tensorex.transports.rdma.wire.rings import RECEIVES, Kind, RingReader, RingWriter
from tensorex.transports.rdma.wire.tasks import SerialTask, begin
from tensorex.transports.rdma.wire.writes import MemoryWindows, WriteQueue
from tensorex.transports.wire import EagerData, Sink, Wire
from tensorex.v1.rdma_pb2 import RdmaNotice, RdmaWireEnd

log = logging.getLogger("tensorex")


class Ring(NamedTuple):
    region: Region
    span: Span


class RdmaWire(Wire):
    copies_eager_data = False
    prefers_reads = True

    def __init__(self, context: RdmaContext) -> None:
        """It can be used only after `connect`."""
        self._context = context
        self.queue = WriteQueue(
            context.exposed.device, context.counters, RECEIVES, self._on_words, self._on_failure
        )
        self.windows = MemoryWindows(self.queue, context.exposed)
        self.resources = AsyncExitStack()  # released once the device has stopped
        self._sink: Sink | None = None
        self._arrived: deque[tuple[bytes, EagerData | None]] = deque()
        self._eager_data: EagerData | None = None  # of the next frame
        self._broken = False
        self._violation: ProtocolError | None = None
        self._tasks: list[SerialTask] = []

    def connect(
        self, incoming: Region, outgoing: Ring, own: RdmaWireEnd, peer: RdmaWireEnd
    ) -> None:
        nbytes = min(own.ring_bytes, peer.ring_bytes)
        remote = remote_span(peer.ring_address, nbytes, peer.ring_key)
        self._ring_writer = RingWriter(
            self.queue, outgoing.region.slice(0, nbytes), outgoing.span, remote
        )
        self._ring_reader = RingReader(self.queue, incoming.slice(0, nbytes), self._ring_writer)
        self._sender = EagerSender(self._context, self._ring_writer, self.queue.fail)
        self._buffers = TensorBuffers(self._context, self._ring_writer, self.windows)
        self._carries_eager_data = own.cargo and peer.cargo
        self._tasks = [self._sender.task, self._buffers.task]
        for part in (self._ring_writer, self._sender, self._buffers):
            self.resources.callback(part.close)
        self.queue.connect(peer.address)

    def start(self, sink: Sink) -> None:
        self._sink = sink
        self._deliver()

    def poll(self) -> bool:
        return self._sink is not None and self.queue.poll()

    def takes(self, regions: Sequence[Region]) -> bool:
        return (
            self._carries_eager_data and self.queue.failure is None and self._sender.takes(regions)
        )

    def send(self, frame: bytes, eager_data: Sequence[Region] = ()) -> None:
        if self.queue.failure is None:
            self._sender.send(frame, eager_data)

    async def drain(self) -> None:
        """Also waits for the peer's device, because closing recalls what is in flight."""
        await self._sender.task.wait()
        await self._ring_writer.empty.wait()
        await self.queue.flush()

    def close(self) -> None:
        self._sink = None
        self._arrived.clear()
        self._release()

    async def stop(self) -> None:
        """Break the wire, and wait until nothing uses the transport on its behalf."""
        self.queue.fail("the connection was closed")
        self._release()
        for task in self._tasks:
            await task.wait()

    def _release(self) -> None:
        self.queue.close("the wire was closed")
        self._eager_data = None
        begin(self.resources.aclose())

    def _on_words(self, words: list[int]) -> None:
        try:
            for kind, count, message in self._ring_reader.take(words):
                self._on_message(kind, count, message)
        except DecodeError:
            self._refuse("the peer sent a malformed notice")
        except TransportError as error:
            self._refuse(str(error))
        self._deliver()

    def _refuse(self, reason: str) -> None:
        if self.queue.failure is None:
            self._violation = ProtocolError(reason)
            self.queue.fail(reason)

    def _on_message(self, kind: int, count: int, message: bytes) -> None:
        if kind == Kind.FRAME:
            self._arrived.append((message, self._eager_data))
            self._eager_data = None
        elif not self._carries_eager_data:
            raise TransportError("the peer spoke of eager data on a wire that carries none")
        elif kind == Kind.NOTICE:
            self._on_notice(RdmaNotice.FromString(message))
        elif self._eager_data is not None:
            raise TransportError("the peer sent eager data twice for one frame")
        elif kind == Kind.EAGER:
            self._eager_data = self._buffers.on_eager_data(count)
        elif not 0 < len(message) <= MAX_EAGER_BYTES:
            raise TransportError(f"the peer sent eager data of {len(message)} bytes")
        else:
            self._eager_data = EagerData(
                region_of(np.frombuffer(message, np.uint8)), keepable=False
            )

    def _on_notice(self, notice: RdmaNotice) -> None:
        if notice.HasField("posted"):
            self._sender.on_posted(from_options(notice.posted))
        elif notice.HasField("want"):
            self._buffers.on_want(notice.want)
        elif notice.HasField("refused"):
            self._sender.on_refused(notice.refused)
        else:
            raise TransportError("the peer sent a notice of no known kind")

    def _on_failure(self, failure: str) -> None:
        log.info("an RDMA wire broke: %s", failure)
        self._broken = True
        self._release()
        self._deliver()

    def _deliver(self) -> None:
        while self._sink is not None and self._arrived:
            self._sink.on_frame(*self._arrived.popleft())
        if self._sink is not None and self._broken:
            sink, self._sink = self._sink, None
            if self._violation is not None:
                sink.refuse(self._violation)
            sink.close()
