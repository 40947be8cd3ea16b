"""Peers that are killed, frozen, busy, late or restarted."""

import asyncio
from collections import Counter

import numpy as np
import pytest

import tensorex as tx
from tensorex.transfer.inbound import RemoteLease
from tensorex_server.exchange.aborts import Aborts
from tests.harness import (
    BULK,
    Daemon,
    Program,
    assert_nothing_held,
    assert_same,
    eventually,
    free_address,
    noise,
    until_connected,
    until_stat,
    within,
    workers,
)
from tests.proxy import Proxy

pytestmark = pytest.mark.anyio


async def fail_as(kind, *calls):
    for outcome in await asyncio.gather(*calls, return_exceptions=True):
        assert isinstance(outcome, kind), repr(outcome)


async def pending_calls(node):
    """One of each call that waits on worker b. The node's memory must be BULK."""
    await node.send("held", noise(), to="b")
    calls = [
        node.recv("x", src="b"),
        node.recv("x", src="b"),
        node.flush(),
        node.send("waits for room", noise(), to="b"),
        node.send("lent", 1, to="b", mode="lend"),
    ]
    tasks = [asyncio.create_task(call) for call in calls]
    await until_stat(node, "waiters", 2)

    async def connected():
        return any(peer.name == "b" and peer.connected for peer in (await node.stats()).peers)

    await eventually(connected)
    return tasks


@pytest.mark.parametrize("through", ["worker", "client"])
async def test_a_killed_peer_fails_pending_calls_and_its_successor_gets_the_rest(through):
    async with workers("a", "c", memory=BULK) as (a, c), tx.connect(a.address) as client:
        node = a if through == "worker" else client
        with Daemon("b", peers={"a": a.address}) as b:
            calls = await pending_calls(node)
            bystander = asyncio.create_task(node.recv("x", src="c"))
            with within(1):
                b.kill()
                await fail_as(tx.UnavailableError, *calls)
        await c.send("x", "unharmed", to="a")
        assert await bystander == "unharmed"
        async with tx.Worker("b", peers={"a": a.address}) as successor:
            assert_same(await successor.recv("held", src="a"), noise())


async def test_frozen_and_cut_off_peers_are_dead_but_a_busy_one_is_not():
    busy = """
        async def main():
            async with tx.Worker("busy", peers={"a": argv[0]}) as node:
                await node.send("x", 0, to="a", mode="lend")
                time.sleep(11)
                await node.send("x", "awake", to="a")
        asyncio.run(main())
    """
    async with workers("a", memory=BULK) as (a,), Proxy(a.address) as cable:
        with Daemon("b", peers={"a": a.address}) as b, Program(busy, a.address):
            calls = await pending_calls(a)
            async with tx.Worker("far", peers={"a": cable.address}) as far:
                calls.append(asyncio.create_task(far.recv("x", src="a")))
                await a.recv("x", src="busy")
                patient = asyncio.create_task(a.recv("x", src="busy"))
                with within(10):
                    b.freeze()
                    cable.silent = True
                    await fail_as(tx.UnavailableError, *calls)
            assert await patient == "awake"
            b.thaw()
            async with tx.connect(b.address) as thawed:
                assert_same(await thawed.recv("held", src="a"), noise())


async def test_a_killed_daemon_fails_its_clients_who_then_reach_its_successor():
    with Daemon("a") as first:
        async with tx.connect(first.address) as client:
            old, waiting = client.incarnation, asyncio.create_task(client.recv("x", src="a"))
            await until_stat(client, "waiters", 1)
            with within(1):
                first.kill()
                await fail_as(tx.UnavailableError, waiting)
            with Daemon("a", listen=first.address):
                await client.send("x", noise(), to="a")
                assert_same(await client.recv("x", src="a"), noise())
                assert client.incarnation != old


async def test_a_quick_restart_is_seen():
    address = free_address()
    async with tx.Worker("b", peers={"a": address}) as b:
        async with tx.Worker("a", listen=address) as a:
            waiting = asyncio.create_task(b.recv("x", src="a"))
            await until_stat(a, "waiters", 1)
        async with tx.Worker("a", listen=address, peers={"b": b.address}) as a:
            await a.send("x", "new", to="b")
            await fail_as(tx.PeerRestartedError, waiting)
            assert await b.recv("x", src="a") == "new"


async def test_a_call_made_after_a_restart_but_before_the_news_reaches_the_new_worker():
    with Daemon("a") as first:
        async with tx.connect(first.address) as client:
            first.kill()
            with Daemon("a", listen=first.address):  # the loop has not run since the kill
                assert (await client.stats()).waiters == 0


@pytest.mark.parametrize("transport", ["shm", "cma", "tcp", "grpc"])
async def test_a_sender_killed_in_mid_transfer(transport):
    sender = """
        with tx.blocking.Worker("a", peers={"b": argv[0]}, transports=[argv[1]]) as node:
            node.send("x", np.ones(1 << 29, np.uint8), to="b", mode="lend")
    """
    async with workers("b", transports=[transport]) as (b,):
        with Program(sender, b.address, transport) as program:
            out = np.zeros(1 << 29, np.uint8)
            receiving = asyncio.create_task(b.recv("x", src="a", out=out))
            await eventually(lambda: out[0])
            program.freeze()
            assert not receiving.done()
            program.kill()
            await fail_as(tx.UnavailableError, receiving)


@pytest.mark.parametrize("transport", ["shm", "cma", "tcp", "grpc"])
@pytest.mark.parametrize("through", ["Worker", "connect"])
async def test_a_receiver_killed_in_mid_transfer_leaves_the_value(transport, through):
    receiver = """
        import threading
        out = np.zeros(1 << 26, np.uint8)
        def die():
            while not out[0]:
                pass
            os.kill(os.getpid(), 9)
        if argv[2] == "Worker":
            node = tx.blocking.Worker("a2", peers={"a": argv[0]}, transports=[argv[1]])
        else:
            node = tx.blocking.connect(argv[0], transports=[argv[1]])
        threading.Thread(target=die).start()
        node.recv("x", src="a", out=out)
    """
    sent, name = noise(1 << 26) | 1, "a2" if through == "Worker" else "a"
    async with workers("a") as (a,):
        await a.send("x", sent, to=name)
        with Program(receiver, a.address, transport, through) as program:
            assert await asyncio.to_thread(program.wait) == -9
        await until_stat(a, "leases", 0)
        heir = tx.Worker(name, peers={"a": a.address}) if name == "a2" else tx.connect(a.address)
        async with heir:
            assert_same(await heir.recv("x", src="a"), sent)


@pytest.mark.parametrize("receiver", ["worker", "holder's client", "peer's client"])
async def test_a_ttl_frees_a_handover_whose_receiver_died_after_its_claim(receiver):
    source = """
        import socket
        from tests.raw import messages_on_wire

        def send_then_die_if_it_claims(sock, data, *rest):
            sent = send(sock, data, *rest)
            wired.set()
            if any(each.claim.adopted for each in messages_on_wire(bytes(data))):
                time.sleep(0.1)  # the holder grants it meanwhile
                os.kill(os.getpid(), 9)
            return sent

        async def main():
            embedded = argv[1] == "worker"
            node = tx.Worker("b", peers={"a": argv[0]}) if embedded else tx.connect(argv[0])
            async with node, node.receiver("c", src="a"):  # a channel asks for a wire
                while not wired.is_set():
                    await node.abort("idle", "only to say something")
                    await asyncio.sleep(0.005)
                print("ready")
                await node.recv("x", src="a", step=1)

        send, socket.socket.send = socket.socket.send, send_then_die_if_it_claims
        wired = asyncio.Event()
        asyncio.run(main())
    """
    async with workers(*("ab" if receiver == "peer's client" else "a")) as started:
        with Program(source, started[-1].address, receiver) as program:
            assert await program.line() == "ready"
            to = "a" if receiver == "holder's client" else "b"
            await started[0].send("x", noise(), to=to, step=1, ttl=0.5)
            assert await asyncio.to_thread(program.wait) == -9, program.stderr
        freeing = asyncio.create_task(assert_nothing_held(*started))
        await asyncio.wait([freeing], timeout=3)
        assert not freeing.cancel(), f"it is still held: {(await started[0].stats()).values}"


async def test_start_order_does_not_matter_and_one_side_need_know_the_other():
    address = free_address()
    connecting = asyncio.create_task(tx.connect(address).start())
    async with tx.Worker("b") as b:
        receiving = asyncio.create_task(b.recv("x", src="a"))
        await asyncio.sleep(0.1)
        async with tx.Worker("a", listen=address), await connecting as client:
            await client.send("x", noise(), to="b")
            await client.add_peer("b", b.address)
            assert_same(await receiving, noise())


async def test_a_taken_name_is_refused():
    async with workers("a", "b") as (a, b):
        for name in ("b:0", "a"):
            with pytest.raises(tx.FailedPreconditionError, match="is taken"):
                await tx.Worker(name, peers={"a": a.address} if name != "a" else {"b": b.address})
        await a.send("x", 1, to="b")
        assert await b.recv("x", src="a") == 1


async def test_an_abort_reaches_workers_that_are_far_or_late():
    async with workers("a", "b") as (a, b), tx.Worker("c", peers={"b": b.address}) as c:
        await a.abort(0, "stop\x1b[2J")
        async with tx.Worker("d", peers={"c": c.address}) as d:
            for node in (c, d):
                with pytest.raises(tx.AbortedError, match=r"stop\\x1b"):
                    await node.recv("x", src=node.name, step=0)


@pytest.fixture
def heard(monkeypatch):
    """Counts the abort messages that each worker gets from its peers."""

    def count(aborts, *message):
        counts[str(aborts._peers._own)] += 1
        return hear(aborts, *message)

    counts, hear = Counter(), Aborts.hear
    monkeypatch.setattr(Aborts, "hear", count)
    return counts


async def until_aborted(node, *steps):
    for step in steps:
        with pytest.raises(tx.AbortedError):
            await node.recv("x", src=node.name, step=step, timeout=3)
    await asyncio.sleep(0.2)  # for any message too many


async def test_an_abort_costs_one_message_for_each_other_worker_of_a_mesh(heard):
    async with workers("a", "b", "c", "d") as mesh:
        await until_connected(*mesh, peers=3)
        await mesh[0].abort(0, "stop")
        await asyncio.gather(*(until_aborted(each, 0) for each in mesh))
        assert heard == {"b": 1, "c": 1, "d": 1}


async def test_a_worker_that_joins_a_mesh_does_not_pass_old_aborts_back_into_it(heard):
    steps = range(20)
    async with workers("a", "b", "c") as mesh:
        await until_connected(*mesh, peers=2)
        for step in steps:
            await mesh[0].abort(step, "stop")
        await asyncio.gather(*(until_aborted(each, *steps) for each in mesh))
        heard.clear()
        async with tx.Worker("d", peers={each.name: each.address for each in mesh}) as d:
            await until_connected(*mesh, d, peers=3)
            await until_aborted(d, *steps)
        assert heard.pop("d") <= len(mesh) * len(steps)
        assert not heard


async def test_a_reconnect_replays_only_the_aborts_that_its_worker_has_not_had(heard):
    async def reconnect():
        heard.clear()
        before = cable.connections
        cable.cut()
        await eventually(lambda: cable.connections > before)
        await asyncio.gather(a.send("x", 1, to="b", mode="lend"), b.recv("x", src="a"))
        await until_aborted(b, *steps)

    steps = range(20)
    async with workers("a") as (a,), Proxy(a.address) as cable:
        for step in steps:
            await a.abort(step, "stop")
        settings = {"peers": {"a": cable.address}, "transports": ["grpc"]}
        async with tx.Worker("b", advertise=free_address(), **settings) as b:
            await until_aborted(b, *steps)
            await reconnect()
            assert heard["b"] == 0
            await reconnect()
            assert not heard

            cable.silent = True
            aborting = asyncio.create_task(a.abort("swallowed", "stop"))
            await asyncio.sleep(0.05)
            await reconnect()
            await asyncio.gather(aborting, until_aborted(b, "swallowed"))
        async with tx.Worker("b", **settings) as successor:
            await until_aborted(successor, *steps)


async def test_an_abort_crosses_a_chain_of_workers():
    async with workers("a", "b") as (a, b), tx.Worker("c", peers={"b": b.address}) as c:
        await until_connected(b, peers=2)
        await a.abort(0, "stop")
        await until_aborted(c, 0)


async def test_an_abort_goes_round_a_link_that_is_silently_broken():
    # With gRPC alone, no wire goes past the proxy.
    async with workers("a", "b", transports=["grpc"]) as (a, b), Proxy(a.address) as cable:
        peers = {"a": cable.address, "b": b.address}
        async with tx.Worker("c", peers=peers, advertise=free_address()) as c:
            await until_connected(a, b, c, peers=2)
            cable.silent = True
            aborting = asyncio.create_task(a.abort(0, "stop"))
            with pytest.raises(tx.AbortedError):  # sooner than keep-alive finds the break
                await c.recv("x", src="c", step=0, timeout=4)
            cable.cut()
            await aborting


async def test_an_abort_outlives_a_worker_that_had_yet_to_find_a_peer_cut_off():
    async with workers("c", "b", transports=["grpc"]) as (c, b), Proxy(c.address) as cable:
        peers = {"b": b.address, "c": cable.address}
        async with tx.Worker("a", peers=peers, advertise=free_address()) as a:
            await until_connected(a, b, c, peers=2)
            cable.silent = True
            aborting = asyncio.create_task(a.abort(0, "stop"))
            await until_aborted(b, 0)
            aborting.cancel()
            await asyncio.wait([aborting])
        await until_aborted(c, 0)


async def test_close_flushes_then_logs_what_it_drops(caplog):
    async with workers("b") as (b,):
        a = await tx.Worker("a", peers={"b": b.address}, linger=1)
        await a.send("taken", noise(), to="b")
        await a.send("left\n", noise(), to="b")
        closing = asyncio.create_task(a.close())
        assert_same(await b.recv("taken", src="a"), noise())
        await closing
    assert [message for message in caplog.messages if "dropping" in message] == [
        r"dropping 'left\n' for b (step None, 3 MiB), undelivered"
    ]


async def test_a_cancelled_close_still_stops():
    a = await tx.Worker("a", linger=1000)
    await a.send("x", 1, to="nobody")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(a.close(), 0.05)
    async with tx.Worker("a", listen=a.address) as again:
        await assert_nothing_held(again)


@pytest.mark.parametrize("nbytes", [8, BULK])
async def test_a_receiver_that_blocks_its_loop_has_already_acknowledged(nbytes):
    receiver = """
        async def main():
            async with tx.Worker("b", peers={"a": argv[0]}) as node:
                for _ in range(20):
                    await asyncio.gather(node.recv("x", src="a"), node.recv("y", src="a"))
                    input()
                    await node.recv("z", src="a")
                    input()
        asyncio.run(main())
    """
    async with workers("a") as (a,):
        with Program(receiver, a.address) as program:
            for names in ["xy", "z"] * 20:
                await asyncio.gather(
                    *(a.send(n, noise(nbytes), to="b", mode="lend") for n in names)
                )
                program.tell()
            await program.succeeds()


@pytest.mark.parametrize("transport", ["shm", "grpc"])
async def test_each_of_many_pending_recvs_has_acknowledged_when_it_returns(transport):
    receiver = """
        async def take(node, name, returned, count):
            await node.recv(name, src="a")
            returned.append(name)
            if len(returned) == count:
                print(*returned)
                input()  # as a barrier would, it blocks the loop until those lends have returned

        async def main():
            async with tx.Worker("b", peers={"a": argv[0]}, transports=[argv[1]]) as node:
                async with node.receiver("c", src="a"):  # a channel asks for a wire
                    await until_wire(node, argv[1])
                for count in range(1, 13):
                    returned = []
                    calls = [take(node, f"x{index}", returned, count) for index in range(12)]
                    taking = asyncio.gather(*calls)
                    await node.recv("all are pending", src="a")
                    await asyncio.sleep(0.01)
                    print("blocked")
                    input()
                    await taking
        asyncio.run(main())
    """
    names = [f"x{index}" for index in range(12)]
    async with workers("a", transports=[transport]) as (a,):
        with Program(receiver, a.address, transport) as program:
            for _ in names:  # each round blocks after one more has returned
                await until_stat(a, "waiters", 13)
                await a.send("all are pending", None, to="b")
                assert await program.line() == "blocked"
                lends = {n: asyncio.create_task(a.send(n, 1, to="b", mode="lend")) for n in names}
                await asyncio.sleep(0.02)  # so that the values arrive together
                program.tell()
                returned = (await program.line()).split()
                await asyncio.wait([lends[name] for name in returned], timeout=2)
                assert not [name for name in returned if not lends[name].done()]
                program.tell()
                await asyncio.gather(*lends.values())
            await program.succeeds()


async def test_no_recv_returns_while_its_acknowledgement_is_behind_the_switch_to_a_wire():
    async with workers("a", "b") as (a, b):
        (link,) = await eventually(lambda: list(b._backend.sessions.connections))
        session, receiving = link.session, asyncio.create_task(b.recv("x", src="a"))
        await until_stat(a, "waiters", 1)
        session.accept_wire(
            "shm", await link.managers["shm"].open_wire(), b._backend.endpoint.poller
        )
        session.grpc._idle.clear()  # as while gRPC has not finished a write
        session.switch()
        await a.send("x", 1, to="b")
        assert not (await asyncio.wait([receiving], timeout=0.2))[0]
        session.grpc._idle.set()
        assert await receiving == 1


async def test_sends_that_queue_on_one_name_do_not_hang_on_a_dead_receiver():
    async with workers("a", memory=2 * BULK) as (a,):
        with Daemon("b", peers={"a": a.address}) as b:
            await eventually(
                a._backend.exchange.peers.connected
            )  # or the sends would wait for it to come
            sends = [asyncio.create_task(a.send("x", noise(), to="b")) for _ in range(4)]
            await asyncio.gather(*sends[:2])
            with within(1):
                b.kill()
                await fail_as(tx.UnavailableError, *sends[2:])
        await a.cleanup(None)


async def test_flush_does_not_vouch_for_what_a_killed_daemon_held():
    with Daemon("a") as first:
        async with tx.connect(first.address) as client:
            await client.send("x", 1, to="b")
            first.kill()
            with Daemon("a", listen=first.address):
                await fail_as(tx.PeerRestartedError, client.flush())
                await client.flush()


async def test_a_worker_that_is_never_closed_logs_what_it_drops():
    source = """
        async def main():
            await (await tx.Worker("a")).send("x", 1, to="b")
        asyncio.run(main())
    """
    with Program(source) as program:
        await program.succeeds()
        assert "dropping 'x' for b" in program.stderr


async def test_a_clients_lend_fails_if_its_receiver_goes_while_the_daemon_reads_it(monkeypatch):
    async with workers("a") as (a,), tx.connect(a.address) as client:
        b, claim = await tx.Worker("b", peers={"a": a.address}), RemoteLease.claim
        await a.send("hello", 0, to="b")
        await b.recv("hello", src="a")

        async def is_gone():
            return not (await a.stats()).peers[0].connected

        async def close_then_claim(pull):
            await b.close()
            await eventually(is_gone)
            await claim(pull)

        monkeypatch.setattr(RemoteLease, "claim", close_then_claim)
        with pytest.raises(tx.UnavailableError, match="was lost"):
            await client.send("x", noise(), to="b", mode="lend", timeout=10)


async def test_a_client_that_froze_hears_why_its_lend_ended():
    source = """
        async def main():
            async with tx.connect(argv[0]) as client:
                print("connected")
                try:
                    await client.send("x", noise(), to="a", mode="lend")
                except tx.UnavailableError as error:
                    print(error)
        asyncio.run(main())
    """

    async def is_held():
        return (await a.stats()).values

    async with workers("a") as (a,):
        with Program(source, a.address) as client:
            await client.line()
            await eventually(is_held)
            client.freeze()
            await until_stat(a, "buffered_bytes", 0)
            client.thaw()
            assert "froze or was cut off" in await client.line()


async def test_old_aborts_are_passed_on_without_a_task_for_each():
    """Each such task had a deadline, and missing it made every worker tell every other."""
    steps, most_tasks = 2000, 0

    async def has_heard(node):
        nonlocal most_tasks
        most_tasks = max(most_tasks, len(asyncio.all_tasks()))
        return len(node._backend.exchange.aborts._aborts) == steps

    async with workers("a") as (a,), workers("b", "c") as (b, c):
        await until_connected(b, c, peers=1)
        for step in range(steps):
            await a.abort(step, "long ago")
        await b.add_peer("a", a.address)
        await eventually(lambda: has_heard(c))
        assert most_tasks < 100
        with pytest.raises(tx.AbortedError, match="long ago"):
            await c.recv("x", src="b", step=steps - 1)
