"""`python -m tests.rdma.swap NAME ADDRESS OTHER ITS_ADDRESS FOLDER`, with tensorex from FOLDER.

It uses only what the first release has.
"""

import asyncio
import sys

import numpy as np

import tensorex as tx

SIZES = (100_000, 9 << 20, 64 << 20)  # for each of a path's connections, and for stripes


def value(name, size):
    return np.random.default_rng([ord(name), size]).bit_generator.random_raw(size // 8)


async def swap(name, address, other, peer):
    settings = {"transports": ["rdma"], "token": "for-the-lab", "connect_timeout": 600}
    async with tx.Worker(name, listen=address, peers={other: peer}, **settings) as node:
        print("ready", flush=True)
        async with node.sender("x", to=other) as sender, node.receiver("x", src=other) as receiver:
            for size in SIZES:
                _, got = await asyncio.gather(sender.send(value(name, size)), receiver.recv())
                assert np.array_equal(got, value(other, size))
            stats = await node.stats()
            assert (stats.bytes_received["rdma"], stats.peers[0].wire) == (sum(SIZES), "rdma"), (
                stats
            )
            await asyncio.gather(sender.send("done"), receiver.recv())


if __name__ == "__main__":
    *arguments, folder = sys.argv[1:]
    assert tx.__file__.startswith(folder), tx.__file__
    asyncio.run(swap(*arguments))
