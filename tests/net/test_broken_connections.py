"""While both ends live, a broken connection neither loses a value nor repeats one."""

import asyncio
import errno
import os
import random
import socket
from contextlib import AsyncExitStack

import pytest

import tensorex as tx
from tensorex.net.session import Session
from tensorex.transfer.offers import Offer
from tensorex_server.rpc.served_requests import GRACE_SECONDS
from tests.harness import (
    BULK,
    Program,
    assert_nothing_held,
    assert_same,
    eventually,
    free_address,
    noise,
    until_stat,
    until_wire,
    workers,
)
from tests.proxy import Proxy

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("transport", ["shm", "cma", "tcp", "grpc"])
@pytest.mark.parametrize("through", ["workers", "clients"])
async def test_a_stream_of_values_survives_many_cuts(transport, through):
    values = [noise(200_000 if seed % 2 else 16, seed) for seed in range(120)]
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        a = await enter(tx.Worker("a", transports=[transport], memory="1MiB", linger=0))
        b = await enter(tx.Worker("b", transports=[transport]))
        cables = [await enter(Proxy(a.address)), await enter(Proxy(b.address))]
        await a.add_peer("b", cables[1].address)
        await b.add_peer("a", cables[0].address)
        sender, receiver = a, b
        if through == "clients":
            cables += [await enter(Proxy(a.address)), await enter(Proxy(b.address))]
            sender, receiver = [await enter(tx.connect(each.address)) for each in cables[2:]]
        dice, loop = random.Random(0), asyncio.get_running_loop()

        def cut():
            for cable in dice.choice([cables[:2], cables[-2:-1], cables[-1:], cables]):
                cable.cut()

        async def send():
            for index, value in enumerate(values):
                await sender.send("x", value, to="b", mode="copy" if index % 5 else "lend")

        async def receive():
            for index, value in enumerate(values):
                if index % 6 == 0:
                    loop.call_later(dice.uniform(0, 0.006), cut)
                assert_same(await receiver.recv("x", src="a"), value)

        await asyncio.gather(send(), receive())
        await assert_nothing_held(a, b)
        assert sum(cable.connections for cable in cables) > 2 * len(cables)


@pytest.mark.parametrize("through", ["worker", "client"])
async def test_a_lost_acknowledgement_repeats_nothing(through):
    async with workers("a") as (a,), Proxy(a.address) as cable:
        embedded = through == "worker"
        node = tx.Worker("b", peers={"a": cable.address}) if embedded else tx.connect(cable.address)
        async with node:
            receiving = asyncio.create_task(node.recv("x", src="a"))
            await until_stat(a, "waiters", 1)
            cable.deaf = True
            for value in ("first", "second"):
                await a.send("x", value, to=node.name)
            assert await receiving == "first"
            assert (await a.stats()).leases == 1
            cable.cut()
            assert await node.recv("x", src="a") == "second"


async def test_a_value_that_two_cuts_revoke_from_a_slow_client_is_not_repeated():
    async with (
        workers("a") as (a,),
        Proxy(a.address) as cable,
        tx.Worker("b", peers={"a": cable.address}) as b,
        tx.connect(b.address, transports=["grpc"]) as client,
    ):
        receiving = asyncio.create_task(client.recv("x", src="a"))
        await until_stat(a, "waiters", 1)
        session, unread = client._backend.daemon.connections[0].session, []
        session.on_frame = lambda *frame: unread.append(frame)
        for value in ("first", "second"):
            await a.send("x", value, to="b")

        def offers():
            return sum(b"first" in frame for frame, _ in unread)

        await eventually(lambda: offers() == 1)
        cable.cut()
        await eventually(lambda: offers() == 2)
        before_second_cut = len(unread)
        cable.cut()
        cable.silent = True
        await eventually(lambda: len(unread) > before_second_cut)
        for frame in unread[:before_second_cut]:
            Session.on_frame(session, *frame)
        assert await receiving == "first"
        del session.on_frame
        for frame in unread[before_second_cut:]:
            session.on_frame(*frame)
        await client.stats()  # so the daemon has handled the ack
        cable.cut()
        assert await client.recv("x", src="a") == "second"


@pytest.mark.parametrize("transport", ["shm", "tcp"])
async def test_a_write_that_fails_loses_and_repeats_nothing(monkeypatch, transport):
    def fail_once(sock, data, *rest):
        if not failed and values[1].tobytes() in data:
            failed.append(sock)
            raise OSError(errno.ENOBUFS, os.strerror(errno.ENOBUFS))
        return send(sock, data, *rest)

    values, failed, send = [noise(64, seed) for seed in range(4)], [], socket.socket.send
    monkeypatch.setattr(socket.socket, "send", fail_once)
    async with workers("a", "b", transports=[transport]) as (a, b):
        async with b.receiver("c", src="a") as receiver:
            async with a.sender("c", to="b") as sender:
                await asyncio.gather(until_wire(a, transport), until_wire(b, transport))
                for value in values:
                    await sender.send(value)
                    await asyncio.sleep(0.01)  # each in a write of its own
            got = [value async for value in receiver]
        assert failed
        seeds = {value.tobytes(): seed for seed, value in enumerate(values)}
        assert [seeds[value.tobytes()] for value in got] == [0, 1, 2, 3]


async def test_work_whose_acknowledgement_is_late_through_a_daemon_goes_to_no_other_task():
    async with workers("a", "w:2") as (a, other), Proxy(a.address) as far:
        listen, peers = free_address(), {"a": far.address}
        daemon = tx.Worker("w:1", listen=listen, peers=peers, advertise=free_address())
        async with daemon, Proxy(listen) as near, tx.connect(near.address) as client:
            first = asyncio.create_task(client.recv("x", src="a"))
            await until_stat(a, "waiters", 1)
            second = asyncio.create_task(other.recv("x", src="a"))
            await until_stat(a, "waiters", 2)
            near.deaf = True
            await a.send("x", "first", to="w:*")
            assert await first == "first"
            far.cut()
            await asyncio.sleep(1.5 * GRACE_SECONDS)
            near.cut()
            await a.flush()
            await a.send("x", "second", to="w:*")
            assert await second == "second"


async def test_a_lend_whose_acknowledgement_is_missing_says_so():
    async with workers("a") as (a,), Proxy(a.address) as cable:
        async with tx.Worker("b", peers={"a": cable.address}) as b:
            receiving = asyncio.create_task(b.recv("x", src="a"))
            await until_stat(a, "waiters", 1)
            cable.deaf = True
            with pytest.raises(tx.DeadlineExceededError, match="cannot be known"):
                await a.send("x", 1, to="b", mode="lend", timeout=0.2)
            assert await receiving == 1
            cable.cut()


async def test_a_result_that_was_handed_over_survives_the_cut_of_its_connection():
    async with workers("a") as (a,), Proxy(a.address) as cable:
        program_source = """
            with tx.blocking.connect(argv[0]) as node:
                result = node.recv("x", src="a")
                print("received"); input()
                assert_same(result, noise())
        """
        await a.send("x", noise(), to="a")
        with Program(program_source, cable.address) as program:
            assert await program.line() == "received"
            await a.flush()
            cable.cut()
            await eventually(lambda: cable.connections > 1)
            for _ in range(3):
                await a.send("x", noise(BULK, 1), to="a")
                await a.recv("x", src="a")
            program.tell()
            await program.succeeds()


@pytest.mark.parametrize("returns", [True, False], ids=["receiver returns", "successor asks"])
async def test_a_long_outage_just_after_a_handover_was_claimed(monkeypatch, returns):
    def claim_then_cut(export, *, adopted):
        claim(export, adopted=adopted)
        monkeypatch.undo()
        cable.cut()
        cable.silent = True

    claim = Offer.confirm
    async with workers("a") as (a,), Proxy(a.address) as cable, tx.connect(cable.address) as client:
        for seed in range(2):
            await a.send("x", noise(seed=seed), to="a")
        monkeypatch.setattr(Offer, "confirm", claim_then_cut)
        with pytest.raises(tx.UnavailableError):
            await client.recv("x", src="a")
        await asyncio.sleep(GRACE_SECONDS)
        if returns:
            cable.cut()
            assert_same(await client.recv("x", src="a"), noise(seed=0))
        # To a successor it is consumed: the first receiver may be writing to that memory.
        assert_same(await a.recv("x", src="a"), noise(seed=1))
        cable.cut()


async def test_a_clients_concurrent_receives_keep_their_order_across_cuts():
    values = [noise(seed=seed) for seed in range(4)]
    async with workers("a", transports=["tcp"]) as (a,), Proxy(a.address) as cable:
        async with tx.connect(cable.address) as client:
            for delay in range(8):
                for value in values:
                    await a.send("x", value, to="a")
                receiving = asyncio.gather(*(client.recv("x", src="a") for _ in values))
                await asyncio.sleep(delay / 500)
                cable.cut()
                assert_same(await receiving, values)


async def test_a_client_that_is_cut_off_while_its_daemon_claims_a_handover_loses_nothing(
    monkeypatch,
):
    def vouch_then_cut(export, *, adopted):
        vouch(export, adopted=adopted)
        monkeypatch.undo()
        next(
            link for link in b._backend.sessions.connections if not link.session.peer_is_worker
        ).session.close()

    vouch = Offer.confirm
    async with workers("a", "b") as (a, b), tx.connect(b.address) as client:
        for value in (noise(), "next"):
            await a.send("x", value, to="b")
        monkeypatch.setattr(Offer, "confirm", vouch_then_cut)
        assert_same([await client.recv("x", src="a") for _ in range(2)], [noise(), "next"])
