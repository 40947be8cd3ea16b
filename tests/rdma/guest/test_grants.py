"""The device refuses a peer whatever it was not granted."""

import numpy as np
import pytest

from tensorex.errors import TransportError
from tensorex.memory.layouts import region_of
from tensorex.memory.regions import Region
from tensorex.transports.base import pack
from tensorex.transports.rdma.device.spans import Span, from_options, to_options
from tensorex.transports.rdma.device.verbs import RdmaOp
from tensorex.transports.rdma.wire.eager import MAX_BUFFERS
from tests.harness import assert_same, eventually, noise
from tests.media import open_medium
from tests.rdma.guest.support import MIB, Ends
from tests.rdma.guest.wires import open_wire, wired

pytestmark = pytest.mark.anyio
SIZE, SOME = 70_000, 64
REFUSED = "remote access error"


async def read(manager, span):
    out = np.zeros(span.nbytes, np.uint8)
    await manager.tensor_from_transport_options(pack(to_options(0, [span])), [region_of(out)])
    return out


def registered_spans(registry):
    """The start of each of a registry's granules, under its remote key."""
    handles = [pin.registration.handle for pin in registry._pins.values()]
    assert handles
    return [Span(handle.buf, SOME, handle.rkey) for handle in handles]


async def write(end, address, key):
    """Write ones over a wire, unknown to its peer. Returns why the wire broke, if it did."""
    ring_writer = end.wire._ring_writer
    at = ring_writer._ring.nbytes - SOME  # a cell that no test reaches
    ring_writer._view[at:] = b"\1" * SOME
    source = ring_writer._local
    await end.wire.queue.complete(RdmaOp(source.address + at, source.key, address, key, SOME))
    return end.wire.queue.failure


async def with_buffers(a, b):
    """Send a value, and wait until `b` has shut its buffer and `a` knows of all the others."""
    a.wire.send(b"value", await a.pooled(SIZE))
    eager_data = await b.expect(b"value", SIZE)
    await eventually(lambda: len(a.wire._sender._buffers) == MAX_BUFFERS)
    await b.wire.drain()
    return eager_data


@pytest.mark.parametrize("place", ["host", "staging", "gpu"])
async def test_a_target_cannot_be_read_until_it_is_offered(place, monkeypatch):
    with open_medium("simulated") as gpu:
        monkeypatch.setattr(gpu.cuda, "peer_memory", True)
        async with Ends() as ends, ends.transports[1].context.allocator.inbound.buffer() as staging:
            ends.holder.control.peer = ends.reader
            if place == "gpu":
                tensor = gpu.upload(np.zeros(SIZE, np.uint8))
                tensor.get()
                target = Region(tensor.data.ptr, SIZE, tensor, 0)
            else:
                target = staging.slice(0, SIZE) if place == "staging" else region_of(noise(SIZE, 1))
            await ends.copy_regions([region_of(noise(SIZE))], [target])
            transport = ends.transports[1]
            if place == "gpu":
                (pin,) = transport._gpus._registries[0, 0]._pins.values()
            else:
                (pin,) = transport.registries[0]._pins.values()
            with pytest.raises(TransportError, match=REFUSED):
                await read(ends.holder, Span(target.address, SIZE, pin.registration.handle.rkey))
            async with ends.reader.transport_options_from_tensor([target]) as options:
                assert_same(await read(ends.holder, *from_options(options)), noise(SIZE))
            await ends.copy_regions([region_of(noise(SIZE))], [target])
            assert (ends.counters.registrations, ends.counters.deregistrations) == (2, 1)


async def test_a_key_to_read_ends_with_its_granule_and_does_not_write():
    source = noise(8 * MIB + SIZE)
    async with wired() as (ends, a, _):
        offered = region_of(source).slice(0, SIZE)
        async with ends.holder.transport_options_from_tensor([offered]) as options:
            ((address, _, key),) = from_options(options)
            last = await read(ends.reader, Span(address + 8 * MIB - SOME, SOME, key))
            assert_same(last, source[8 * MIB - SOME : 8 * MIB])  # as docs/rdma.md admits
            with pytest.raises(TransportError, match=REFUSED):
                await read(ends.reader, Span(address + 8 * MIB, SOME, key))
            assert REFUSED in await write(a, address, key)
    assert_same(source, noise(source.nbytes))


async def test_nothing_that_a_wire_uses_can_be_read():
    async with wired() as (ends, a, b):
        await with_buffers(a, b)
        b.wire.send(b"back", [region_of(source := noise(SIZE))])
        await a.expect(b"back", SIZE)
        holder = ends.transports[0]
        spans = registered_spans(holder.registries[0]) + registered_spans(
            holder.wire_contexts[0].exposed
        )
        assert source.ctypes.data in [span.address for span in spans]
        windows = a.wire._ring_writer._remote, *a.wire._sender._buffers[0]
        for span in (*spans, *windows):
            with pytest.raises(TransportError, match=REFUSED):
                await read(ends.reader, span._replace(nbytes=SOME))


@pytest.mark.parametrize("memory", ["ring", "tensor buffer"])
async def test_a_key_to_write_works_on_its_own_wire_only(memory):
    async with wired() as (ends, a, b):
        await with_buffers(a, b)
        if memory == "ring":
            (address, nbytes, key), region = a.wire._ring_writer._remote, b.wire._ring_reader._ring
        else:
            ((address, nbytes, key),) = a.wire._sender._buffers[0]
            region = b.wire._buffers._posted[0].region
        last = np.asarray(region)[nbytes - SOME : nbytes]
        other, _ = await open_wire(ends)
        assert REFUSED in await write(other, address + nbytes - SOME, key)
        assert not last.any()
        assert await write(a, address + nbytes - SOME, key) is None
        assert last.all()


async def test_a_delivered_value_cannot_be_written_again():
    async with wired() as (ends, a, b):
        await with_buffers(a, b)
        ((address, _, key),) = a.wire._sender._buffers[0]
        eager_data = await with_buffers(a, b)
        assert eager_data.region.address == address
        assert REFUSED in await write(a, address, key)
        # Nor by the pool's own key.
        for span in registered_spans(ends.transports[0].wire_contexts[0].exposed):
            if 0 <= address - span.address < 8 * MIB:
                other, _ = await open_wire(ends)
                assert REFUSED in await write(other, address, span.key)
        assert_same(np.asarray(eager_data.region)[:SIZE], noise(SIZE))
