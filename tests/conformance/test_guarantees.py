"""Right bytes, once and in order, and failed calls that leave things as they were."""

import asyncio
import gc
import time

import numpy as np
import pytest

import tensorex as tx
from tests import harness
from tests.harness import BULK, assert_same, noise, until_stat

pytestmark = pytest.mark.anyio
SIZES = pytest.mark.parametrize("nbytes", [64, BULK], ids=["small", "bulk"])


@SIZES
async def test_receive_before_send(pair, nbytes):
    receiving = asyncio.create_task(pair.recv())
    await until_stat(pair.a, "waiters", 1)
    await pair.send(pair.place(noise(nbytes)))
    assert_same(pair.fetch(await receiving), noise(nbytes))


@SIZES
@pytest.mark.parametrize("mode", ["copy", "lend"])
async def test_the_sender_may_change_its_value_once_send_returns(pair, mode, nbytes):
    value = pair.place(noise(nbytes))
    receiving = asyncio.create_task(pair.recv()) if mode == "lend" else pair.recv()
    await pair.send(value, mode=mode)
    pair.medium.write(value, np.zeros(nbytes, np.uint8))
    assert_same(pair.fetch(await receiving), noise(nbytes))


async def test_results_are_the_receivers_own(pair):
    kept = []
    for seed in range(6):
        await pair.send(pair.place(noise(seed=seed)))
        result = await pair.recv()
        if seed % 2:
            kept.append((seed, result[8:]))  # only a view survives
        else:
            pair.medium.write(result, np.zeros(BULK, np.uint8))
        del result
        gc.collect(0)
    for seed, view in kept:
        assert_same(pair.fetch(view), noise(seed=seed)[8:])


async def test_several_receivers_share_one_copy_but_not_their_results(pair):
    await pair.a.send("x", pair.place(noise()), to=["a", "b"])
    stats = await pair.a.stats()
    assert (harness.buffered(stats), len(stats.values)) == (BULK, 2)
    first = await pair.recv()
    pair.medium.write(first, np.zeros(BULK, np.uint8))
    assert_same(pair.fetch(await pair.a.recv("x", src="a", **pair.medium.landing)), noise())


async def test_values_on_a_key_keep_their_order(pair):
    values = [noise(BULK // 8 if seed % 3 == 0 else 8, seed) for seed in range(15)]
    receiving = asyncio.gather(*[pair.recv() for _ in values])
    await asyncio.gather(*[pair.send(pair.place(value)) for value in values])
    assert_same(pair.fetch(await receiving), values)


async def test_a_recv_that_timed_out_takes_nothing(pair):
    with pytest.raises(tx.DeadlineExceededError, match="recv 'x' from a: timed out"):
        await pair.recv(timeout=0.05)
    assert_same(await pair.cross(noise()), noise())


@SIZES
async def test_a_recv_cancelled_at_any_moment_takes_nothing_and_stops_writing(pair, nbytes):
    sent, blank = noise(nbytes * 2), np.zeros(nbytes * 2, np.uint8)
    await pair.cross(sent)
    await pair.send(pair.place(sent))
    began = time.monotonic()
    await pair.recv()
    usual = time.monotonic() - began
    cancelled = []
    for fraction in np.linspace(0, 1.1, 12):
        await pair.send(pair.place(sent))
        out = pair.place(blank)
        receiving = asyncio.create_task(pair.recv(out=out))
        await asyncio.sleep(usual * fraction)
        receiving.cancel()
        await asyncio.wait([receiving])
        if receiving.cancelled():
            pair.medium.write(out, blank)
            cancelled.append(out)
            out = await pair.recv()
        assert_same(pair.fetch(out), sent)
    assert cancelled
    for out in cancelled:
        assert_same(pair.fetch(out), blank)


async def test_an_out_that_does_not_fit_is_untouched_and_takes_nothing(pair):
    sent = {"big": noise(), "small": noise(16, 1, np.float32), "epoch": 3}
    await pair.send(pair.place(sent))
    big, small = pair.place([np.zeros(BULK, np.uint8), np.zeros(4, np.float32)])
    fits = {"big": big, "small": small, "epoch": 0}
    misfits = {
        r"out\['small'\] has dtype float32 and shape \(5,\)": np.zeros(5, np.float32),
        r"out\['small'\] has dtype int32": np.zeros(4, np.int32),
        r"out\['small'\] is a NoneType": None,
    }
    for message, leaf in misfits.items():
        with pytest.raises(tx.InvalidArgumentError, match=message):
            await pair.recv(out=fits | {"small": pair.place(leaf)})
    with pytest.raises(tx.InvalidArgumentError, match="lacks the key 'small'"):
        await pair.recv(out={"big": big, "epoch": 0})
    assert not pair.fetch(big).any()
    assert await pair.recv(out=fits) is fits
    assert_same(pair.fetch(fits), sent)


@SIZES
async def test_a_lend_that_timed_out_is_withdrawn(pair, nbytes):
    with pytest.raises(tx.DeadlineExceededError) as failure:
        await pair.send(pair.place(noise(nbytes, 1)), mode="lend", timeout=0.1)
    assert "cannot be known" not in str(failure.value)
    assert_same(await pair.cross(noise(nbytes, 2)), noise(nbytes, 2))


async def test_memory_that_was_taken_back_is_never_returned(pair):
    sent, marker = noise(2 * BULK), noise(2 * BULK, 1)
    await pair.cross(sent)
    began = time.monotonic()
    await asyncio.gather(pair.send(pair.place(sent), mode="lend"), pair.recv())
    usual = time.monotonic() - began
    for fraction in np.linspace(0, 1.1, 12):
        value = pair.place(sent)
        receiving = asyncio.create_task(pair.recv())
        lending = asyncio.create_task(pair.send(value, mode="lend"))
        await asyncio.sleep(usual * fraction)
        lending.cancel()
        await asyncio.wait([lending])
        pair.medium.write(value, np.zeros_like(sent))
        await pair.send(pair.place(marker))
        first = pair.fetch(await receiving)
        if not np.array_equal(first, marker):
            assert_same(first, sent)
            assert_same(pair.fetch(await pair.recv()), marker)


async def test_flush_waits_for_the_receiver(pair):
    await pair.send(pair.place(noise()), step=1)
    await pair.a.flush(2)
    for step in (1, None):
        with pytest.raises(tx.DeadlineExceededError):
            await pair.a.flush(step, timeout=0.05)
    await asyncio.gather(pair.a.flush(), pair.recv(step=1))
    stats = await pair.a.stats()
    assert (harness.buffered(stats), stats.leases, stats.values) == (0, 0, ())


async def test_an_expired_value_is_dropped_and_its_recv_told_in_order(pair):
    await pair.send(pair.place(noise()), ttl=0.01)
    await until_stat(pair.a, "values", ())
    await pair.send("next")
    with pytest.raises(tx.NotFoundError, match="ttl"):
        await pair.recv()
    assert await pair.recv() == "next"


async def test_abort_frees_and_fails_the_step_on_both_workers(pair):
    await pair.cross(0)
    await pair.send(pair.place(noise()), "held", step=5)
    await pair.send("safe", step=6)
    pending = [
        asyncio.create_task(pair.send(pair.place(noise()), "lent", step=5, mode="lend")),
        asyncio.create_task(pair.recv("never", step=5)),
    ]
    await until_stat(pair.a, "waiters", 1)
    await pair.b.abort(5, "loss is NaN")
    later = [pair.send(1, step=5), pair.recv("held", step=5), pair.a.flush(5)]
    for call in [*pending, *later]:
        with pytest.raises(tx.AbortedError, match="step 5 was aborted: loss is NaN"):
            await call
    assert await pair.recv(step=6) == "safe"
    await asyncio.gather(pair.a.cleanup(5), pair.b.cleanup(5))
    await pair.send("again", step=5)
    assert await pair.recv(step=5) == "again"


async def test_cleanup_frees_and_fails_the_step_on_one_worker(pair):
    await pair.send(pair.place(noise()), "held", step="s")
    await pair.b.send("back", 1, to="a", step="s")
    waiting = [asyncio.create_task(pair.a.recv("never", src="b", step="s")) for _ in range(2)]
    await until_stat(pair.b, "waiters", 1)
    await pair.a.cleanup("s")
    for call in waiting:
        with pytest.raises(tx.AbortedError, match="cleaned up"):
            await call
    assert not (await pair.a.stats()).values
    assert await pair.a.recv("back", src="b", step="s") == 1
