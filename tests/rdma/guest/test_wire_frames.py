"""Frames cross a wire whole and in order, however full or busy its ends are."""

import asyncio
import threading
import time

import numpy as np
import pytest
import uvloop

from tensorex.errors import TransportError
from tensorex.memory.allocator import Allocator
from tensorex.transports.base import TransportContext, pack
from tensorex.transports.rdma import RdmaTransport
from tensorex.transports.rdma.wire import wire
from tensorex.transports.rdma.wire.rings import CELLS, Kind
from tensorex.transports.rdma.wire.writes import NOTHING, Write
from tests.harness import noise, patience
from tests.rdma.guest.support import MIB, DirectControl, Ends, pinned_bytes, resources
from tests.rdma.guest.wires import End, open_wire, wired

pytestmark = pytest.mark.anyio


def numbered(count):
    return [b"%030d" % number for number in range(count)]


@pytest.mark.parametrize("new_loop", [asyncio.SelectorEventLoop, uvloop.new_event_loop])
def test_two_full_ends_wrap_their_rings_in_order_on_either_loop(new_loop, monkeypatch):
    monkeypatch.setattr(wire, "RING_SIZES", [16384])
    sizes = [0, 30, 63, 64, 65, 4096, 4097, 16384, 66_000, *range(100, 2000, 23)]
    there, back = ([noise(size, size + way).tobytes() for size in sizes] for way in (0, 1))

    async def swap():
        async with wired() as (_, a, b):
            for one, other in zip(there, back, strict=True):
                a.wire.send(one)
                b.wire.send(other)
            return await b.frames(len(sizes)), await a.frames(len(sizes))

    with asyncio.Runner(loop_factory=new_loop) as runner:
        assert runner.run(swap()) == (there, back)


async def test_a_frame_of_many_rings_keeps_its_place():
    frames = [b"before", noise(17 * MIB + 1).tobytes(), b"after"]
    async with wired() as (_, a, b):
        for frame in frames:
            a.wire.send(frame)
        same = await b.frames(3) == frames  # or pytest would print them
        assert same


async def test_a_small_frame_is_one_write_that_is_posted_inside_send():
    async with wired() as (_, a, b):
        before = a.counters.writes, b.counters.writes
        for frame in numbered(128):
            a.wire.send(frame)
        assert a.counters.writes - before[0] == 128
        assert await b.frames(128) == numbered(128)
        assert b.counters.writes - before[1] == 2  # credits


async def test_frames_wait_for_start_and_outlive_a_sender_that_drained():
    async with wired(start=False) as (_, a, b):
        for frame in numbered(CELLS + 50):
            a.wire.send(frame)
        await a.wire.drain()
        a.wire.close()
        b.wire.start(b)
        assert await b.frames(CELLS + 50) == numbered(CELLS + 50)


async def test_poll_delivers_with_no_turn_of_the_loop_which_still_wakes_afterwards():
    async with wired(start=False) as (_, a, b):
        a.wire.start(a)
        assert not b.wire.poll()
        b.wire.start(b)
        deadline, count = time.monotonic() + patience(), CELLS + 50  # so credits are polled too
        for frame in numbered(count):
            a.wire.send(frame)
        while b.arrived.qsize() < count:
            assert time.monotonic() < deadline
            a.wire.poll()
            before = b.arrived.qsize()
            assert b.wire.poll() or b.arrived.qsize() == before
        assert await b.frames(count) == numbered(count)
        await b.wire.drain()
        assert not b.wire.poll()
        a.wire.send(b"awaited")
        assert await b.frames(1) == [b"awaited"]
        a.wire.send(b"dropped")
        b.wire.close()
        assert not b.wire.poll()


async def test_a_blocked_receiver_stops_the_sender_and_breaks_nothing():
    class ControlToThread(DirectControl):
        async def ask(self, question):
            return pack(await there(self.peer.answer(pack(question))))

    def there(coroutine):
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, loop))

    async def receive_after_blocking():
        b = End(holder.control.wire, transports[1])
        b.wire.start(b)
        blocked.set()
        unblock.wait(patience())
        return await b.frames(2 * CELLS)

    loop, blocked, unblock = asyncio.new_event_loop(), threading.Event(), threading.Event()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    transports = [RdmaTransport(TransportContext(Allocator(0))) for _ in range(2)]
    await transports[0].start()
    await there(transports[1].start())
    dialler, holder = (
        transports[0].manager(ControlToThread()),
        transports[1].manager(DirectControl()),
    )
    dialler.control.peer = holder
    try:
        a = End(await dialler.open_wire(), transports[0])
        a.wire.start(a)
        receiving = there(receive_after_blocking())
        blocked.wait(patience())
        before = a.counters.writes
        for frame in numbered(2 * CELLS):
            a.wire.send(frame)
        await a.wire.queue.flush()  # a WRITE with no receive would have failed by now
        assert a.counters.writes - before == CELLS + 1
        assert a.wire.queue.failure is None
        unblock.set()
        assert await receiving == numbered(2 * CELLS)
    finally:
        unblock.set()
        for stopping in (dialler.stop(), there(holder.stop())):
            await stopping
        for stopping in (transports[0].stop(), there(transports[1].stop())):
            await stopping
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


async def test_a_lost_peer_closes_the_sink_from_the_loop_and_ends_a_drain(monkeypatch):
    monkeypatch.setenv("RDMA_RETRY_CNT", "1")
    async with wired() as (_, a, b):
        b.wire.close()
        for frame in numbered(CELLS + 1):
            a.wire.send(frame)
        assert not a.broken.is_set()
        await a.wire.drain()
        await a.broken.wait()
        a.wire.send(b"dropped")
        assert b.arrived.empty()
        assert not b.broken.is_set()


@pytest.mark.parametrize(
    "word", [Kind.CREDITS.word(1), Kind.EAGER.word(8), Kind.FRAME.word(2 * MIB), 15 << 28]
)
async def test_a_word_that_makes_no_sense_breaks_the_wire_after_the_frames_before_it(word):
    async with wired() as (_, a, b):
        a.wire.send(b"good")
        a.wire.queue.write(Write(NOTHING, word))
        await b.broken.wait()
        assert "the peer" in str(b.violation)
        assert await b.frames(1) == [b"good"]


async def test_a_wire_that_fails_its_trial_reaches_neither_session(monkeypatch):
    monkeypatch.setenv("RDMA_RETRY_CNT", "0")
    async with Ends() as ends:
        answer, before = ends.holder.answer, resources()["qp"]

        async def misdirect(question):
            if end := await answer(question):
                end.address.queue_pair += 1000
            return end

        monkeypatch.setattr(ends.holder, "answer", misdirect)
        with pytest.raises(TransportError, match="ports reach each other"):
            await ends.reader.open_wire()
        await ends.reader.control.told
        assert ends.holder.control.wire is None
        assert resources()["qp"] == before


async def test_stopping_the_managers_breaks_their_wires_and_leaves_nothing():
    before = resources()["qp"], resources()["mr"], pinned_bytes()
    async with Ends() as ends:
        a, b = await open_wire(ends)
        a.wire.send(b"value", await a.pooled(MIB))
        eager_data = await b.expect(b"value", MIB)
        a.wire.send(b"held", await a.pooled(2 * MIB))
    await a.broken.wait()
    await b.broken.wait()
    assert (resources()["qp"], resources()["mr"], pinned_bytes()) == before
    assert np.array_equal(eager_data.region, noise(MIB))
