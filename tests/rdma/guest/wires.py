"""Wires between bare managers, with sinks that keep what arrives."""

import asyncio
from contextlib import asynccontextmanager

import numpy as np

from tensorex.memory.allocator import lay_out, padded
from tests.harness import assert_same, noise, patience
from tests.rdma.guest.support import Ends


class End:
    """One end of a wire, and its sink."""

    violation = None

    def __init__(self, wire, transport):
        self.wire, self.counters = wire, transport.counters
        self.allocator = transport.context.allocator
        self.arrived, self.broken = asyncio.Queue(), asyncio.Event()

    def on_frame(self, frame, eager_data):
        self.arrived.put_nowait((frame, eager_data))

    def refuse(self, error):
        self.violation = error

    def close(self):
        self.broken.set()

    async def next(self):
        return await asyncio.wait_for(self.arrived.get(), patience())

    async def frames(self, count):
        async with asyncio.timeout(patience()):
            arrived = [await self.arrived.get() for _ in range(count)]
        assert not any(eager_data for _, eager_data in arrived)
        return [frame for frame, _ in arrived]

    async def pooled(self, *sizes, seed=0):
        """Regions of this end's pool, which hold what `expect` looks for."""
        regions = await self.allocator.allocate(sizes)
        for index, region in enumerate(regions):
            np.asarray(region)[:] = noise(region.nbytes, seed + index)
        return regions

    async def expect(self, frame, *sizes, seed=0):
        got, eager_data = await self.next()
        assert (got, eager_data.region.nbytes) == (frame, padded(sizes))
        for index, part in enumerate(lay_out(eager_data.region, sizes)):
            assert_same(np.asarray(part), noise(part.nbytes, seed + index))
        return eager_data


async def open_wire(ends, *, start=True):
    dialled = await ends.reader.open_wire()
    pair = End(dialled, ends.transports[1]), End(ends.holder.control.wire, ends.transports[0])
    if start:
        for end in pair:
            end.wire.start(end)
    return pair


@asynccontextmanager
async def wired(*, start=True):
    async with Ends() as ends:
        yield ends, *await open_wire(ends, start=start)
