"""Timeouts, cancellations and cuts at random moments, on several keys at once."""

import asyncio
import random
from contextlib import AsyncExitStack, suppress

import numpy as np
import pytest

import tensorex as tx
from tests.harness import Daemon, assert_nothing_held, assert_same, free_address, noise
from tests.proxy import Proxy

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(180)]
VALUES, KEYS = 80, 4


def value_for(index):
    return {"index": index, "data": noise((8, 100_000, 2_000_000)[index % 3], index)}


async def send_all(node, name, dice):
    for index in range(VALUES):
        value, mode = value_for(index), dice.choice(["copy", "lend", "give"])
        if dice.random() < 0.3:
            pooled = await node.empty(value["data"].shape, np.uint8)
            pooled[...] = value["data"]
            value["data"] = pooled
        await node.send(name, value, to="b", mode=mode)
        if mode != "give":
            value["data"][...] = 0


async def receive_all(node, name, dice):
    kept = {}
    for index in range(VALUES):
        got = None
        while got is None:
            out = {"index": None, "data": np.zeros_like(value_for(index)["data"])}
            timeout = dice.choice([dice.uniform(0, 0.02), None])
            with suppress(tx.DeadlineExceededError):
                got = await node.recv(name, src="a", out=dice.choice([out, None]), timeout=timeout)
        assert_same(got, value_for(index))
        if dice.random() < 0.2:
            kept[index] = got
    assert_same(kept, {index: value_for(index) for index in kept})


@pytest.mark.parametrize("transports", ["shm,cma", "shm", "tcp"])
@pytest.mark.parametrize("receiver", ["worker", "client"])
async def test_every_value_arrives_once_in_order_and_intact(transports, receiver, caplog):
    dice = random.Random(1)
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        # Each advertises a port that nothing listens on, so that every way leads through a cable.
        flags = {"transports": transports, "advertise": free_address(), "memory": "6MiB"}
        daemons = [stack.enter_context(Daemon("a", listen=(address := free_address()), **flags))]
        cables = [await enter(Proxy(address)) for _ in range(2)]
        a, peers = await enter(tx.connect(cables[0].address)), {"a": cables[1].address}
        if receiver == "worker":
            b = await enter(tx.Worker("b", peers=peers, **flags))
        else:
            listen = free_address()
            daemons.append(stack.enter_context(Daemon("b", listen=listen, peers=peers, **flags)))
            cables.append(await enter(Proxy(listen)))
            b = await enter(tx.connect(cables[-1].address))
        ends = [(send_all, a), (receive_all, b)]
        work = asyncio.gather(
            *(run(node, f"k{k}", dice) for k in range(KEYS) for run, node in ends)
        )
        while not (await asyncio.wait([work], timeout=dice.uniform(0.05, 0.3)))[0]:
            dice.choice(cables).cut()
        await work
        await assert_nothing_held(a, b)
        assert not [daemon.stderr for daemon in daemons if "Traceback" in daemon.stderr]
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
