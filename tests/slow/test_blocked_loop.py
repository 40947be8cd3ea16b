"""An event loop that is blocked in mid-transfer, for longer than it takes to notice a dead peer."""

import asyncio
import ctypes
import itertools
import json
import time
from contextlib import AsyncExitStack

import numpy as np
import pytest

import tensorex as tx
from tests.harness import BULK, Program, assert_same, eventually, noise

pytestmark = pytest.mark.anyio

SECONDS = 11
BLOCKERS = {"sleep": time.sleep, "a C call that holds the GIL": ctypes.PyDLL(None).sleep}
# A cold pair has yet to try its transport, so the block meets the handshakes too.
PAIRS = list(itertools.product(["shm", "cma", "tcp", "grpc"], ["warm", "cold"]))
VALUE = noise(3 * BULK) | 1


class End:
    """One end of a transfer by name, on a channel and by `fetch`, on every pair of workers."""

    async def start(self, stack, name, peer, addresses):
        self.nodes, self.channels = [], []
        for (transport, _), address in zip(PAIRS, addresses, strict=True):
            peers = {peer: address} if address else {}
            node = tx.Worker(name, peers=peers, transports=[transport])
            self.nodes.append(await stack.enter_async_context(node))
            self.channels.append(await stack.enter_async_context(self.channel(node)))

    async def warm_up(self):
        await asyncio.gather(
            *(
                self.warm(node)
                for node, pair in zip(self.nodes, PAIRS, strict=True)
                if "warm" in pair
            )
        )

    async def note_links(self):
        await eventually(lambda: all(self._links()))
        self.links = self._links()

    def _links(self):
        return [list(node._backend.sessions.connections) for node in self.nodes]

    def assert_unharmed(self):
        assert self._links() == self.links
        for (link,), (transport, _) in zip(self.links, PAIRS, strict=True):
            assert transport not in link.inbound.reader.refused


class Holder(End):
    def channel(self, node):
        return node.sender("c", to="reader")

    async def warm(self, node):
        await node.send("warm", VALUE, to="reader", mode="lend")

    async def transfer(self, block):
        for node in self.nodes:
            await eventually(lambda node=node: self._is_asked(node))
        calls = [node.send("k", VALUE, to="reader", mode="lend") for node in self.nodes]
        calls += [channel.send(VALUE, mode="lend") for channel in self.channels]
        lending = asyncio.gather(*calls)
        for node in self.nodes:
            await node.publish("v", VALUE, version=1, mode="give")
        if block:
            while not (await self.nodes[-1].stats()).leases:
                await asyncio.sleep(0)
            assert not lending.done()
            block(SECONDS)
        await lending
        for node in self.nodes:
            await node.recv("done", src="reader")
        self.assert_unharmed()

    async def _is_asked(self, node):
        return (await node.stats()).waiters >= 2


class Reader(End):
    def channel(self, node):
        return node.receiver("c", src="holder")

    async def warm(self, node):
        await node.recv("warm", src="holder")

    async def transfer(self, block):
        outs = np.zeros((len(PAIRS), 3, VALUE.size), np.uint8)
        calls = []
        for node, channel, out in zip(self.nodes, self.channels, outs, strict=True):
            calls += node.recv("k", src="holder", out=out[0]), channel.recv(out=out[1])
            calls.append(node.fetch("v", src="holder", out=out[2]))
        reading = asyncio.gather(*calls)
        if block:
            while not outs[:, :, 0].any():
                await asyncio.sleep(0.001)
            assert not outs[:, :, -1].all()
            block(SECONDS)
        await reading
        for out in outs.reshape(-1, VALUE.size):
            assert_same(out, VALUE)
        self.assert_unharmed()
        for node in self.nodes:
            await node.send("done", None, to="holder", mode="lend")
        for channel in self.channels:
            assert [value async for value in channel] == []


SIDES = {"holder": (Holder, "reader"), "reader": (Reader, "holder")}


async def take_part(name, blocker=None, addresses=None, on_start=None):
    kind, peer = SIDES[name]
    async with AsyncExitStack() as stack:
        await (end := kind()).start(stack, name, peer, addresses or [None] * len(PAIRS))
        if on_start:
            on_start([node.address for node in end.nodes])
        await end.warm_up()
        await end.note_links()
        await end.transfer(BLOCKERS.get(blocker))


@pytest.mark.timeout(120)
async def test_a_blocked_loop_is_not_taken_for_dead_and_loses_nothing():
    source = """
        import json
        from tests.slow.test_blocked_loop import take_part
        asyncio.run(take_part(argv[0], argv[1], json.loads(input())))
    """

    async def against(blocked, blocker):
        with Program(source, blocked, blocker) as program:
            await take_part(SIDES[blocked][1], on_start=lambda at: program.tell(json.dumps(at)))
            await program.succeeds()
            assert program.stderr == ""

    await asyncio.gather(*(against(*case) for case in itertools.product(SIDES, BLOCKERS)))
