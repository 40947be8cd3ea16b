"""The programs that test_two_hosts.py runs in guests: `python -m tests.rdma.roles ROLE ARG...`.

A failed assertion fails the program. What the host must know is printed with `report`.
"""

import asyncio
import hashlib
import json
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import tensorex as tx
from tests import harness
from tests.harness import assert_nothing_held, assert_same, noise
from tests.rdma.guest.support import counters, session_of, until_wired

MIB = 2**20
SETTINGS = {"transports": ["rdma"], "token": "for-the-lab", "connect_timeout": 600}
REPORT = "report: "
STREAM = [100, 70_000, MIB + 1, 0, 70_000, 3 * MIB, 200_000]  # sizes


def report(**facts):
    print(REPORT + json.dumps(facts), flush=True)


def fingerprints(tensors):
    return {
        name: [tensor.dtype.name, list(tensor.shape), hashlib.sha256(tensor).hexdigest()]
        for name, tensor in tensors.items()
    }


def worker(name, address, **peers):
    return tx.Worker(name, listen=address, peers=peers, **SETTINGS)


async def received(node):
    return {name: count for name, count in (await node.stats()).bytes_received.items() if count}


async def send_model(address, path):
    tensors = safetensors.numpy.load(Path(path).read_bytes())
    async with worker("a", address) as node:
        report(ready=True)
        await node.send("model", tensors, to="b", mode="lend")
        await assert_nothing_held(node)


async def receive_model(address, peer):
    async with worker("b", address, a=peer) as node:
        began = time.monotonic()
        tensors = await node.recv("model", src="a")
        seconds = time.monotonic() - began
        await assert_nothing_held(node)
        report(tensors=fingerprints(tensors), received=await received(node), seconds=seconds)


async def _swap(node, other):
    """Send and receive at once: a large tensor into `out`, and a tree into the pool."""

    def values(name):
        seed = ord(name)
        tree = [noise(size, seed + size) for size in (5 * MIB + 3, 70_000, 100, 3 * MIB)]
        return noise(24 * MIB + 1, seed), tree

    (large, tree), expected = values(node.name), values(other)
    out = np.zeros_like(large)
    *arrived, _, _ = await asyncio.gather(
        node.recv("large", src=other, out=out),
        node.recv("tree", src=other),
        node.send("large", large, to=other, mode="lend"),
        node.send("tree", tree, to=other),
    )
    assert_same(tuple(arrived), expected)
    await node.flush()
    await assert_nothing_held(node)
    report(received=await received(node), nbytes=sum(each.nbytes for each in [large, *tree]))


async def swap_embedded(name, address, other, peer):
    async with worker(name, address, **{other: peer}) as node:
        await _swap(node, other)


async def swap_through_daemon(daemon, other):
    async with tx.connect(daemon, **SETTINGS | {"transports": ["shm"]}) as node:
        await _swap(node, other)


async def lend_ones(address, mebibytes):
    async with worker("a", address) as node:
        await node.send("ones", np.ones(int(mebibytes) * MIB, np.uint8), to="b", mode="lend")


async def outlive_sender(address, peer, mebibytes):
    out = np.zeros(int(mebibytes) * MIB, np.uint8)
    async with worker("b", address, a=peer) as node:
        receiving = asyncio.create_task(node.recv("ones", src="a", out=out))
        while not (out[0] or receiving.done()):
            await asyncio.sleep(0.01)
        report(reading=bool(out[0]))
        with pytest.raises(tx.UnavailableError) as failure:
            await receiving
        report(error=str(failure.value), finished=bool(out[-1]))
        out[:] = 0
        again = await node.recv("ones", src="a")
        report(written_since=bool(out.any()), again=int(again.sum()), received=await received(node))
        await assert_nothing_held(node)


async def stream_for_ever(address):
    async with worker("a", address) as node, node.sender("stream", to="b") as sender:
        report(ready=True)
        await until_wired(node)
        for seed, size in enumerate(STREAM):
            await sender.send(noise(size, seed), mode=("copy", "lend", "give")[seed % 3])
        await asyncio.Future()


async def outlive_stream(address, peer):
    async with worker("b", address, a=peer) as node, node.receiver("stream", src="a") as receiver:
        await until_wired(node)
        frames = session_of(node).grpc_frames
        for seed, size in enumerate(STREAM):
            assert_same(await receiver.recv(), noise(size, seed))
        frames = session_of(node).grpc_frames - frames
        report(received=await received(node), grpc_frames=frames, regrows=counters(node).regrows)
        with pytest.raises(tx.UnavailableError) as failure:
            await anext(receiver)
        report(error=str(failure.value))
        await assert_nothing_held(node)


if __name__ == "__main__":
    harness.SLOW = 10
    asyncio.run(globals()[sys.argv[1]](*sys.argv[2:]))
