"""A channel's life: opening, closing, crashes, and what its values cost."""

import asyncio
import gc
import random
import socket
from contextlib import AsyncExitStack, asynccontextmanager

import numpy as np
import pytest

import tensorex as tx
from tensorex.api.channels import WINDOW
from tensorex.net.session import Session
from tensorex.transfer.offers import Offer
from tensorex.transfer.requests import Listener
from tests.harness import (
    BULK,
    Program,
    assert_nothing_held,
    assert_same,
    eventually,
    noise,
    until_stat,
    until_wire,
    within,
    workers,
)

pytestmark = pytest.mark.anyio
MIB = 1 << 20


@asynccontextmanager
async def ends(through, **settings):
    """The two nodes, and their workers."""
    async with workers("a", "b", **settings) as both, AsyncExitStack() as stack:
        nodes = both
        if through == "clients":
            nodes = [await stack.enter_async_context(tx.connect(each.address)) for each in both]
        yield *nodes, both


def sessions(*workers):
    return [
        link.session
        for worker in workers
        for link in worker._backend.sessions.connections
        if not link.session.closed
    ]


async def on_wires(*workers):
    await eventually(lambda: all(each.reads_by != "grpc" for each in sessions(*workers)))


async def test_the_sender_may_come_and_go_before_the_receiver(through):
    async with ends(through) as (a, b, _):
        async with a.sender("c", to="b") as sender:
            for number in range(3 * WINDOW):
                await sender.send(number)
        async with b.receiver("c", src="a") as receiver:
            assert [number async for number in receiver] == list(range(3 * WINDOW))
            with pytest.raises(tx.ChannelClosedError, match="recv 'c' from a: its sender has"):
                await receiver.recv()


async def test_a_name_can_be_used_again_whichever_end_left_first(through):
    async with ends(through) as (a, b, both):
        for round_ in range(4):
            sender, receiver = a.sender("c", to="b"), b.receiver("c", src="a")
            first, second = (sender, receiver) if round_ % 2 else (receiver, sender)
            async with first:
                async with second:
                    await sender.send(round_)
                    assert await receiver.recv() == round_
                await assert_nothing_held(*both)


async def test_what_a_receiver_leaves_goes_to_the_next_receive(through):
    async with ends(through) as (a, b, both):
        async with a.sender("c", to="b") as sender:
            async with b.receiver("c", src="a") as receiver:
                for number in range(4):
                    await sender.send(number)
                await until_stat(both[0], "leases", 4)
                assert await receiver.recv() == 0
            await a.send("c", 4, to="b")
            assert await b.recv("c", src="a") == 1
        async with b.receiver("c", src="a") as receiver:
            assert [number async for number in receiver] == [2, 3, 4]


async def test_a_sender_that_fails_is_no_clean_end(through):
    async with ends(through) as (a, b, _), b.receiver("c", src="a") as receiver:
        with pytest.raises(ZeroDivisionError):
            async with a.sender("c", to="b") as sender:
                await sender.send(1)
                raise ZeroDivisionError
        assert await receiver.recv() == 1
        with pytest.raises(tx.AbortedError, match="left the channel with ZeroDivisionError"):
            await anext(receiver)


@pytest.mark.parametrize("node", ['Worker("a", peers={"b": argv[0]})', "connect(argv[0])"])
async def test_a_killed_sender_is_seen_and_its_successor_heard(node):
    source = f"""
        with tx.blocking.{node} as node, node.sender("c", to="b") as sender:
            sender.send(noise(300_000, int(argv[1])))
            input()
    """
    src = "a" if "Worker" in node else "b"
    async with workers("b") as (b,), b.receiver("c", src=src) as receiver:
        with Program(source, b.address, 1) as program:
            assert_same(await receiver.recv(), noise(300_000, 1))
            with within(1), pytest.raises(tx.UnavailableError, match="was lost"):
                program.kill()
                await anext(receiver)
        with Program(source, b.address, 2) as program:
            program.tell()
            assert_same([value async for value in receiver], [noise(300_000, 2)])
            await program.succeeds()


async def test_a_killed_receivers_successor_gets_what_it_had_not_used():
    source = """
        with tx.blocking.Worker("b", peers={"a": argv[0]}) as node:
            with node.receiver("c", src="a") as receiver:
                for value in receiver:
                    print(value[0])
                    if value[0] == 2:
                        input()
    """
    async with workers("a") as (a,):
        async with a.sender("c", to="b") as sender:
            for number in range(6):
                await sender.send(np.full(200_000, number, np.uint8))
        with Program(source, a.address) as program:
            assert [await program.line() for _ in range(3)] == ["0", "1", "2"]
        with Program(source, a.address) as program:
            assert [await program.line() for _ in range(3)] == ["3", "4", "5"]
            await program.succeeds()


@pytest.mark.parametrize("transport", ["shm", "tcp"])
async def test_a_channel_survives_many_cuts_of_its_wires(transport, through):
    values = [noise([16, 200_000, BULK][seed % 7 // 3], seed) for seed in range(100)]
    async with ends(through, transports=[transport], memory="8MiB") as (a, b, both):
        dice, cuts = random.Random(0), []

        def cut():
            if wired := [each for each in sessions(*both) if each.writes_by == transport]:
                cuts.append(dice.choice(wired).writer.wire._sock.shutdown(socket.SHUT_RDWR))

        async def send():
            async with a.sender("c", to="b") as sender:
                for index, value in enumerate(values):
                    await sender.send(value, mode="copy" if index % 5 else "lend")

        async def receive():
            async with b.receiver("c", src="a") as receiver:
                for index, value in enumerate(values):
                    if index % 5 == 0:
                        asyncio.get_running_loop().call_later(dice.uniform(0, 0.003), cut)
                    assert_same(await receiver.recv(), value)
                assert [value async for value in receiver] == []

        await asyncio.gather(send(), receive())
        assert len(cuts) > 3


@pytest.mark.parametrize("transport", ["shm", "cma", "tcp"])
async def test_a_value_costs_no_grpc_message_and_no_second_description(
    transport, through, monkeypatch
):
    def tell(session, **body):
        told.extend(body)
        original(session, **body)

    told, original = [], Session.tell
    async with ends(through, transports=[transport]) as (a, b, both):
        async with a.sender("c", to="b") as sender, b.receiver("c", src="a") as receiver:

            async def cross():
                for step, nbytes in enumerate([64, MIB, BULK] * 3):
                    value = {"step": step, "x": noise(nbytes, step)}
                    await sender.send(value)
                    assert_same(await receiver.recv(), value)

            await cross()
            await on_wires(*both)
            before = [each.grpc_frames for each in sessions(*both)]
            monkeypatch.setattr(Session, "tell", tell)
            await cross()
            assert [each.grpc_frames for each in sessions(*both)] == before
            assert told and "description" not in told


async def test_a_withdrawn_value_that_had_travelled_ahead_is_known_to_be_unused(through):
    async with ends(through) as (a, b, _):
        async with a.sender("c", to="b") as sender, b.receiver("c", src="a") as receiver:
            await asyncio.gather(sender.send(0, mode="lend"), receiver.recv())
            with pytest.raises(tx.DeadlineExceededError) as failure:
                await sender.send(1, mode="lend", timeout=0.05)
            assert "cannot be known" not in str(failure.value)
            await sender.send(2)
            assert await receiver.recv() == 2


async def test_a_stalled_receiver_holds_up_its_sender_and_no_other_channel(through):
    async with ends(through, memory="24MiB", transports=["tcp"]) as (a, b, both):
        async with a.sender("c", to="b") as sender, b.receiver("c", src="a") as receiver:
            await on_wires(*both[1:])
            for seed in range(23):
                await sender.send(noise(MIB, seed))
            with pytest.raises(tx.DeadlineExceededError):
                await sender.send(noise(2 * MIB), timeout=0.05)
            async with a.sender("d", to="b") as other, b.receiver("d", src="a") as its:
                await other.send(noise(MIB, 99))
                assert_same(await its.recv(), noise(MIB, 99))
            for seed in range(23):
                assert_same(await receiver.recv(), noise(MIB, seed))


async def test_one_sender_feeds_several_receivers():
    async with workers("a", "b") as (a, b):
        async with a.sender("c", to=["a", "b"]) as sender:
            await sender.send(noise())
        for node in (a, b):
            async with node.receiver("c", src="a") as receiver:
                assert_same([value async for value in receiver], [noise()])


async def test_concurrent_receives_keep_their_order_and_closing_ends_them():
    async with workers("a", "b") as (a, b), a.sender("c", to="b") as sender:
        async with b.receiver("c", src="a") as receiver:
            calls = [asyncio.create_task(receiver.recv()) for _ in range(5)]
            for seed in range(3):
                await sender.send(noise(BULK if seed == 0 else 8, seed))
            assert [len(each) for each in await asyncio.gather(*calls[:3])] == [BULK, 8, 8]
        for call in [*calls[3:], receiver.recv()]:
            with pytest.raises(tx.FailedPreconditionError, match="closed"):
                await call
        with pytest.raises(tx.FailedPreconditionError, match="use `async with`"):
            await a.sender("d", to="b").send(1)


async def test_a_lost_sender_fails_every_receive_that_waits():
    async with workers("b") as (b,), b.receiver("c", src="a") as receiver:
        async with tx.Worker("a", peers={"b": b.address}) as a:
            calls = [asyncio.create_task(receiver.recv(timeout=5)) for _ in range(3)]
            await until_stat(a, "waiters", 1)
        for call in calls:
            with pytest.raises(tx.UnavailableError):
                await call


async def test_a_value_expires_though_it_has_travelled_ahead(through):
    async with ends(through) as (a, b, both), b.receiver("c", src="a") as receiver:
        await until_stat(both[0], "waiters", 1)
        for value, ttl in [(1, None), (noise(), 0.05), (3, None)]:
            await a.send("c", value, to="b", ttl=ttl)
        await until_stat(both[0], "buffered_bytes", 0)
        assert await receiver.recv() == 1
        with pytest.raises(tx.NotFoundError, match="its ttl ran out"):
            await receiver.recv()
        assert await receiver.recv() == 3


async def test_a_sender_that_is_later_than_connect_timeout_fails_only_a_call_that_waited():
    async with tx.Worker("b", connect_timeout=0.05) as b, b.receiver("c", src="a") as receiver:
        with pytest.raises(tx.UnavailableError, match="not reached"):
            await receiver.recv()
        async with b.receiver("d", src="a") as patient:
            await until_stat(b, "waiters", 0)
            async with tx.Worker("a", peers={"b": b.address}) as a:
                for name, end in (("c", receiver), ("d", patient)):
                    await a.send(name, name, to="b")
                    assert await end.recv() == name


async def test_a_tight_loop_lets_other_tasks_run():
    async def count_turns():
        nonlocal turns
        while True:
            turns += 1
            await asyncio.sleep(0)

    turns, counter = 0, asyncio.create_task(count_turns())
    async with workers("a") as (a,), a.sender("c", to="a") as sender:
        async with a.receiver("c", src="a") as receiver:
            for call in (lambda: sender.send(np.zeros(1)), receiver.recv):
                before = turns
                for _ in range(1000):
                    await call()
                assert turns - before >= 10
    counter.cancel()


async def test_a_daemon_that_loses_its_source_skips_none_of_its_clients_values():
    async with ends("clients") as (a, b, both):
        async with a.sender("c", to="b") as sender, b.receiver("c", src="a") as receiver:
            for number in range(20):
                await sender.send(number)
            await eventually(lambda: len(receiver._subscription.request.leases) == 20)
            request, heads = receiver._subscription.request, set()
            request.listener = listener = Listener()
            listener.on_change = listener.on_lease = lambda *_: heads.update(
                list(request.leases)[:1]
            )
            first = next(iter(request.leases))
            next(each for each in sessions(both[1]) if each.peer.name).close()
            await eventually(lambda: heads and len(request.leases) == 20)
            assert heads == {first}  # at no moment could a call have taken a later one
            assert [await receiver.recv() for _ in range(20)] == list(range(20))


async def test_a_handover_whose_claim_is_cut_off_is_offered_again(monkeypatch):
    def confirm_then_cut(offer, *, adopted):
        confirm(offer, adopted=adopted)
        monkeypatch.undo()
        offer._managers.session.close()

    confirm = Offer.confirm
    async with workers("a", "b") as (a, b), tx.connect(b.address) as client:
        async with a.sender("c", to="b") as sender, client.receiver("c", src="a") as receiver:
            for value in (noise(), "behind it"):
                await sender.send(value)
            await until_stat(a, "leases", 2)
            monkeypatch.setattr(Offer, "confirm", confirm_then_cut)
            assert_same([await receiver.recv(), await receiver.recv()], [noise(), "behind it"])


async def test_a_receive_that_failed_keeps_none_of_its_daemons_room():
    async with ends("clients", memory=BULK, transports=["tcp"]) as (a, b, both):
        async with b.receiver("c", src="a") as receiver:
            lending = asyncio.create_task(both[0].send("c", noise(), to="b", mode="lend"))
            with pytest.raises(tx.InvalidArgumentError):
                await receiver.recv(out=np.zeros(1))
            await a.send("other", noise(seed=1), to="b")
            assert_same(await b.recv("other", src="a"), noise(seed=1))
            assert_same(await receiver.recv(), noise())
            await lending


async def test_a_crash_is_told_before_a_quick_successors_values():
    source = """
        with tx.blocking.connect(argv[0]) as node, node.sender("c", to="a") as sender:
            sender.send("first"); input()
    """
    async with workers("a") as (a,), a.receiver("c", src="a") as receiver:
        with Program(source, a.address):
            assert await receiver.recv() == "first"
        await eventually(lambda: not sessions(a))
        async with a.sender("c", to="a") as sender:
            await sender.send("second")
        with pytest.raises(tx.UnavailableError):
            await receiver.recv()
        assert [value async for value in receiver] == ["second"]


async def test_closing_a_channel_does_not_wait_for_a_dead_daemon():
    async with tx.Worker("a") as a, tx.connect(a.address) as client:
        sender = await client.sender("c", to="b").__aenter__()
        await a.close()
        await eventually(lambda: not client._backend.daemon.connections)
        with within(1), pytest.raises(tx.UnavailableError):
            await sender.__aexit__(None)


async def test_a_sender_that_follows_a_failed_one_leaves_no_end_for_the_next_pair(through):
    async with ends(through) as (a, b, both):
        with pytest.raises(ValueError):
            async with a.sender("c", to="b"):
                raise ValueError
        for number in (1, 2):
            async with a.sender("c", to="b") as sender:
                await sender.send(number)
                async with b.receiver("c", src="a") as receiver:
                    if number == 1:
                        with pytest.raises(tx.AbortedError):
                            await receiver.recv()
                    assert await receiver.recv() == number
                await until_stat(both[0], "waiters", 0)


@pytest.mark.parametrize("on_channel", [True, False])
async def test_a_send_meets_a_request_that_came_while_its_caller_computed(on_channel):
    receiver = """
        async def main():
            async with tx.Worker("b", peers={"a": argv[0]}, transports=["shm"]) as node:
                async with node.receiver("warm", src="a") as warm:
                    await warm.recv()
                    await until_wire(node, "shm")
                print("on a wire")
                await asyncio.to_thread(input)
                async with node.receiver("channel", src="a") as channel:
                    call = channel.recv() if argv[1] == "True" else node.recv("name", src="a")
                    receiving = asyncio.ensure_future(call)
                    await asyncio.sleep(0.1)
                    print("asked")
                    print(await receiving)
        asyncio.run(main())
    """
    async with tx.Worker("a", transports=["shm"], linger=0) as a:
        with Program(receiver, a.address, on_channel) as b:
            async with a.sender("warm", to="b") as warm, a.sender("channel", to="b") as channel:
                await warm.send(0)
                await b.line()
                await until_wire(a, "shm")
                b.tell()
                assert b.read_line() == "asked"  # from here on, this loop does not turn
                await (channel.send("x") if on_channel else a.send("name", "x", to="b"))
                assert b.read_line() == "x"


async def test_unconfirmed_acks_give_the_garbage_collector_no_work(monkeypatch):
    monkeypatch.setattr("tensorex.transfer.acks.CONFIRM_SECONDS", 60)
    async with (
        workers("a", "b") as (a, b),
        a.sender("x", to="b") as sender,
        b.receiver("x", src="a") as receiver,
    ):
        tracked = []
        for _ in range(2):
            for _ in range(1000):
                await sender.send(np.zeros(1))
                await receiver.recv()
            gc.collect()
            tracked.append(len(gc.get_objects()))
    assert tracked[1] - tracked[0] < 500
