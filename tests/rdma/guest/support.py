"""Two ends in one process, as whole workers or as bare managers, and the kernel's view of them."""

import asyncio
import os
import re
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import numpy as np

import tensorex as tx
from tensorex.memory.allocator import Allocator
from tensorex.memory.layouts import region_of
from tensorex.transports.base import TransportContext, pack
from tensorex.transports.rdma import RdmaTransport
from tests.harness import assert_same, eventually, noise, workers

MIB = 2**20


def counters(worker):
    return worker._backend.endpoint.transports["rdma"].counters


def session_of(worker):
    (link,) = worker._backend.sessions.connections
    return link.session


async def until_wired(*nodes):
    await eventually(
        lambda: all(
            node._backend.sessions.connections and session_of(node).reads_by == "rdma"
            for node in nodes
        )
    )


def pinned_bytes():
    return 1024 * int(re.search(r"VmPin:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def resources():
    """The device's protection domains, queues and registrations, and this process's files."""
    summary = subprocess.run(["rdma", "resource"], capture_output=True, text=True, check=True)
    counts = {kind: int(count) for kind, count in re.findall(r" (\w+) (\d+)", summary.stdout)}
    assert {"qp", "cq", "mr", "pd"} <= set(counts), summary.stdout
    return counts | {"descriptors": len(os.listdir("/proc/self/fd"))}


async def lend(a, b, value, out=None, name="x"):
    sending = a.send(name, value, to=b.name, mode="lend")
    return (await asyncio.gather(sending, b.recv(name, src=a.name, out=out)))[1]


@asynccontextmanager
async def wired_workers():
    """Two workers whose session has moved to a wire, as a busy one would at some point."""
    async with workers("a", "b", transports=["rdma"]) as (a, b):
        async with b.receiver("first", src="a"):
            await until_wired(a, b)
        yield a, b


@asynccontextmanager
async def two_workers(*, wired=True):
    """Two workers whose trial transfers are over, and whose pools are untouched."""
    async with wired_workers() if wired else workers("a", "b", transports=["rdma"]) as (a, b):
        await lend(a, b, noise(100_000), noise(100_000))
        await lend(b, a, noise(100_000), noise(100_000))
        yield a, b


class Caches:
    """The layers of a source and of a target, in rows of one page, and what the target holds."""

    def __init__(self, layers, pages, page_bytes, medium=None):
        self._medium, self._pages, self._random = medium, pages, np.random.default_rng(0)
        shape, self.version = (pages, page_bytes), 0
        self._sent = [noise(pages * page_bytes, n).reshape(shape) for n in range(layers)]
        self._expected = [np.zeros(shape, np.uint8) for _ in range(layers)]
        self.source, self.target = (
            medium.place(arrays) if medium else [each.copy() for each in arrays]
            for arrays in (self._sent, self._expected)
        )

    async def request(self, a, b, count):
        """Lend and fetch some random blocks. Every byte of the target is then checked."""
        theirs, ours = (self._random.permutation(self._pages)[:count] for _ in range(2))
        value = [tx.Blocks(layer, theirs) for layer in self.source]
        out = [tx.Blocks(layer, ours) for layer in self.target]
        self.version += 1
        await asyncio.gather(
            a.publish("kv", value, version=self.version, mode="lend"),
            b.fetch("kv", src=a.name, version=self.version, out=out),
        )
        for expected, sent in zip(self._expected, self._sent, strict=True):
            expected[ours] = sent[theirs]
        target = self._medium.fetch(self.target) if self._medium else self.target
        assert_same(target, self._expected)


class DirectControl:
    dialed_ip, is_first_release = None, False
    peer = None
    wire = None

    async def ask(self, question):
        await asyncio.sleep(0)
        return pack(await self.peer.answer(pack(question)))

    async def ping(self):
        await asyncio.sleep(0)

    def tell(self, notice):
        self.told = asyncio.create_task(self.ask(notice))

    def accept_wire(self, wire):
        self.wire = wire


class Ends:
    """A holder's manager and a reader's with no control plane, whose retries would hide faults."""

    def __init__(self):
        self.transports = [RdmaTransport(TransportContext(Allocator(0))) for _ in range(2)]
        self.counters = self.transports[1].counters

    async def __aenter__(self):
        for transport in self.transports:
            await transport.start()
        await self.connect()
        return self

    async def __aexit__(self, *_):
        await self.disconnect()
        for transport in self.transports:
            await transport.stop()

    async def connect(self):
        self.holder, self.reader = (each.manager(DirectControl()) for each in self.transports)
        self.reader.control.peer = self.holder
        await self.reader.start()

    async def disconnect(self):
        await self.reader.stop()
        await self.holder.stop()

    def read_queues(self):
        """The reader's connections that are open, on all paths."""
        paths = self.reader.paths._paths.values()
        return [queue for path in paths for queue in path._queues.values() if not queue.closed]

    async def copy(self, source, target):
        await self.copy_regions([region_of(source)], [region_of(target)])

    async def copy_regions(self, sources, targets):
        async with self.holder.transport_options_from_tensor(sources) as options:
            await self.reader.tensor_from_transport_options(pack(options), targets)
