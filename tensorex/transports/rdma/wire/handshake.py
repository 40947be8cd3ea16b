"""Opens a wire towards one peer, and tests it before either end's session gets it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from google.protobuf.any_pb2 import Any as Packed

from tensorex.errors import NeedsStagingError, ResourceExhaustedError, TransportError
from tensorex.memory.allocator import SLAB_BYTES
from tensorex.memory.regions import Region
from tensorex.memory.slabs import Block, SharedSlab
from tensorex.quantities import KIB, MIB
from tensorex.transports.base import ControlChannel, holds, unpack
from tensorex.transports.rdma.device.limits import describe_limit
from tensorex.transports.rdma.wire.eager import RdmaContext
from tensorex.transports.rdma.wire.wire import RdmaWire, Ring
from tensorex.transports.rdma.wire.writes import NOTHING, WriteAccess
from tensorex.v1.rdma_pb2 import RdmaWireEnd, RdmaWireTrial

RING_SIZES = (16 * KIB, 32 * KIB, 64 * KIB, 128 * KIB, 256 * KIB, 512 * KIB, MIB)
WIRES_IN_QUOTA = 8  # at least, with two rings each


class _WireEnd(NamedTuple):
    wire: RdmaWire
    incoming: Region
    access: WriteAccess  # of the incoming ring
    outgoing: Ring
    end: RdmaWireEnd

    async def connect(self, peer: RdmaWireEnd) -> None:
        _check_open(self.wire)
        if peer.ring_bytes not in RING_SIZES:
            raise TransportError(f"the peer's message buffer has {peer.ring_bytes} bytes")
        self.wire.connect(self.incoming, self.outgoing, self.end, peer)
        # Bound twice, to prove that the device can reuse a memory window, as tensor buffers do.
        # It is awaited since the peer may write as soon as this end's answer reaches it.
        (binding,) = self.access.bindings
        for request in (binding, binding._replace(extent=None), binding):
            await self.wire.queue.complete(request)
        _check_open(self.wire)


class Handshake:
    def __init__(self, control: ControlChannel, context: RdmaContext) -> None:
        self._control, self._context = control, context
        self._wires: list[RdmaWire] = []
        self._untried: tuple[RdmaWire | None, bool] = None, False  # and whether it is connected
        self._stopped = False

    async def dial(self) -> RdmaWire:
        with self._new_wire() as wire:
            own = await self._prepare(wire)
            try:
                await own.connect(unpack(await self._control.ask(own.end), RdmaWireEnd))
                await wire.queue.complete(NOTHING)  # its acknowledgement proves both directions
                _check_open(wire)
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
            _check_open(untried)
            self._control.accept_wire(untried)
            return None
        if untried is not None:
            untried.close()
        if holds(question, RdmaWireTrial):
            return None
        peer = unpack(question, RdmaWireEnd)
        with self._new_wire() as wire:
            self._untried = wire, False
            own = await self._prepare(wire)
            await own.connect(peer)
            self._untried = wire, True
            return own.end

    async def stop(self) -> None:
        self._stopped = True
        for wire in self._wires:
            await wire.stop()

    @contextmanager
    def _new_wire(self) -> Iterator[RdmaWire]:
        """A wire that is closed if the `with` block fails."""
        if self._stopped:
            raise TransportError("the connection was closed")
        wire = RdmaWire(self._context)
        self._wires = [*(each for each in self._wires if each.queue.failure is None), wire]
        try:
            yield wire
        except BaseException:
            wire.close()
            raise

    async def _prepare(self, wire: RdmaWire) -> _WireEnd:
        context, enter = self._context, wire.resources.enter_async_context
        fitting = [size for size in RING_SIZES if 2 * size * WIRES_IN_QUOTA <= context.quota_bytes]
        if not fitting:
            raise TransportError(f"there is no room for message buffers: {describe_limit()}")
        try:
            incoming, outgoing = _new_ring(fitting[-1]), _new_ring(fitting[-1])
            exposed = await enter(context.exposed.registered([incoming], writing=True, local=True))
            _, (local,) = await enter(context.sources([outgoing]))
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


def _check_open(wire: RdmaWire) -> None:
    if wire.queue.failure is not None:
        raise TransportError(wire.queue.failure)
