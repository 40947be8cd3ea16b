"""Sessions that are cut at random, and a wire whose path goes silent."""

import asyncio
import ctypes
import random
import socket
import struct
from contextlib import AsyncExitStack, suppress
from functools import partial

import pytest

import tensorex as tx
from tests.harness import BULK, Program, assert_same, eventually, noise, within, workers

pytestmark = pytest.mark.anyio
SO_ATTACH_FILTER, BPF_RET = 26, 6


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("way", ["name", "wildcard", "channel"])
async def test_cuts_and_timeouts_at_random_moments_lose_and_repeat_nothing(way, seed, monkeypatch):
    # Or the cuts would soon meet no wire.
    monkeypatch.setattr("tensorex.net.managers.RETRY_REFUSED_SECONDS", 0)
    dice = random.Random(seed)
    values = [noise(dice.choice([16, 200_000, BULK]), index) for index in range(40)]
    transports = [None, ["shm"], ["tcp"]][seed % 3]
    async with (
        workers("a", "b", transports=transports, memory="8MiB") as both,
        AsyncExitStack() as stack,
    ):
        enter = stack.enter_async_context
        clients = [await enter(tx.connect(each.address)) for each in both] if seed else []
        a, b = clients or both
        send = partial(a.send, "x", to="b")
        recv = partial(b.recv, "x", src="a:*" if way == "wildcard" else "a")
        if way == "channel":
            send = (await enter(a.sender("x", to="b"))).send
            recv = (await enter(b.receiver("x", src="a"))).recv

        def cut():
            links = [link for worker in both for link in worker._backend.sessions.connections]
            links += [link for client in clients for link in client._backend.daemon.connections]
            for link in dice.sample(links, min(len(links), dice.choice([1, 1, 2]))):
                link.session.close()

        async def send_all():
            for value in values:
                await send(value, mode=dice.choice(["copy", "copy", "lend"]))

        async def receive_one():
            while True:
                with suppress(tx.DeadlineExceededError):
                    return await recv(timeout=dice.choice([None, None, dice.uniform(0, 0.004)]))

        async def receive_all():
            for index, value in enumerate(values):
                if index % 3 == 0:
                    asyncio.get_running_loop().call_later(dice.uniform(0, 0.006), cut)
                assert_same(await receive_one(), value)

        await asyncio.gather(send_all(), receive_all())


def drop_everything_sent_to(sock):
    program = ctypes.create_string_buffer(struct.pack("HBBI", BPF_RET, 0, 0, 0))
    sock.setsockopt(
        socket.SOL_SOCKET, SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(program))
    )


async def test_a_silent_wire_is_replaced_but_one_whose_reader_is_busy_is_not():
    busy = """
        async def main():
            async with tx.Worker("busy", peers={"a": argv[0]}, transports=["tcp"]) as node:
                async with node.receiver("c", src="a") as receiver:
                    await receiver.recv(); await asyncio.sleep(0.5)
                    print("asleep"); input()
                    assert len([value async for value in receiver]) == 8
        asyncio.run(main())
    """
    async with workers("a", "b", transports=["tcp"]) as (a, b):
        with Program(busy, a.address) as program:
            async with a.sender("c", to="busy") as sender:
                await sender.send(0)
                assert await program.line() == "asleep"
                for seed in range(8):
                    await sender.send(noise(1 << 20, seed))
            (patient,) = [
                link.session
                for link in a._backend.sessions.connections
                if link.session.label == "busy"
            ]
            async with a.sender("c", to="b") as sender, b.receiver("c", src="a") as receiver:
                (link,) = b._backend.sessions.connections
                await eventually(lambda: link.session.reads_by == "tcp")
                drop_everything_sent_to(link.session.writer.wire._sock)
                with within(10):
                    await sender.send(noise(8))
                    assert_same(await receiver.recv(), noise(8))
            assert link.session.closed
            assert (patient.writes_by, patient.closed) == ("tcp", False)
            program.tell()
            await program.succeeds()
