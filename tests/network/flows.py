"""Flows from the holder's host to the reader's. Many share a fault, so they share its wait too."""

import asyncio
import itertools
import json
import threading
import time
from functools import partial

from tensorex.errors import error_named
from tensorex.threads import call_on
from tests.harness import BULK, Process
from tests.network.topology import DATA_PORTS, IPS

WAYS = ("keyed", "channel", "fetch")
# The reader calls the holder, is called by it, or is its client.
READERS = ("dials", "is dialled", "client")
MIXED = [16, 200_000, BULK]  # in a message, pushed after one, and read by a transport
LONG = 8 * 2**20  # four seconds' worth, with a throttled network to itself


class Agent(Process):
    """The test's handle on `ends.py`."""

    def __init__(self, side):
        self._loop, self._calls = asyncio.get_running_loop(), []
        super().__init__("-m", "tests.network.ends", side)
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self):
        while line := self._lines.get():
            call_on(self._loop, self._answer, *json.loads(line))

    def _answer(self, call, error, result):
        flow, future = self._calls[call]
        if future.done():
            return
        if error:
            future.set_exception(error_named(error, f"{flow}: {result}"))
        else:
            future.set_result(result)

    def call(self, flow, method, *arguments):
        self.tell(json.dumps([len(self._calls), flow, method, arguments]))
        self._calls.append((flow, future := self._loop.create_future()))
        return future


class Flow:
    """Two nodes of its own, and numbered values between them."""

    def __init__(self, agents, index, way, reader):
        self.way, self.is_client, self._dials = way, reader == "client", reader != "is dialled"
        self.label, self._index = f"flow {index} ({way}, reader {reader})", index
        self.holder, self.reader = (partial(agents[side].call, self.label) for side in IPS)
        self._offered, self._waiting = 0, []

    async def start(self, **settings):
        def worker(side, **more):
            own = {"listen": f"{IPS[side]}:0", "data_port": DATA_PORTS[self._index]}
            return {"name": side} | own | settings | more

        if self.is_client:
            address = await self.holder("start", self.way, "holder", None, worker("holder"))
            return await self.reader("start", self.way, "holder", address, settings)
        order = ["holder", "reader"] if self._dials else ["reader", "holder"]
        peers = {}
        for side, other in (order, order[::-1]):
            end = getattr(self, side)
            peers = {side: await end("start", self.way, other, None, worker(side, peers=peers))}

    async def offer(self, *sizes):
        first, self._offered = self._offered, self._offered + len(sizes)
        self._waiting += sizes
        await self.holder("offer", first, sizes)

    async def take(self):
        """Receive and check all that was offered. One that fails stays to be taken."""
        while self._waiting:
            await self.reader("take", self._offered - len(self._waiting), self._waiting[:1])
            del self._waiting[0]

    async def pass_on(self, *sizes):
        await self.offer(*sizes)
        await self.take()

    async def begin_long_transfer(self):
        """Returns the task that takes it, once its first bytes are in."""
        await self.offer(LONG)
        taking = asyncio.create_task(self.take())
        await self.reader("until_begun")
        return taking

    async def await_nothing(self):
        """Returns a call for a value that has not been offered, once the holder knows of it."""
        waiting = self.reader("take", self._offered, [8])
        await self.holder("until_waiters", self.way != "fetch")
        return waiting

    async def finish(self):
        """The next values are the right ones, and then nothing is left."""
        await self.pass_on(*MIXED)
        for method in ("finish", "holds_nothing"):
            await self.holder(method)
            await self.reader(method)


class Flows:
    def __init__(self, network):
        self._agents = {
            side: network.enter_context(host.start(Agent, side))
            for side, host in network.hosts.items()
        }
        self._indices = itertools.count()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for side, agent in self._agents.items():
            print(f"The {side}'s log:\n{agent.stderr}")
        assert not any("Traceback" in agent.stderr for agent in self._agents.values())

    async def allow_slow_redials(self):
        """Dozens of nodes that redial at once, in one process, can take over half a second."""
        await each(agent.call("all", "redial_for", 5) for agent in self._agents.values())

    async def of_every_kind(self, **settings):
        """Each has carried a value, so its connections are open."""
        kinds = itertools.product(WAYS, READERS)
        flows = [Flow(self._agents, next(self._indices), *kind) for kind in kinds]
        await each(flow.start(**settings) for flow in flows)
        await each(flow.pass_on(BULK) for flow in flows)
        return flows


async def each(awaitables):
    return await asyncio.gather(*awaitables)


async def outcomes(calls, seconds):
    """What each call returned or raised, which must be within the time. `-rP` shows how long."""
    calls, began = [asyncio.ensure_future(call) for call in calls], time.monotonic()
    _, hanging = await asyncio.wait(calls, timeout=seconds)
    assert not hanging, f"calls {[i for i, call in enumerate(calls) if call in hanging]} hang"
    print(f"{len(calls)} calls ended within {time.monotonic() - began:.1f} s")
    return [call.exception() or call.result() for call in calls]
