"""Three programs pass a tensor around a ring and share weights, and outlast a daemon's restart.

`docker compose up` runs it. By hand, start daemons `node:0`, `node:1` and `node:2` that know one
another, and run this once for each of them:

    python ring.py 127.0.0.1:7001

In each round the client of `node:0` publishes weights and sends a tensor off. Each of the others
checks the tensor, fetches and checks the weights, and passes the tensor on. A daemon that is killed
loses what it held, so a round whose tensor does not come back is run again, with new values.
"""

import argparse
import asyncio
import itertools
import os
import sys
import time
from collections import defaultdict
from contextlib import contextmanager
from statistics import median

import numpy as np

import tensorex as tx

RING = ["node", "node:1", "node:2"]  # task 0 goes by its job's name
LEADER = RING[0]
DEVICE = os.environ.get("RING_DEVICE")  # where values land, such as cuda:0
TENSOR_BYTES, LAYERS, LAYER_BYTES = 16 << 20, 8, 4 << 20
TIMEOUT = 10  # seconds until a tensor counts as lost
TRIES = 6
LOSSES = (tx.UnavailableError, tx.AbortedError, tx.DeadlineExceededError, tx.NotFoundError)

speeds = defaultdict(list)  # by call
verified = {}  # bytes, by round


def noise(nbytes, *seed):
    """Every program can make the same values, and so knows what it should have got."""
    return np.random.default_rng(seed).random(nbytes // 4, np.float32)


def make_weights(version):
    return {f"layer{index}": noise(LAYER_BYTES, version, 1, index) for index in range(LAYERS)}


def verify(what, got, expected):
    """Exit unless the two dicts of tensors are the same in every byte. Return how many that is."""
    if got.keys() != expected.keys():
        sys.exit(f"{what} came with the wrong names")
    for name, right in expected.items():
        tensor = got[name].get() if DEVICE else got[name]
        same_form = (tensor.dtype, tensor.shape) == (right.dtype, right.shape)
        if not (same_form and np.array_equal(tensor.view(np.uint8), right.view(np.uint8))):
            sys.exit(f"{what} came with wrong bytes in {name}")
    return sum(tensor.nbytes for tensor in expected.values())


def verify_parcel(parcel):
    expected = {"tensor": noise(TENSOR_BYTES, parcel["version"])}
    return verify("the parcel", {"tensor": parcel["tensor"]}, expected)


@contextmanager
def timed(call, nbytes):
    start = time.perf_counter()
    yield
    speeds[call].append(nbytes / (time.perf_counter() - start))


async def pass_on(node, parcel):
    to = RING[(RING.index(node.name) + 1) % len(RING)]
    with timed(f"send to {to}", TENSOR_BYTES):  # a lend returns once the receiver has the value
        await node.send("parcel", parcel, to=to, mode="lend", timeout=TIMEOUT)


async def persist(action, *arguments):
    for _ in range(TRIES):
        try:
            return await action(*arguments)
        except LOSSES as error:
            print(f"trying again: {error}")
    sys.exit(f"gave up after {TRIES} tries")


async def lead(node, rounds):
    # From the clock, so that a second run's versions are above those that the daemon has kept.
    versions = itertools.count(time.time_ns())

    async def run_round(number):
        version = next(versions)
        weights = make_weights(version)
        with timed("publish", LAYERS * LAYER_BYTES):
            await node.publish("weights", weights, version=version, timeout=TIMEOUT)
        parcel = {"round": number, "version": version, "tensor": noise(TENSOR_BYTES, version)}
        await pass_on(node, parcel)
        while True:
            parcel = await node.recv("parcel", src=RING[-1], device=DEVICE, timeout=TIMEOUT)
            if parcel["version"] == version:  # and not a latecomer from an earlier try
                return verify_parcel(parcel)

    async def dismiss(follower):
        await node.send("parcel", None, to=follower, mode="lend", timeout=TIMEOUT)

    for number in range(1, rounds + 1):
        verified[number] = await persist(run_round, number)
        print(f"round {number} of {rounds} came back intact")
    for follower in RING[1:]:
        await persist(dismiss, follower)


async def follow(node):
    async def relay():
        parcel = await node.recv("parcel", src="node:*", device=DEVICE, timeout=3 * TIMEOUT)
        if parcel is None:
            return False
        nbytes = verify_parcel(parcel)
        version = parcel["version"]
        with timed("fetch", LAYERS * LAYER_BYTES):
            _, weights = await node.fetch(
                "weights", src=LEADER, version=version, device=DEVICE, timeout=TIMEOUT
            )
        verified[parcel["round"]] = nbytes + verify("the weights", weights, make_weights(version))
        await pass_on(node, parcel)
        return True

    while await persist(relay):
        pass


async def main(address, rounds):
    async with tx.connect(address) as node:
        if node.name not in RING:
            sys.exit(f"the daemon at {address} is {node.name}, and not node:0, node:1 or node:2")
        await (lead(node, rounds) if node.name == LEADER else follow(node))
    for call, figures in speeds.items():
        print(f"{call}: {median(figures) / 1e9:.2f} GB/s, the median of {len(figures)}")
    print(f"verified every byte of {len(verified)} rounds, {sum(verified.values()) >> 20} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("address", help="HOST:PORT of this program's daemon")
    parser.add_argument("--rounds", type=int, default=20, help="how many, at node:0")
    arguments = parser.parse_args()
    asyncio.run(main(arguments.address, arguments.rounds))
