"""The demo's clients fail on wrong bytes, so their status of 0 means something."""

import asyncio
import runpy

import numpy as np
import pytest

from tests.harness import ROOT, Process, workers

RING = ROOT / "client/examples/ring.py"


@pytest.mark.anyio
@pytest.mark.parametrize("spoiled", ["the parcel", "the weights"])
async def test_one_wrong_bit_fails_a_client(spoiled):
    ring = runpy.run_path(str(RING))
    tensor, weights = ring["noise"](ring["TENSOR_BYTES"], 7), ring["make_weights"](7)
    (tensor if spoiled == "the parcel" else weights["layer7"]).view(np.uint8)[-1] ^= 1
    async with workers("node:0", "node:1") as (leader, follower):
        with Process(RING, follower.address) as client:
            await leader.publish("weights", weights, version=7)
            await leader.send("parcel", {"round": 1, "version": 7, "tensor": tensor}, to="node:1")
            assert await asyncio.to_thread(client.wait) == 1
            assert f"{spoiled} came with wrong bytes" in client.stderr
        for worker in (leader, follower):
            await worker.cleanup(None)
