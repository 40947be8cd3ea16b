"""A client's sends that return before its daemon has answered keep every guarantee."""

import asyncio
import signal
from contextlib import asynccontextmanager

import numpy as np
import pytest

import tensorex as tx
from tensorex.protocol.messages import CREDIT_BYTES
from tensorex_client import credit
from tensorex_server.rpc import clients
from tests.harness import Daemon, Program, eventually, until_stat, workers

pytestmark = pytest.mark.anyio


def value(number, nbytes=1024):
    return np.full(nbytes // 8, number)


async def send_until_on_credit(client, sender):
    """Returns how many values that took. The last of them is not yet confirmed."""
    for number in range(5000):
        await sender.send(value(number))
        if client._backend._credit._unconfirmed:
            return number + 1
    raise AssertionError("no send went on credit")


@asynccontextmanager
async def streaming(address):
    async with tx.connect(address) as client, client.sender("c", to="a") as sender:
        yield client, sender


async def numbers(node, count):
    async with node.receiver("c", src="a") as receiver:
        return [int((await receiver.recv(timeout=10))[0]) for _ in range(count)]


@pytest.fixture
def lasting(monkeypatch):
    """So that a test need not act within a twentieth of a second."""
    monkeypatch.setattr(credit, "CREDIT_SECONDS", 10)


async def test_what_was_sent_on_credit_outlives_its_client():
    source = """
        from tests.client.test_credit import *

        async def main():
            async with streaming(argv[0]) as (client, sender):
                count = await send_until_on_credit(client, sender)
                for number in range(count, count + 20):
                    await sender.send(value(number))
                print(count + 20)
                os.kill(os.getpid(), signal.SIGKILL)
        asyncio.run(main())
    """
    with Daemon("a") as daemon, Program(source, daemon.address) as program:
        count = int(await program.line())
        async with tx.connect(daemon.address) as client:
            assert await numbers(client, count) == list(range(count))


@pytest.mark.parametrize("is_read_first", [False, True], ids=["lost", "repeated"])
async def test_a_cut_neither_loses_nor_repeats_a_value_on_credit(lasting, is_read_first):
    async with workers("a") as (a,), streaming(a.address) as (client, sender):
        count = await send_until_on_credit(client, sender)
        (connection,) = a._backend.sessions.connections
        if is_read_first:
            connection.session.read_pending()
        assert len((await a.stats()).values) == count - (not is_read_first)
        connection.session.close()
        await sender.send(value(count))
        assert await numbers(a, count + 1) == list(range(count + 1))


async def test_a_daemon_that_is_closing_waits_for_values_on_credit(lasting, monkeypatch):
    monkeypatch.setattr(clients, "CREDIT_SECONDS", 0.5)
    async with tx.Worker("a") as a, tx.Worker("b", peers={"a": a.address}) as b:
        async with tx.connect(a.address, connect_timeout=0.1) as client:
            sender = await client.sender("c", to="b").__aenter__()
            count = await send_until_on_credit(client, sender)
            assert await numbers(b, count) == list(range(count))
            await until_stat(a, "buffered_bytes", 0)
            closing = asyncio.create_task(a.close())
            await asyncio.sleep(0.1)
            await sender.send(value(count))
            assert await numbers(b, 1) == [count]
            await closing


async def test_credit_never_takes_a_daemon_beyond_its_memory():
    memory = 4 * CREDIT_BYTES
    async with workers("a", memory=memory) as (a,), streaming(a.address) as (client, sender):
        sent, was_on_credit = 0, False
        with pytest.raises(tx.DeadlineExceededError):
            while True:
                await sender.send(value(sent), timeout=0.5)
                sent += 1
                was_on_credit |= bool(client._backend._credit._unconfirmed)
        assert was_on_credit
        assert (await a.stats()).buffered_bytes == 1024 * sent == memory
        assert await numbers(a, sent) == list(range(sent))


async def test_a_restarted_daemon_gets_no_value_again_and_flush_says_so(lasting):
    with Daemon("a") as daemon:
        async with tx.connect(daemon.address) as client:
            sender = await client.sender("c", to="a").__aenter__()
            await send_until_on_credit(client, sender)
            before = client.incarnation
            daemon.signal(signal.SIGKILL)
            daemon.wait()
            with Daemon("a", listen=daemon.address):
                await eventually(lambda: client.incarnation != before)
                assert not (await client.stats()).values
                with pytest.raises(tx.PeerRestartedError):
                    await client.flush()


async def test_nothing_overtakes_a_value_on_credit(lasting):
    async with workers("a") as (a,), streaming(a.address) as (client, sender):
        count = await send_until_on_credit(client, sender)
        await a.send("c", value(count), to="a")  # before the loop has read the client's
        assert await numbers(a, count + 1) == list(range(count + 1))


async def test_two_clients_that_take_turns_on_a_channel_keep_their_order():
    with Daemon("a") as daemon:
        async with (
            streaming(daemon.address) as (client, one),
            streaming(daemon.address) as (_, other),
        ):
            for number in range(400):
                await (one, other)[number // 25 % 2].send(value(number))
            assert await numbers(client, 400) == list(range(400))
