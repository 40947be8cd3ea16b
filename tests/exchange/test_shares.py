"""One stalled consumer cannot take all of `memory` from the others."""

import asyncio
import itertools
from contextlib import AsyncExitStack, suppress

import pytest

import tensorex as tx
from tensorex_server.exchange import budget as room
from tensorex_server.exchange import outbox
from tests.harness import assert_same, nodes, noise, until_stat, workers

pytestmark = pytest.mark.anyio
MIB = 1 << 20


async def clog(node, to, nbytes, names):
    """Send until a send has to wait. Returns that one, and the names of them all."""
    sent = []
    for name in names:
        sent.append(name)
        call = asyncio.create_task(node.send(name, noise(nbytes, len(sent)), to=to))
        if not (await asyncio.wait([call], timeout=0.3))[0]:
            return call, sent
        call.result()


async def unclog(node, nbytes, call, sent):
    for seed, name in enumerate(sent, 1):
        assert_same(await node.recv(name, src="a"), noise(nbytes, seed))
    await call


@pytest.mark.parametrize("nbytes", [2 * MIB, 60_000])
@pytest.mark.parametrize("pattern", ["x", "x{}"])
async def test_a_stalled_worker_leaves_room_for_another(through, nbytes, pattern):
    async with nodes(through, "a", "stalled", "b", memory=16 * MIB) as (a, stalled, b):
        clogged = await clog(a, "stalled", nbytes, map(pattern.format, itertools.count()))
        for seed in range(5):
            await a.send("y", noise(2 * MIB, seed), to="b")
            assert (await a.stats()).buffered_bytes <= 16 * MIB
            assert_same(await b.recv("y", src="a"), noise(2 * MIB, seed))
        await unclog(stalled, nbytes, *clogged)


async def test_a_send_that_waits_holds_up_its_name_only_for_its_own_receivers(through):
    async with nodes(through, "a", "stalled", "b", "c", memory=16 * MIB) as (a, stalled, b, c):
        clogged = await clog(a, "stalled", MIB, itertools.repeat("x"))
        behind = [a.send("x", 1, to=["stalled", "c"]), a.send("x", 2, to="c")]
        behind = list(map(asyncio.create_task, behind))
        await a.send("x", noise(MIB), to="b")
        assert_same(await b.recv("x", src="a"), noise(MIB))
        await unclog(stalled, MIB, *clogged)
        assert [await each.recv("x", src="a") for each in (stalled, c, c)] == [1, 1, 2]
        await asyncio.gather(*behind)


async def test_a_sole_receiver_may_ask_for_the_last_value_first():
    async with workers("a", "b", memory=16 * MIB) as (a, b):
        last = asyncio.create_task(b.recv("x15", src="a"))
        await until_stat(a, "waiters", 1)
        for index in range(16):
            await a.send(f"x{index}", noise(MIB, index), to="b")
        assert_same(await last, noise(MIB, 15))
        await a.cleanup(None)


async def test_a_long_wait_for_a_share_is_logged(caplog, monkeypatch):
    monkeypatch.setattr(outbox, "WARN_SECONDS", 0.1)
    async with workers("a", "b", "c", memory=16 * MIB) as (a, b, _):
        clogged = await clog(a, "b", MIB, itertools.repeat("x"))
        assert "send 'x' to b waits, since its receiver has its share" in caplog.text
        await unclog(b, MIB, *clogged)


@pytest.mark.parametrize(("src", "to"), [("a", "b"), ("a:*", "b"), ("a", "b:*")])
async def test_a_consumer_that_appears_after_a_sole_peer_has_filled_memory_is_served(src, to):
    async with workers("a", "stalled", memory=16 * MIB) as (a, stalled):
        clogged = await clog(a, "stalled", MIB, itertools.repeat("x"))
        assert (await a.stats()).buffered_bytes == 16 * MIB
        async with tx.Worker("b", peers={"a": a.address}) as b:
            for step in range(3):
                sending = asyncio.create_task(a.send("y", noise(9 * MIB, step), to=to, step=step))
                assert not (await asyncio.wait([sending], timeout=0.05))[0]
                assert_same(await b.recv("y", src=src, step=step), noise(9 * MIB, step))
                await sending
        await unclog(stalled, MIB, *clogged)


async def test_a_sole_peer_that_has_filled_memory_leaves_the_others_a_quarter():
    async with workers("a", "stalled", memory=16 * MIB) as (a, stalled):
        clogged = await clog(a, "stalled", MIB, itertools.repeat("x"))
        async with tx.Worker("b", peers={"a": a.address}) as b:
            await a.publish("w", noise(MIB), version=1)
            late = await clog(a, "b", MIB, itertools.repeat("y"))
            assert len(late[1]) == 3  # as when `b` is known from the start
            assert (await a.stats()).headroom_bytes == 3 * MIB
            assert_same(await b.fetch("w", src="a"), (1, noise(MIB)))
            await unclog(b, MIB, *late)
        await a.unpublish("w")
        await unclog(stalled, MIB, *clogged)


async def test_an_awaited_value_passes_any_number_of_waiting_sends():
    async with workers("a", "b", memory=MIB) as (a, b):
        sends = [a.send(f"x{i}", noise(MIB // 4, i), to="b") for i in range(60)]
        sending = asyncio.gather(*sends)
        await until_stat(a, "buffered_bytes", MIB)
        for index in reversed(range(60)):
            assert_same(await b.recv(f"x{index}", src="a"), noise(MIB // 4, index))
        await sending


async def test_a_receiver_that_asks_and_then_stalls_cannot_fill_the_headroom():
    async with workers("a", "stalled", "b", memory=16 * MIB) as (a, stalled, b):
        async with AsyncExitStack() as stack:
            for index in range(40):
                await stack.enter_async_context(stalled.receiver(f"x{index}", src="a"))
            await until_stat(a, "waiters", 40)
            call, sent = await clog(a, "stalled", MIB, map("x{}".format, range(40)))
            assert len(sent) == 25
            assert (await a.stats()).headroom_bytes == 8 * MIB
            await asyncio.gather(a.send("y", noise(4 * MIB), to="b"), b.recv("y", src="a"))
        await unclog(stalled, MIB, call, sent)


async def test_a_stalled_channel_leaves_room_for_another_to_the_same_worker(through):
    async with nodes(through, "a", "b", memory=16 * MIB) as (a, b):
        async with a.sender("y", to="b") as sender, b.receiver("y", src="a") as receiver:
            await until_stat(a, "waiters", 1)
            clogged = await clog(a, "b", MIB, itertools.repeat("x"))
            for seed in range(5):
                await sender.send(noise(3 * MIB, seed))
                assert_same(await receiver.recv(), noise(3 * MIB, seed))
            await unclog(b, MIB, *clogged)


async def test_a_stalled_worker_leaves_room_for_a_version():
    async with workers("a", "stalled", "b", memory=16 * MIB) as (a, stalled, b):
        clogged = await clog(a, "stalled", MIB, itertools.repeat("x"))
        await a.publish("w", noise(3 * MIB), version=1)
        assert_same(await b.fetch("w", src="a"), (1, noise(3 * MIB)))
        await a.unpublish("w")
        await unclog(stalled, MIB, *clogged)


async def test_the_count_of_values_is_shared_too(monkeypatch):
    monkeypatch.setattr(room, "MAX_VALUES", 40)
    async with workers("a", "stalled", "b") as (a, stalled, b):
        clogged = await clog(a, "stalled", 8, itertools.repeat("x"))
        await a.send("y", 1, to="b")
        assert await b.recv("y", src="a") == 1
        await unclog(stalled, 8, *clogged)


async def test_a_value_that_cannot_fit_beside_a_stalled_worker_holds_up_no_other():
    async with workers("a", "stalled", "b", "c", memory=16 * MIB) as (a, stalled, b, c):
        clogged = await clog(a, "stalled", MIB, itertools.repeat("x"))
        large = await clog(a, "b", 8 * MIB, ["large"])
        await a.send("y", noise(MIB), to="c")
        assert_same(await c.recv("y", src="a"), noise(MIB))
        await unclog(stalled, MIB, *clogged)
        await unclog(b, 8 * MIB, *large)


@pytest.mark.parametrize(("src", "to"), [("a", "b"), ("a:*", "b"), ("a", "b:*")])
async def test_a_value_that_is_asked_for_may_exceed_the_share(src, to):
    async with workers("a", "b", "c", memory=16 * MIB) as (a, b, _):
        await a.send("x", noise(8 * MIB), to=to, step=1)
        second = asyncio.create_task(a.send("x", noise(8 * MIB, 2), to=to, step=2))
        assert not (await asyncio.wait([second], timeout=0.1))[0]
        assert_same(await b.recv("x", src=src, step=2), noise(8 * MIB, 2))
        await asyncio.gather(second, a.cleanup(1))


async def test_sends_that_give_up_leave_the_whole_of_memory():
    async def impatient(index):
        with suppress(tx.DeadlineExceededError, tx.AbortedError):
            await a.send(f"x{index}", noise(MIB), to=["b", "c"], timeout=0.01 * (index % 7))

    async with workers("a", "b", "c", memory=4 * MIB) as (a, b, _):
        senders = asyncio.gather(*map(impatient, range(100)))
        while not senders.done():
            await a.cleanup(None)
            await asyncio.sleep(0.005)
        await senders
        await a.cleanup(None)
        await a.send("x", noise(4 * MIB), to="b")
        assert_same(await b.recv("x", src="a"), noise(4 * MIB))


async def test_awaited_values_that_do_not_fit_hold_up_none_for_another_receiver():
    large, names = noise(13 * MIB), [f"x{number}" for number in range(40)]
    async with workers("a", "stalled", "b", memory=16 * MIB) as (a, stalled, b):
        await a.send("y", noise(12 * MIB), to="stalled")
        calls = [asyncio.create_task(stalled.recv(name, src="a")) for name in names]
        await until_stat(a, "waiters", len(names))
        calls += [asyncio.create_task(a.send(name, large, to="stalled")) for name in names]
        calls.append(asyncio.create_task(a.send("z", noise(5 * MIB), to="b")))
        assert_same(await b.recv("z", src="a", timeout=10), noise(5 * MIB))
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)
        await a.cleanup(None)


async def test_a_late_consumers_quarter_waits_for_the_headroom():
    async with workers("a", "stalled", memory=16 * MIB) as (a, stalled):
        clogged = await clog(a, "stalled", 2 * MIB, itertools.repeat("x"))
        headroom = a._runner.backend.exchange.outbox.budget.headroom
        await headroom.take("relay", 16 * MIB)
        async with tx.Worker("late", peers={"a": a.address}) as late:
            sending = asyncio.create_task(a.send("y", noise(2 * MIB), to="late"))
            assert not (await asyncio.wait([sending], timeout=0.3))[0]
            headroom.give("relay", 16 * MIB)
            await sending
            assert_same(await late.recv("y", src="a"), noise(2 * MIB))
        await unclog(stalled, 2 * MIB, *clogged)


async def test_a_send_that_waits_for_the_headroom_goes_when_a_chunk_turns_idle():
    async with workers("a", "stalled", memory=16 * MIB) as (a, stalled):
        await stalled.publish("w", noise(16 * MIB), version=1)
        cache, releases = a._runner.backend.exchange.cache, []
        real, cache._release = cache._release, lambda *args: releases.append(args)
        async with tx.connect(a.address) as client:
            await client.fetch("w", src="stalled")
            clogged = await clog(a, "stalled", 2 * MIB, itertools.repeat("x"))
        async with tx.Worker("late", peers={"a": a.address}) as late:
            sending = asyncio.create_task(a.send("y", noise(2 * MIB), to="late", timeout=10))
            assert not (await asyncio.wait([sending], timeout=0.3))[0]
            for args in releases:
                real(*args)
            await sending
            assert_same(await late.recv("y", src="a"), noise(2 * MIB))
        await unclog(stalled, 2 * MIB, *clogged)
        await stalled.unpublish("w")
