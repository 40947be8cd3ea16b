"""The pages of a cache are read where they lie, unless they are short."""

import asyncio

import numpy as np
import pytest

import tensorex as tx
from tensorex.errors import NeedsStagingError
from tensorex.memory.extents import Extents
from tensorex.memory.layouts import ObjectOwner, region_of
from tensorex.memory.regions import ScatteredRegion
from tensorex.transports.rdma import manager
from tensorex.transports.rdma.manager import LEAST_EXTENT_BYTES
from tensorex.transports.rdma.paths import path, reads
from tests.harness import assert_same, eventually, noise
from tests.rdma.guest.support import MIB, Caches, Ends, counters, two_workers

pytestmark = pytest.mark.anyio
PAGE = 16384


def rows_of(array, rows):
    whole, size = region_of(array), array.shape[1]
    extents = Extents.of(whole.address + size * np.asarray(rows), size)
    return ScatteredRegion(whole, whole.bounds(), 0, (extents, 0, extents.nbytes))


async def test_new_blocks_cost_no_registration_and_no_copy(copied):
    caches = Caches(4, 128, PAGE)
    async with two_workers() as (a, b):
        copied.clear()
        before = counters(a).registrations, counters(b).registrations
        for _ in range(4):
            posted, completed = counters(b).work_requests, counters(b).completions
            await caches.request(a, b, 32)
            assert (counters(a).registrations, counters(b).registrations) == tuple(
                np.add(before, 4)
            )
            assert 120 <= counters(b).work_requests - posted <= 128  # neighbours may be merged
            assert counters(b).completions - completed == 2
        assert sum(copied) == 0


@pytest.mark.parametrize("page_bytes", [LEAST_EXTENT_BYTES - 1, LEAST_EXTENT_BYTES])
async def test_short_extents_are_staged(page_bytes, copied):
    caches, is_short = Caches(2, 200, page_bytes), page_bytes < LEAST_EXTENT_BYTES
    async with two_workers() as (a, b):
        copied.clear()
        before = counters(b).work_requests
        await caches.request(a, b, 50)
        assert sum(copied) == (2 * 100 * page_bytes if is_short else 0)
        assert (counters(b).work_requests - before == 1) == is_short


async def test_extents_may_straddle_granules_and_only_touched_ones_are_registered():
    size = 100_000
    source, out = noise(260 * size).reshape(260, size), np.zeros((260, size), np.uint8)
    theirs, ours = [83, 0, 259], [5, 167, 83]  # rows 83 and 167 cross 8 MiB and 16 MiB
    expected = out.copy()
    expected[ours] = source[theirs]
    async with Ends() as ends:
        await ends.copy_regions([rows_of(source, theirs)], [rows_of(out, ours)])
        assert [each.counters.registrations for each in ends.transports] == [3, 3]  # of 4
        assert ends.counters.work_requests == 6
    assert_same(out, expected)


@pytest.mark.parametrize("few_spans", [0, 1000], ids=["in a table", "in a list"])
async def test_one_offer_may_mix_scattered_and_contiguous_regions(few_spans, monkeypatch):
    monkeypatch.setattr(manager, "FEW_SPANS", few_spans)
    cache, plain = noise(80 * PAGE).reshape(80, PAGE), noise(5 * PAGE, 1)
    even, odd, out = range(0, 80, 2), range(79, 0, -2), np.zeros(85 * PAGE, np.uint8)
    async with Ends() as ends:
        sources = [rows_of(cache, even), region_of(plain), rows_of(cache, odd)]
        await ends.copy_regions(sources, [region_of(out)])
        assert ends.transports[0].counters.registrations == 2
    assert_same(out, np.concatenate([cache[even].ravel(), plain, cache[odd].ravel()]))


async def test_blocks_whose_registration_could_not_be_kept_must_be_staged():
    source = rows_of(cache := np.zeros((64, PAGE), np.uint8), [0, 63])
    source.owner = ObjectOwner(cache)
    async with Ends() as ends:
        with pytest.raises(NeedsStagingError, match="could not be kept"):
            await ends.copy_regions([source], [region_of(np.zeros(2 * PAGE, np.uint8))])


async def test_a_cancelled_read_writes_nothing_afterwards_and_another_resumes(monkeypatch):
    monkeypatch.setattr(path, "SMALL_READ_BYTES", MIB)  # so that the two share their connections
    pages = 64 * MIB // PAGE  # more than the queues hold
    source, out = np.ones((pages, PAGE), np.uint8), np.zeros((pages, PAGE), np.uint8)
    other, other_out = noise(512 * PAGE).reshape(512, PAGE), np.zeros((512, PAGE), np.uint8)
    forwards, backwards = np.arange(pages), np.arange(pages)[::-1]
    async with Ends() as ends:
        bystanders = [rows_of(other, backwards[-512:])], [rows_of(other_out, forwards[:512])]
        await ends.copy_regions(*bystanders)
        other_out[:] = 0
        copying = asyncio.create_task(
            ends.copy_regions([rows_of(source, backwards)], [rows_of(out, forwards)])
        )
        while not (out[0, 0] or copying.done()):
            await asyncio.sleep(0)
        bystander = asyncio.create_task(ends.copy_regions(*bystanders))
        await asyncio.sleep(0)
        copying.cancel()
        await asyncio.wait([copying])
        assert copying.cancelled() and not bystander.done() and not out[-1, -1]
        out[:] = 0
        await bystander
        await asyncio.sleep(0.5)
        assert not out.any()
    assert_same(other_out, other[::-1])


async def test_a_lend_that_ends_in_mid_read_fails_the_fetch(monkeypatch, copied):
    source, out = np.ones((256, PAGE), np.uint8), np.zeros((256, PAGE), np.uint8)
    ids, held = np.random.default_rng(0).permutation(256), []
    async with two_workers() as (a, b):
        copied.clear()
        lending = asyncio.create_task(
            a.publish("kv", tx.Blocks(source, ids), version=1, mode="lend", readers=None)
        )
        with monkeypatch.context() as patch:  # the first batch is posted, and the rest wait
            post = reads.ReadQueue._post

            def post_once(queue):
                if queue._turns and not held:  # and not a watchdog's look at an idle queue
                    queue._free_bytes = 1
                    post(queue)
                    held.append(queue)

            patch.setattr(reads.ReadQueue, "_post", post_once)
            fetching = asyncio.create_task(
                b.fetch("kv", src="a", version=1, out=tx.Blocks(out, ids[::-1]))
            )
            await eventually(lambda: out[ids[-1], 0])
            await a.unpublish("kv")
            await lending
            source[:] = 2  # the pages go to another request, and their keys still work
        held[0]._post()
        with pytest.raises(tx.NotFoundError, match="withdrawn"):
            await fetching
        assert (out[ids[-1], 0], sum(copied)) == (1, 0)
        out[:] = 0
        await asyncio.sleep(0.5)
        assert not out.any()
