"""Memory is registered where it lies, once, and for no longer than it lives."""

import asyncio
import mmap
import os
import threading
import weakref

import numpy as np
import pytest

from tensorex.memory.layouts import region_of
from tensorex.memory.regions import Allocation, Region
from tensorex.transports.rdma.registration import quotas
from tests.harness import assert_same, eventually, noise
from tests.rdma.guest.support import MIB, Ends, counters, lend, pinned_bytes, two_workers

pytestmark = pytest.mark.anyio


def registrations(*nodes):
    return np.array([counters(node).registrations for node in nodes])


async def test_a_users_memory_is_registered_once_and_read_afresh_each_time():
    source, out = np.zeros(9 * MIB, np.uint8), np.zeros(9 * MIB, np.uint8)
    async with two_workers() as (a, b):
        before = registrations(a, b)
        for seed in range(3):
            await lend(a, b, source, out)
            assert_same(out, source)
            source[:] = noise(source.nbytes, seed)
        assert list(registrations(a, b) - before) == [2, 2]  # granules of 8 MiB
        for _ in range(2):
            await lend(b, a, out[MIB:], source[:-MIB])  # other views, the other way
            assert_same(source[:-MIB], out[MIB:])
            await lend(a, b, source, out)
            assert list(registrations(a, b) - before) == [2, 4]  # `out` had not been readable


async def test_the_pool_is_registered_once():
    async with two_workers() as (a, b):
        before = registrations(a)
        for seed in range(6):
            await a.send("x", noise(MIB, seed), to="b")
            assert_same(await b.recv("x", src="a"), noise(MIB, seed))
            if seed == 0:
                warm = registrations(a, b)
        assert warm[0] == before + 1
        assert list(registrations(a, b)) == list(warm)


async def test_the_loop_runs_between_granules():
    async with Ends() as ends:
        seen = set()

        async def offer():
            source = region_of(np.zeros(32 * MIB, np.uint8))
            async with ends.holder.transport_options_from_tensor([source]):
                pass

        offering = asyncio.create_task(offer())
        while not offering.done():
            seen.add(ends.transports[0].counters.registrations)
            await asyncio.sleep(0)
        assert seen == {0, 1, 2, 3, 4}


async def test_new_pages_at_an_old_address_are_registered_anew():
    mappings = [mmap.mmap(-1, MIB, mmap.MAP_PRIVATE) for _ in range(2)]
    async with Ends() as ends:
        for seed in range(3):
            for mapping in mappings:
                mapping.madvise(mmap.MADV_DONTNEED)  # as an allocator does with what is freed
            source, out = (np.frombuffer(mapping, np.uint8) for mapping in mappings)
            source[:] = noise(MIB, seed)
            await ends.copy(source, out)
            assert_same(out, noise(MIB, seed))
            del source, out
        assert ends.counters.registrations == 3


async def test_an_anchor_whose_memory_moves_is_followed():
    class Storage:
        def allocation(self):
            return Allocation(self, self.array.ctypes.data, self.array.nbytes)

    storage, out = Storage(), np.zeros(MIB, np.uint8)
    arrays = [noise(MIB, seed) for seed in range(2)]
    async with Ends() as ends:
        for storage.array in arrays:
            source = Region(storage.array.ctypes.data, MIB, storage)
            await ends.copy_regions([source], [region_of(out)])
            assert_same(out, storage.array)
        await eventually(lambda: ends.transports[0].counters.deregistrations == 1)


async def test_a_registration_ends_with_its_allocation_on_any_thread():
    async with Ends() as ends:
        before = pinned_bytes()
        arrays = [noise(9 * MIB), np.zeros(9 * MIB, np.uint8)]
        await ends.copy(*arrays)
        assert pinned_bytes() >= before + 18 * MIB
        references = list(map(weakref.ref, arrays))
        dropping = threading.Thread(target=arrays.clear)
        dropping.start()
        dropping.join()
        assert [reference() for reference in references] == [None, None]
        await eventually(lambda: pinned_bytes() == before)


async def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(quotas, "MAX_REGISTRATIONS", 6)
    sources, out = [noise(100_000, seed) for seed in range(20)], np.zeros(100_000, np.uint8)
    async with Ends() as ends:
        before = pinned_bytes()
        for source in sources:
            await ends.copy(source, out)
            assert_same(out, source)
        assert pinned_bytes() - before < 7 * 100_000
        assert ends.counters.registrations == 1  # what is in constant use stays


async def test_read_only_memory_is_read_where_it_lies(tmp_path):
    sent, out = noise(MIB), np.empty(MIB, np.uint8)
    sent.tofile(tmp_path / "file")
    sources = [
        np.frombuffer(sent.tobytes(), np.uint8),
        np.memmap(tmp_path / "file", np.uint8, "r"),
        np.memmap(tmp_path / "file", np.uint8, "c"),
    ]
    async with Ends() as ends:
        for source in sources:
            out[:] = 0
            await ends.copy(source, out)
            assert_same(out, sent)


async def test_memory_of_an_unknown_library_is_registered_for_one_transfer():
    sent, lasting = noise(MIB), 3  # the trial's bytes, and the wire's two rings

    class Foreign:
        __dlpack__ = staticmethod(sent.__dlpack__)
        __dlpack_device__ = staticmethod(sent.__dlpack_device__)

    async with two_workers() as (a, b):
        await eventually(lambda: counters(a).registrations - counters(a).deregistrations == lasting)
        before = registrations(a)
        assert_same(await lend(a, b, Foreign()), sent)
        assert registrations(a) == before + 1
        await eventually(lambda: counters(a).registrations - counters(a).deregistrations == lasting)


async def test_many_tiny_tensors_are_staged_and_not_registered():
    flat = noise(1250 * 32768).reshape(1250, 32768)  # smaller ones would travel in bundles
    sent, out = [row.copy() for row in flat], [np.zeros_like(row) for row in flat]
    async with two_workers() as (a, b):
        before, requests = registrations(a, b), counters(b).work_requests
        await lend(a, b, sent, out)
        assert_same(np.stack(out), flat)
        assert max(registrations(a, b) - before) <= 4  # the staging buffers
        assert counters(b).work_requests - requests == 5  # one for each window of 8 MiB


async def test_a_fork_leaves_the_pool_registered():
    async with Ends() as ends:
        (source,) = await ends.transports[0].context.allocator.allocate([MIB])
        np.asarray(source)[:], out = noise(MIB), np.zeros(MIB, np.uint8)
        await ends.copy_regions([source], [region_of(out)])
        if (child := os.fork()) == 0:
            os._exit(0)
        os.waitpid(child, 0)
        np.asarray(source)[:] = noise(MIB, 1)
        await ends.copy_regions([source], [region_of(out)])
        assert [each.counters.registrations for each in ends.transports] == [1, 2]
    assert_same(out, noise(MIB, 1))
