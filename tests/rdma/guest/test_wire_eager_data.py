"""Eager data goes from where it lies into the receiver's pool, whose buffers follow its size."""

import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tensorex.errors import ResourceExhaustedError
from tensorex.memory.layouts import region_of
from tensorex.memory.regions import Region
from tensorex.memory.slabs import shared_block
from tensorex.transports.rdma.wire import eager
from tensorex.transports.rdma.wire.eager import MAX_BUFFERS, MIN_BUFFERS, SHRINK_AFTER
from tests.harness import eventually, noise
from tests.media import open_medium
from tests.rdma.guest.support import MIB
from tests.rdma.guest.wires import wired

pytestmark = pytest.mark.anyio
SMALL = 70_000


async def cross(a, b, *sizes, seed=0):
    regions = await a.pooled(*sizes, seed=seed)
    assert a.wire.takes(regions)
    a.wire.send(b"value", regions)
    return await b.expect(b"value", *sizes, seed=seed)


async def test_in_the_steady_state_a_value_is_two_writes_with_no_registration_and_no_copy():
    sizes = (SMALL + 1, 0, 7, 30_000)
    async with wired() as (_, a, b):
        await cross(a, b, *sizes)
        sender, receiver = replace(a.counters), replace(b.counters)
        for seed in range(24):  # more than there are buffers
            regions = await a.pooled(*sizes, seed=seed)
            before = a.counters.writes
            a.wire.send(b"value", regions)
            assert a.counters.writes - before == 2  # the eager data and the frame, inside `send`
            eager_data = await b.expect(b"value", *sizes, seed=seed)
            assert eager_data.keepable
            assert shared_block(eager_data.region)
        assert replace(a.counters, writes=0) == replace(sender, writes=0)
        await eventually(lambda: b.counters.bindings - receiver.bindings >= 2 * 24)
        assert replace(b.counters, writes=0, bindings=0) == replace(receiver, writes=0, bindings=0)
        assert len(b.wire.queue._pair._windows) <= 2 * MAX_BUFFERS + 2  # they are reused
        assert a.counters.payload_copies == 0


async def test_values_that_outgrow_the_buffers_keep_their_places_in_both_directions():
    sizes = [SMALL, 300_000, SMALL, MIB + 1, 200_000, 9 * MIB, SMALL]  # 9 MiB is two granules
    async with wired() as (_, a, b):
        values = {end: [await end.pooled(size, seed=size) for size in sizes] for end in (a, b)}
        for end in (a, b):
            for number, regions in enumerate(values.pop(end)):
                end.wire.send(b"value %d" % number, regions)
                end.wire.send(b"after %d" % number)
        for end in (a, b):
            kept = []
            for number, size in enumerate(sizes):
                kept.append(await end.expect(b"value %d" % number, size, seed=size))
                assert await end.frames(1) == [b"after %d" % number]
            for size, eager_data in zip(sizes, kept, strict=True):
                assert np.array_equal(eager_data.region.slice(0, size), noise(size, size))
            assert (end.counters.regrows, end.counters.payload_copies) == (3, 0)


async def test_buffers_shrink_after_many_small_values_and_grow_again():
    async with wired() as (_, a, b):
        await cross(a, b, 6 * MIB)
        blocks = []
        for seed in range(SHRINK_AFTER + MIN_BUFFERS):
            eager_data = await cross(a, b, SMALL, seed=seed)
            blocks.append((eager_data.region.owner.nbytes, eager_data.keepable))
        assert blocks == [(6 * MIB, False)] * (len(blocks) - 1) + [(81920, True)]
        assert (await cross(a, b, MIB)).keepable
        assert b.counters.regrows == 1


async def test_separate_tensors_are_laid_out_and_many_tiny_ones_are_copied_first():
    async with wired() as (_, a, b):
        for sizes, copies in [((SMALL + 3, 5, SMALL), 0), ((2001,) * 40, 1)]:
            a.wire.send(b"tree", [region_of(noise(size, at)) for at, size in enumerate(sizes)])
            assert (await b.expect(b"tree", *sizes)).keepable
            assert a.counters.payload_copies == copies


@pytest.mark.parametrize(("reachable", "copies"), [(True, 0), (False, 1)])
async def test_a_gpu_value_is_held_with_its_ready_event_across_a_regrow(
    reachable, copies, monkeypatch
):
    with open_medium("simulated") as gpu:
        monkeypatch.setattr(gpu.cuda, "peer_memory", reachable)
        async with wired() as (_, a, b):
            tensor, event = gpu.upload(noise(MIB, 1)), gpu.cuda.new_event(0)
            tensor.get()
            region = Region(tensor.data.ptr, MIB, tensor, 0)
            assert a.wire.takes([region])
            a.wire.send(b"first", [region.slice(0, SMALL)])  # so that no trial hides a missing wait
            await b.expect(b"first", SMALL, seed=1)
            gpu.write_slowly(tensor, noise(MIB), 1.0)
            gpu.cuda.record(event, gpu.cuda.current_stream(0))
            region.ready, alive = event, weakref.ref(tensor)
            a.wire.send(b"gpu", [region])
            a.wire.send(b"behind")
            del tensor, region
            assert alive()
            await b.expect(b"gpu", MIB)
            assert await b.frames(1) == [b"behind"]
            assert (b.counters.regrows, a.counters.payload_copies) == (1, 2 * copies)
            await eventually(lambda: alive() is None)


async def test_it_takes_neither_the_huge_nor_the_unready_nor_more_than_its_backlog():
    async with wired() as (_, a, _):
        (block,) = await a.allocator.allocate([16 * MIB + 1])
        largest = block.slice(0, 16 * MIB)
        assert not a.wire.takes([block])
        assert not a.wire.takes([replace(largest, ready=Unready())])
        for _ in range(2):
            assert a.wire.takes([largest])
            a.wire.send(b"value", [largest])
        assert not a.wire.takes([block.slice(0, SMALL)])


class Unready:
    def done(self):
        return False


async def test_a_receiver_that_cannot_regrow_still_gets_the_value_and_later_recovers(monkeypatch):
    async def exhausted(nbytes):
        raise ResourceExhaustedError("no memory")

    clock = SimpleNamespace(monotonic=lambda: now)
    now = 0.0
    monkeypatch.setattr(eager, "time", clock)
    async with wired() as (_, a, b):
        await cross(a, b, SMALL)
        with monkeypatch.context() as full:
            full.setattr(b.allocator.pool, "allocate", exhausted)
            assert not (await cross(a, b, 2 * MIB, 9)).keepable
        assert a.counters.payload_copies == 2
        assert not a.wire.takes(await a.pooled(SMALL))
        now += eager.PAUSE_SECONDS
        assert (await cross(a, b, 2 * MIB)).keepable


async def test_closing_in_mid_flight_fences_the_buffers_and_lets_go_of_the_sources(monkeypatch):
    monkeypatch.setenv("RDMA_RETRY_CNT", "1")
    async with wired() as (_, a, b):
        source = np.ones(16 * MIB, np.uint8)
        a.wire.send(b"first", [region_of(source)])
        _, delivered = await b.next()
        posted = b.wire._buffers._posted
        await eventually(lambda: len(posted) == MIN_BUFFERS)
        await b.wire.drain()
        await a.wire.drain()
        blocks, alive = [np.asarray(buffer.region) for buffer in posted], weakref.ref(source)
        for _ in range(MIN_BUFFERS + 1):  # the last is held
            a.wire.send(b"lost", [region_of(source)])
        del source
        b.wire.close()
        assert not blocks[-1][-1]
        for block in blocks:
            block[:] = 0
        await a.broken.wait()
        assert not any(block.any() for block in blocks)
        assert np.asarray(delivered.region).all()
        assert b.arrived.empty()
        await eventually(lambda: alive() is None)
