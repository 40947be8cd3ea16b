"""Channels, on every transport."""

import asyncio

import numpy as np
import pytest

import tensorex as tx
from tests import harness
from tests.harness import BULK, assert_same, noise

pytestmark = pytest.mark.anyio
PUSHED = 300_000  # bytes: beyond a record's content, but cargo on a wire that takes any


async def test_values_of_changing_sizes_and_shapes_arrive_in_order_then_the_end(pair):
    sizes = [8, 8, PUSHED, 0, BULK, 1000, PUSHED, 8]
    values = [noise(nbytes, seed) for seed, nbytes in enumerate(sizes)]
    values += [{"step": step, "x": noise(PUSHED, step), "y": noise(24, step)} for step in range(3)]
    values += [None, tx.DEAD]

    async def send():
        async with pair.a.sender("c", to="b") as sender:
            for index, value in enumerate(values):
                await sender.send(pair.place(value), mode=("copy", "lend", "give")[index % 3])

    async def receive():
        async with pair.b.receiver("c", src="a") as receiver:
            got = [await receiver.recv(**pair.medium.landing) for _ in values]
            assert [value async for value in receiver] == []
            return got

    assert_same(pair.fetch((await asyncio.gather(send(), receive()))[1]), values)


async def test_a_failed_call_on_a_channel_leaves_things_as_they_were(pair):
    async with pair.a.sender("c", to="b") as sender, pair.b.receiver("c", src="a") as receiver:
        with pytest.raises(tx.DeadlineExceededError, match="recv 'c' from a: timed out"):
            await receiver.recv(timeout=0.05)
        for nbytes in (8, PUSHED, BULK):
            withdrawn = pair.place(noise(nbytes, 1))
            with pytest.raises(tx.DeadlineExceededError) as failure:
                await sender.send(withdrawn, mode="lend", timeout=0.05)
            pair.medium.write(withdrawn, np.zeros(nbytes, np.uint8))
            if "cannot be known" in str(failure.value):  # only where the receiver answers slowly
                await asyncio.sleep(harness.patience() / 10)
            await sender.send(pair.place(noise(nbytes, 2)))
            with pytest.raises(tx.InvalidArgumentError, match="shape"):
                await receiver.recv(out=pair.place(np.zeros(3, np.uint8)))
            out = pair.place(np.zeros(nbytes, np.uint8))
            assert await receiver.recv(out=out) is out
            assert_same(pair.fetch(out), noise(nbytes, 2))
