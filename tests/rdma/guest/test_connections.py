"""Reads are pipelined and fenced, and connections are mended and released."""

import asyncio

import numpy as np
import pytest
import uvloop

from tensorex.errors import TransportError
from tensorex.memory.layouts import region_of
from tensorex.memory.regions import carve
from tensorex.transports.base import pack
from tensorex.transports.rdma.paths import reads
from tests import harness
from tests.harness import Program, assert_same, eventually, noise
from tests.rdma.guest.support import MIB, Ends, pinned_bytes, resources

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def large():
    return np.ones(128 * MIB, np.uint8)


@pytest.fixture
def ones(large, monkeypatch):
    """Twice what a path's two connections have in flight."""
    monkeypatch.setattr(reads, "LEAST_IN_FLIGHT_BYTES", 32 * MIB)
    return large


async def under_way(ends, source):
    out = np.zeros_like(source)
    copying = asyncio.create_task(ends.copy(source, out))
    await eventually(lambda: out[0] or copying.done())
    return copying, out


async def assert_cut_short_and_left_alone(out):
    assert out[0]
    assert not out[-1]
    out[:] = 0
    await asyncio.sleep(1)
    assert not out.any()


async def assert_works(ends):
    out = np.zeros(100_000, np.uint8)
    await ends.copy(noise(100_000), out)
    assert_same(out, noise(100_000))


@pytest.mark.parametrize("new_loop", [asyncio.SelectorEventLoop, uvloop.new_event_loop])
def test_scattered_reads_share_completions_on_either_loop(new_loop):
    source, out = noise(3000 * 128), np.zeros(3000 * 64, np.uint8)

    async def gather_even_rows():
        async with Ends() as ends:
            rows = carve(region_of(source), [64] * 6000)[::2]
            await ends.copy_regions(rows, [region_of(out)])
            return ends.counters

    with asyncio.Runner(loop_factory=new_loop) as runner:
        counters = runner.run(gather_even_rows())
    assert_same(out, source.reshape(-1, 64)[::2].flatten())
    assert (counters.work_requests, counters.completions) == (3000, 47)  # 64 in a batch


async def test_the_loop_sleeps_while_it_waits(monkeypatch):
    source, out = noise(16 * MIB), np.zeros(16 * MIB, np.uint8)
    selector, turns = asyncio.get_running_loop()._selector, []
    select = selector.select
    async with Ends() as ends:
        await ends.copy(source, out)
        monkeypatch.setattr(selector, "select", lambda wait: turns.append(wait) or select(wait))
        await ends.copy(source, out)
        await asyncio.sleep(0.5)
    assert 0 < len(turns) < 12


async def test_a_cancelled_read_stops_at_once_and_the_others_finish(ones):
    other, other_out = noise(24 * MIB), np.zeros(24 * MIB, np.uint8)
    async with Ends() as ends:
        await ends.copy(other, other_out)
        other_out[:] = 0
        copying, out = await under_way(ends, ones)
        bystander = asyncio.create_task(ends.copy(other, other_out))
        await asyncio.sleep(0)
        copying.cancel()
        await asyncio.wait([copying])
        assert copying.cancelled()
        assert not bystander.done()
        await assert_cut_short_and_left_alone(out)
        await bystander
        assert_same(other_out, other)
        assert ends.counters.connections == 5  # one for small reads, and the other two twice


async def test_stop_fails_and_fences_a_read(ones):
    async with Ends() as ends:
        copying, out = await under_way(ends, ones)
        await ends.reader.stop()
        await assert_cut_short_and_left_alone(out)
        with pytest.raises(TransportError, match="was closed"):
            await copying


async def test_a_read_whose_peer_vanishes_fails_by_itself(ones, monkeypatch):
    monkeypatch.setattr(reads, "STALL_SECONDS", harness.SLOW / 2)
    monkeypatch.setenv("RDMA_RETRY_CNT", "1")
    async with Ends() as ends:
        copying, out = await under_way(ends, ones)
        for pair in ends.holder._serving.values():
            pair.close()
        with pytest.raises(TransportError, match=r"no progress|RDMA_TIMEOUT"):
            await copying
        await assert_cut_short_and_left_alone(out)
        await assert_works(ends)


async def test_a_withdrawn_offer_fails_only_its_own_read():
    async with Ends() as ends:
        async with ends.holder.transport_options_from_tensor([region_of(noise(MIB))]) as options:
            withdrawn = pack(options)
        await eventually(lambda: ends.transports[0].counters.deregistrations == 1)
        source, out = noise(MIB), np.zeros(MIB, np.uint8)
        await ends.copy(source, out)
        out[:] = 0
        reading = ends.reader.tensor_from_transport_options(withdrawn, [region_of(out)])
        failure, success = await asyncio.gather(
            reading, ends.copy(source, out), return_exceptions=True
        )
        assert isinstance(failure, TransportError)
        assert "remote access error" in str(failure)
        assert success is None
        assert_same(out, source)
        assert ends.counters.connections == 2


async def test_nothing_is_left_behind():
    before = resources(), pinned_bytes()
    source, out = noise(MIB), np.zeros(MIB, np.uint8)
    async with Ends() as ends:
        await ends.copy(source, out)
        connected = resources()
        assert connected["qp"] == before[0]["qp"] + 2
        for turns in range(24):
            copying = asyncio.create_task(ends.copy(source, out))
            await asyncio.sleep(0)
            copying.cancel()  # while it reads, or while it connects
            await asyncio.wait([copying])
            if turns % 3 == 2:
                await ends.disconnect()
                await ends.connect()
        assert ends.counters.connections > 8
        assert resources() == connected
    assert (resources(), pinned_bytes()) == before


async def test_a_forked_child_leaves_its_parent_working_and_logging_is_untouched():
    source = """
        import logging
        from tests.rdma.guest.support import MIB, Ends

        loop = asyncio.new_event_loop()
        ends = loop.run_until_complete(Ends().__aenter__())
        assert not logging.root.handlers and logging.root.level == logging.WARNING
        sent, out = noise(MIB), np.zeros(MIB, np.uint8)
        loop.run_until_complete(ends.copy(sent, out))
        large, large_out = noise(32 * MIB), np.zeros(32 * MIB, np.uint8)
        copying = loop.create_task(ends.copy(large, large_out))
        loop.run_until_complete(eventually(lambda: ends.counters.work_requests > 1))

        if (child := os.fork()) == 0:
            assert_same(sent, noise(MIB))
            sent[:] = out[:] = 0
            files = [os.path.realpath(entry.path) for entry in os.scandir("/proc/self/fd")]
            assert not [name for name in files if "uverbs" in name], files
            sys.exit(0)  # with every destructor
        assert os.waitpid(child, 0)[1] == 0

        loop.run_until_complete(copying)
        assert_same(large_out, large)
        sent[:] = noise(MIB, 1)
        loop.run_until_complete(ends.copy(sent, out))
        assert_same(out, noise(MIB, 1))
        print(ends.counters.connections)
    """
    with Program(source) as program:
        assert await program.line() == "3"  # one for small reads, and two for large
        await program.succeeds()  # though it closed nothing
        assert "Error" not in program.stderr
