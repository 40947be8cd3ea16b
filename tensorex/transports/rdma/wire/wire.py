"""A wire on one reliable connection, and the handshake that opens and tests it.

Frames go to the peer's ring, and eager data to its pool. Neither end's session gets the wire until
a WRITE has crossed it.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from typing import NamedTuple

import numpy as np
from google.protobuf.any_pb2 import Any as Packed
from google.protobuf.message import DecodeError

from tensorex.errors import NeedsStagingError, ProtocolError, ResourceExhaustedError, TransportError
from tensorex.memory.allocator import SLAB_BYTES
from tensorex.memory.layouts import region_of
from tensorex.memory.regions import Region
from tensorex.memory.slabs import Block, SharedSlab
from tensorex.quantities import KIB, MIB
from tensorex.transports.base import ControlChannel, holds, unpack
from tensorex.transports.rdma.device.limits import describe_limit
from tensorex.transports.rdma.device.queues import find_route
from tensorex.transports.rdma.device.spans import Span, from_options, remote_span
from tensorex.transports.rdma.paths.matching import DevicePair
from tensorex.transports.rdma.wire.eager import (
    MAX_EAGER_BYTES,
    EagerSender,
    RdmaContext,
    TensorBuffers,
)
from tensorex.transports.rdma.wire.rings import RECEIVES, Kind, RingReader, RingWriter
from tensorex.transports.rdma.wire.tasks import SerialTask, begin
from tensorex.transports.rdma.wire.writes import NOTHING, MemoryWindows, WriteAccess, WriteQueue
from tensorex.transports.wire import EagerData, Sink, Wire
from tensorex.v1.rdma_pb2 import RdmaNotice, RdmaWireEnd, RdmaWireTrial

log = logging.getLogger("tensorex")
RING_SIZES = (16 * KIB, 32 * KIB, 64 * KIB, 128 * KIB, 256 * KIB, 512 * KIB, MIB)
WIRES_IN_QUOTA = 8  # at least, with two rings each


class Ring(NamedTuple):
    region: Region
    span: Span


class RdmaWire(Wire):
    copies_eager_data = False
    prefers_reads = True

    def __init__(self, context: RdmaContext) -> None:
        """It can be used only after `connect`."""
        self.context = context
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
        self._sender = EagerSender(self.context, self._ring_writer, self.queue.fail)
        self._buffers = TensorBuffers(self.context, self._ring_writer, self.windows)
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


class _WireEnd(NamedTuple):
    wire: RdmaWire
    incoming: Region
    access: WriteAccess  # of the incoming ring
    outgoing: Ring
    end: RdmaWireEnd

    async def connect(self, peer: RdmaWireEnd) -> None:
        if peer.ring_bytes not in RING_SIZES:
            raise TransportError(f"the peer's message buffer has {peer.ring_bytes} bytes")
        await find_route(self.wire.context.exposed.device, peer.address)
        self.wire.queue.check_open()
        self.wire.connect(self.incoming, self.outgoing, self.end, peer)
        # Bound twice, to prove that the device can reuse a memory window, as tensor buffers do.
        # It is awaited since the peer may write as soon as this end's answer reaches it.
        (binding,) = self.access.bindings
        for request in (binding, binding._replace(extent=None), binding):
            await self.wire.queue.complete(request)
        self.wire.queue.check_open()


class Handshake:
    def __init__(self, control: ControlChannel, contexts: Sequence[RdmaContext]) -> None:
        """There is a context for each device."""
        self._control, self._contexts = control, contexts
        self._wires: dict[RdmaWire, DevicePair | None] = {}  # with its path, if this end dialled
        self._untried: tuple[RdmaWire | None, bool] = None, False  # and whether it is connected
        self._stopped = False

    async def dial(self, devices: DevicePair) -> RdmaWire:
        with self._new_wire(devices.reader) as wire:
            self._wires[wire] = devices
            own = await self._prepare(wire)
            own.end.answerer_device = devices.holder
            try:
                await own.connect(unpack(await self._control.ask(own.end), RdmaWireEnd))
                await wire.queue.complete(NOTHING)  # its acknowledgement proves both directions
                wire.queue.check_open()
            except BaseException:
                self._control.tell(RdmaWireTrial(passed=False))
                raise
            await self._control.ask(RdmaWireTrial(passed=True))
            return wire

    async def answer(self, question: Packed) -> RdmaWireEnd | None:
        (untried, connected), self._untried = self._untried, (None, False)
        if holds(question, RdmaWireTrial) and unpack(question, RdmaWireTrial).passed:
            if untried is None:
                raise TransportError("no wire is being opened")
            if not connected:
                untried.close()
            untried.queue.check_open()
            self._control.accept_wire(untried)
            return None
        if untried is not None:
            untried.close()
        if holds(question, RdmaWireTrial):
            return None
        peer = unpack(question, RdmaWireEnd)
        with self._new_wire(peer.answerer_device) as wire:
            self._untried = wire, False
            own = await self._prepare(wire)
            await own.connect(peer)
            self._untried = wire, True
            return own.end

    def break_wires(self, devices: DevicePair, reason: str) -> None:
        for wire, path in self._wires.items():
            if path == devices:
                wire.queue.fail(reason)

    async def stop(self) -> None:
        self._stopped = True
        for wire in self._wires:
            await wire.stop()

    @contextmanager
    def _new_wire(self, device: int) -> Iterator[RdmaWire]:
        """A wire that is closed if the `with` block fails."""
        if self._stopped:
            raise TransportError("the connection was closed")
        if device >= len(self._contexts):
            raise TransportError(f"there is no RDMA device number {device}")
        wire = RdmaWire(self._contexts[device])
        sound = {each: path for each, path in self._wires.items() if each.queue.failure is None}
        self._wires = sound | {wire: None}
        try:
            yield wire
        except BaseException:
            wire.close()
            raise

    async def _prepare(self, wire: RdmaWire) -> _WireEnd:
        context, enter = wire.context, wire.resources.enter_async_context
        fitting = [size for size in RING_SIZES if 2 * size * WIRES_IN_QUOTA <= context.quota_bytes]
        if not fitting:
            raise TransportError(f"there is no room for message buffers: {describe_limit()}")
        try:
            incoming, outgoing = _new_ring(fitting[-1]), _new_ring(fitting[-1])
            exposed = await enter(context.exposed.registered([incoming], writing=True, local=True))
            (local,) = await enter(context.sources([outgoing]))
        except (NeedsStagingError, ResourceExhaustedError) as error:
            raise TransportError(f"there is no room for message buffers: {error}") from None
        access = wire.windows.reserve(exposed)
        (remote,) = access.spans
        end = RdmaWireEnd(
            address=wire.queue.address,
            ring_address=remote.address,
            ring_key=remote.key,
            ring_bytes=remote.nbytes,
            cargo=context.quota_bytes >= SLAB_BYTES,
        )
        return _WireEnd(wire, incoming, access, Ring(outgoing, local), end)


def _new_ring(nbytes: int) -> Region:
    """Shared memory, whose pages a fork leaves where they are."""
    return Block(SharedSlab.create(nbytes), 0, nbytes, lambda _: None).region()
