"""A party that is slow, busy or mistaken holds up no other."""

import asyncio
import textwrap
import time
from collections import Counter
from contextlib import AsyncExitStack

import numpy as np
import pytest

import tensorex as tx
from tensorex.net.session import Session
from tensorex_server.exchange import near_misses, wildcards
from tensorex_server.exchange.wildcards import _AnyTaskRequest as Call
from tests.harness import (
    Program,
    assert_same,
    eventually,
    noise,
    until_connected,
    until_stat,
    workers,
)

pytestmark = pytest.mark.anyio
MIB = 1 << 20
# It blocks its loop just before it would send one kind of message, until it is told to go on.
STALLER = """
        from tensorex.net.session import Session
        from tensorex.transfer.acks import Acks

        def stall_before(owner, method, is_it):
            real = getattr(owner, method)
            def stall(self, *args, **body):
                if is_it(body):
                    setattr(owner, method, real)
                    print("stalled")
                    input()
                return real(self, *args, **body)
            setattr(owner, method, stall)

        if argv[1] == "ack":
            stall_before(Acks, "acknowledge", lambda _: True)
        elif argv[1] == "close_window":  # the first few are trials
            stall_before(Session, "tell", lambda body: body.get(argv[1], {}).get("window", 0) > 5)
        else:
            stall_before(Session, "tell", lambda body: argv[1] in body)
"""
# It holds a value, and then blocks its loop again and again: so many times, for so many seconds.
SLOW_TASK = """
        async def main():
            async with tx.Worker("a:1", peers={"hub": argv[0]}, linger=0) as node:
                await node.send("x", noise(3 << 20), to="hub")
                await asyncio.sleep(0.5)
                print("sent")
                for _ in range(int(argv[1])):
                    time.sleep(float(argv[2]))
                    await asyncio.sleep(0.001)
        asyncio.run(main())
"""
BUSY_IN_CLAIM = """
        from tensorex.transfer.outbound import Outbound
        def on_claim(self, claim, real=Outbound.on_claim):
            Outbound.on_claim = real
            if not done:
                print("busy")
                done.append(input())
            return real(self, claim)
        Outbound.on_claim, done = on_claim, []
"""


async def test_many_recvs_that_time_out_together_cause_few_searches(monkeypatch):
    searches, compare = [], near_misses.compare
    monkeypatch.setattr(near_misses, "compare", lambda *args: searches.append(1) or compare(*args))
    async with workers("a", "b") as (a, b):
        for index in range(2000):
            await a.send(f"model.layers.{index}.weight", index, to="b")
        calls = [b.recv(f"module.layers.{i}.weight", src="a", timeout=0.5) for i in range(600)]
        errors = await asyncio.gather(*calls, return_exceptions=True)
        assert {type(error) for error in errors} == {tx.DeadlineExceededError}
        await eventually(lambda: searches)
        assert len(searches) < 60
        await a.cleanup(None)


@pytest.mark.parametrize("nbytes", [8, 3 * MIB])
@pytest.mark.parametrize("step", [None, 7])
async def test_a_wildcard_asks_at_most_one_of_many_busy_tasks(nbytes, step, monkeypatch):
    source = """
        async def main():
            async with AsyncExitStack() as stack:
                for number in range(8):
                    task = tx.Worker(f"actor:{number}", peers={"hub": argv[0]})
                    await stack.enter_async_context(task)
                    for _ in range(2):
                        await task.send("x", noise(int(argv[1])), to="hub", step=eval(argv[2]))
                print("sent")
                await asyncio.to_thread(input)
                print("busy")
                input()
        asyncio.run(main())
    """
    async with workers("hub", "actor:8") as (hub, ready):
        with Program(source, hub.address, nbytes, step) as program:
            assert await program.line() == "sent"
            await hub.recv("x", src="actor:*", step=step)
            await asyncio.sleep(0.3)  # for all to say that they have a value
            program.tell()
            assert await program.line() == "busy"
            asked, ask = [], Call.ask
            monkeypatch.setattr(Call, "ask", lambda s, r: asked.append(r.source) or ask(s, r))
            for number in range(3):
                await ready.send("x", number, to="hub", step=step)
                got = await hub.recv_from("x", src="actor:*", step=step, timeout=5)
                assert got == ("actor:8", number)
            assert len(asked) == 4
            program.tell()
            for _ in range(15):
                assert_same(await hub.recv("x", src="actor:*", step=step), noise(nbytes))


async def test_a_wildcard_leaves_a_task_that_turns_busy_in_mid_transfer():
    source = (
        BUSY_IN_CLAIM
        + """
        with tx.blocking.Worker("actor:0", peers={"hub": argv[0]}) as node:
            node.send("x", noise(), to="hub")
    """
    )
    async with workers("hub", "actor:1") as (hub, ready):
        with Program(source, hub.address) as program:
            receiving = asyncio.create_task(hub.recv_from("x", src="actor:*", timeout=20))
            assert await program.line() == "busy"
            await ready.send("x", 1, to="hub")
            assert await receiving == ("actor:1", 1)
            program.tell()
            assert_same(await hub.recv("x", src="actor:*"), noise())


async def test_a_slow_task_gets_its_turn_although_a_quick_one_always_has_a_value():
    async with workers("hub", "a:0") as (hub, quick):
        with Program(SLOW_TASK, hub.address, "400", "0.15") as program:
            assert await program.line() == "sent"
            async with asyncio.timeout(30):
                while True:
                    await quick.send("x", 0, to="hub")
                    sender, value = await hub.recv_from("x", src="a:*")
                    if sender == "a:1":
                        break
                    await asyncio.sleep(0.02)
            assert_same(value, noise(3 * MIB))
        await quick.cleanup(None)


@pytest.mark.parametrize("through", ["worker", "daemon"])
async def test_the_wait_for_a_slow_task_never_uses_up_a_timeout(through):
    async with workers("hub", "a:0") as (hub, quick), tx.connect(hub.address) as client:
        node = hub if through == "worker" else client
        with Program(SLOW_TASK, hub.address, "40", "1.5") as program:
            assert await program.line() == "sent"
            end = time.monotonic() + 14  # long enough for the wait to double to 1.6 s
            while time.monotonic() < end:
                await quick.send("x", 0, to="hub")
                await node.recv("x", src="a:*", timeout=0.75)
                await asyncio.sleep(0.02)
        await quick.cleanup(None)


async def test_a_new_step_costs_the_same_messages_however_many_tasks_there_are(monkeypatch):
    monkeypatch.setattr(wildcards, "INDEX_ENTRIES", 150)  # so that the index starts afresh once
    sent, tell = Counter(), Session.tell
    async with AsyncExitStack() as stack:
        hub = await stack.enter_async_context(tx.Worker("hub"))
        tasks = [tx.Worker(f"a:{n}", peers={"hub": hub.address}) for n in range(20)]
        for task in tasks:
            await stack.enter_async_context(task)
        await until_connected(hub, peers=20)
        await tasks[3].send("x", "early", to="hub", step="last")
        monkeypatch.setattr(Session, "tell", lambda s, **b: sent.update(b.keys()) or tell(s, **b))
        for step in range(200):
            await tasks[step % 20].send("x", step, to="hub", step=step)
            assert await hub.recv("x", src="a:*", step=step) == step
        assert sent["await_value"] + sent["steps"] < 4 * 200
        assert await hub.recv("x", src="a:*", step="last") == "early"


@pytest.mark.parametrize("stage", ["claim", "ack"])
@pytest.mark.parametrize("transport", ["shm", "tcp"])
async def test_a_client_that_stalls_in_a_recv_holds_up_no_other(stage, transport):
    source = """
        with tx.blocking.connect(argv[0], transports=[argv[2]]) as node:
            assert_same(node.recv("large", src="a"), noise(100 << 20))
    """
    async with workers("a") as (a,), tx.Worker("b", peers={"a": a.address}, memory=128 * MIB) as b:
        await a.send("large", noise(100 * MIB), to="b")
        await a.send("small", noise(40 * MIB, 1), to="b")
        with Program(STALLER + source, b.address, stage, transport) as program:
            assert await program.line() == "stalled"
            async with tx.connect(b.address) as client:
                assert_same(await client.recv("small", src="a", timeout=10), noise(40 * MIB, 1))
            program.tell()
            await program.succeeds()


async def test_a_client_that_is_killed_before_its_ack_holds_up_no_other():
    source = """
        with tx.blocking.connect(argv[0]) as node:
            node.recv("large", src="a")
    """
    async with workers("a") as (a,), tx.Worker("b", peers={"a": a.address}, memory=128 * MIB) as b:
        await a.send("large", noise(100 * MIB), to="b")
        await a.send("small", noise(40 * MIB, 1), to="b")
        with Program(STALLER + source, b.address, "ack") as program:
            assert await program.line() == "stalled"
        async with tx.connect(b.address) as client:
            assert_same(await client.recv("small", src="a", timeout=10), noise(40 * MIB, 1))
        await a.cleanup(None)


async def test_a_source_that_stalls_in_a_relay_holds_up_no_other():
    source = (
        BUSY_IN_CLAIM
        + """
        with tx.blocking.Worker("slow", peers={"b": argv[0]}) as node:
            node.send("large", noise(100 << 20), to="b")
    """
    )
    async with workers("a") as (a,), tx.Worker("b", peers={"a": a.address}, memory=128 * MIB) as b:
        await a.send("small", noise(40 * MIB, 1), to="b")
        async with tx.connect(b.address) as first, tx.connect(b.address) as second:
            with Program(source, b.address) as program:
                large = asyncio.create_task(first.recv("large", src="slow"))
                assert await program.line() == "busy"
                assert_same(await second.recv("small", src="a", timeout=10), noise(40 * MIB, 1))
                program.tell()
                assert_same(await large, noise(100 * MIB))


async def test_a_publisher_that_stalls_holds_up_no_fetch_from_another():
    source = (
        BUSY_IN_CLAIM
        + """
        with tx.blocking.Worker("slow", peers={"b": argv[0]}) as node:
            node.publish("w", noise(40 << 20), version=1)
            node.recv("done", src="b")
    """
    )
    async with workers("a") as (a,), tx.Worker("b", peers={"a": a.address}, memory=16 * MIB) as b:
        await a.publish("w", noise(40 * MIB, 2), version=1)
        async with tx.connect(b.address) as first, tx.connect(b.address) as second:
            with Program(source, b.address) as program:
                slow = asyncio.gather(*(each.fetch("w", src="slow") for each in (first, second)))
                assert await program.line() == "busy"
                assert_same(await second.fetch("w", src="a", timeout=10), (1, noise(40 * MIB, 2)))
                program.tell()
                assert_same(await slow, [(1, noise(40 * MIB))] * 2)
                await b.send("done", None, to="slow")
                await program.succeeds()
        await a.cleanup(None)


async def test_a_relay_that_stalls_holds_up_no_other_fetch():
    source = (
        """
        with (
            tx.blocking.Worker("relay", peers={"a": argv[0]}) as node,
            tx.blocking.connect(node.address) as client,
        ):
            client.fetch("w", src="a")
"""
        + textwrap.indent(BUSY_IN_CLAIM, "    ")
        + """
            print("ready")
            node.recv("done", src="a")
    """
    )
    async with workers("a") as (a,), tx.Worker("b", peers={"a": a.address}, memory=16 * MIB) as b:
        await a.publish("w", noise(40 * MIB), version=1)
        await a.publish("other", noise(40 * MIB, 2), version=1)
        async with tx.connect(b.address) as first, tx.connect(b.address) as second:
            with Program(source, a.address) as program:
                assert await program.line() == "ready"
                slow = asyncio.create_task(first.fetch("w", src="a"))
                assert await program.line() == "busy"
                fetched = await second.fetch("other", src="a", timeout=10)
                assert_same(fetched, (1, noise(40 * MIB, 2)))
                program.tell()
                assert_same(await slow, (1, noise(40 * MIB)))
                await a.send("done", None, to="relay")
                await program.succeeds()
        await a.cleanup(None)


async def test_a_reader_that_holds_up_a_publish_holds_up_no_send():
    source = """
        with tx.blocking.Worker("reader", peers={"a": argv[0]}) as node:
            assert_same(node.fetch("w", src="a"), (1, noise(60 << 20)))
    """
    async with workers("a", "b", memory=100 * MIB) as (a, b):
        await a.publish("w", noise(60 * MIB), version=1, keep=1)
        with Program(STALLER + source, a.address, "claim") as program:
            assert await program.line() == "stalled"
            second = asyncio.create_task(a.publish("w", noise(60 * MIB, 2), version=2, keep=1))
            await until_stat(a, "headroom_bytes", 60 * MIB)
            await a.send("x", noise(30 * MIB), to="b", timeout=10)
            assert_same(await b.recv("x", src="a"), noise(30 * MIB))
            program.tell()
            await program.succeeds()
        await second
        assert (await a.stats()).headroom_bytes == 0
        await a.unpublish("w")


async def test_a_wildcard_finds_a_step_that_is_a_subclass_of_str():
    async with workers("hub", "a:0") as (hub, task):
        await task.send("x", 1, to="hub", step=np.str_("first"))
        assert await hub.recv("x", src="a:*", step="first", timeout=5) == 1


async def test_a_client_that_stalls_in_a_fetch_holds_up_no_other():
    source = """
        with tx.blocking.connect(argv[0]) as node:
            assert_same(node.fetch("one", src="a")[1], noise(40 << 20))
    """
    async with workers("a") as (a,), tx.Worker("b", peers={"a": a.address}, memory=16 * MIB) as b:
        await a.publish("one", noise(40 * MIB), version=1)
        await a.publish("two", noise(40 * MIB, 2), version=1)
        with Program(STALLER + source, b.address, "claim") as program:
            assert await program.line() == "stalled"
            async with tx.connect(b.address) as client:
                assert_same(await client.fetch("two", src="a", timeout=10), (1, noise(40 * MIB, 2)))
            program.tell()
            await program.succeeds()
        await a.cleanup(None)


async def test_readers_that_stall_cannot_keep_all_the_staging_buffers(monkeypatch):
    source = """
        with tx.blocking.Worker("stalled", peers={"a": argv[0]}, transports=["shm"]) as node:
            out = np.empty(64 << 20, np.uint8)
            assert_same(node.recv("x", src="a", out=out), noise(64 << 20))
    """
    monkeypatch.setattr("tensorex.memory.staging.BUFFERS", 2)
    async with workers("a", "b", transports=["shm"]) as (a, b):
        value = noise(64 * MIB)
        lending = asyncio.create_task(a.send("x", value, to="stalled", mode="lend"))
        with Program(STALLER + source, a.address, "close_window") as program:
            assert await program.line() == "stalled"
            other = a.send("y", value, to="b", mode="lend"), b.recv("y", src="a", timeout=10)
            assert_same((await asyncio.gather(*other))[1], value)
            program.tell()
            await program.succeeds()
        await lending
