"""The process on each host. It runs the ends of flows, and does as the test's `Agent` tells it."""

import asyncio
import json
import logging
import sys
from contextlib import AsyncExitStack

import numpy as np

import tensorex as tx
from tensorex.transfer import peer
from tests.harness import assert_nothing_held, assert_same, eventually, noise


class End:
    """Values are known by their numbers, so one that is lost or repeated shows as wrong bytes."""

    async def start(self, way, peer, daemon, settings):
        self.way, self.peer, self.stack = way, peer, AsyncExitStack()
        node = tx.connect(daemon, **settings) if daemon else tx.Worker(linger=0, **settings)
        self.node = await self.stack.enter_async_context(node)
        if way == "channel":
            self.channel = await self.stack.enter_async_context(self.channel_end())
        return self.node.address

    async def until_waiters(self, count):
        async def reached():
            return (await self.node.stats()).waiters >= count

        await eventually(reached)

    async def redial_for(self, seconds):
        peer.REDIAL_SECONDS = seconds

    async def holds_nothing(self):
        await assert_nothing_held(self.node)


class Holder(End):
    def channel_end(self):
        return self.node.sender("x", to=self.peer)

    async def offer(self, first, sizes):
        for number, nbytes in enumerate(sizes, first):
            value = noise(nbytes, number)
            if self.way == "keyed":
                await self.node.send("x", value, to=self.peer)
            elif self.way == "channel":
                await self.channel.send(value)
            else:
                await self.node.publish("x", value, version=number, keep=1000)

    async def lend_unwanted(self):
        await self.node.send("unwanted", noise(), to=self.peer, mode="lend")

    async def flush(self):
        await self.node.flush()

    async def finish(self):
        await self.node.unpublish("x")
        if self.way == "channel":
            await self.channel.__aexit__(None)


class Reader(End):
    out = np.zeros(0, np.uint8)

    def channel_end(self):
        return self.node.receiver("x", src=self.peer)

    async def take(self, first, sizes):
        for number, nbytes in enumerate(sizes, first):
            out = self.out = np.zeros(nbytes, np.uint8)
            if self.way == "keyed":
                await self.node.recv("x", src=self.peer, out=out)
            elif self.way == "channel":
                await self.channel.recv(out=out)
            else:
                await self.node.fetch("x", src=self.peer, version=number, out=out)
            assert_same(out, noise(nbytes, number))
        self.out = Reader.out

    async def until_begun(self):
        await eventually(lambda: self.out[::4096].any())

    async def received(self):
        return dict((await self.node.stats()).bytes_received)

    async def finish(self):
        if self.way == "channel":
            assert [value async for value in self.channel] == []


async def main(kind):
    ends, tasks = {}, set()

    async def obey(call, flow, method, arguments):
        try:
            reply = [call, None, await getattr(ends.setdefault(flow, kind()), method)(*arguments)]
        except tx.TensorexError as error:
            reply = [call, type(error).__name__, str(error)]
        except Exception as error:
            logging.exception("%s of %s failed", method, flow)
            reply = [call, "TensorexError", repr(error)]
        print(json.dumps(reply))

    while line := await asyncio.to_thread(sys.stdin.readline):
        tasks.add(asyncio.create_task(obey(*json.loads(line))))


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    asyncio.run(main({"holder": Holder, "reader": Reader}[sys.argv[1]]))
