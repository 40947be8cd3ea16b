"""GPT-2's real weights go from one process to another, unchanged, on each fast path."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import tensorex as tx
from tests.harness import Daemon, Program, assert_nothing_held, assert_same

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(600)]

SENDER = """
    from safetensors.numpy import load_file

    async def main(path, mode, address):
        async with {node} as node:
            await node.send("gpt2", dict(sorted(load_file(path).items())), to="rollout", mode=mode)
            await node.flush()
            await assert_nothing_held(node)

    asyncio.run(main(*argv))
"""


@pytest.fixture(scope="module")
def path():
    return hf_hub_download("openai-community/gpt2", "model.safetensors")


@pytest.fixture(scope="module")
def weights(path):
    loaded = dict(sorted(load_file(path).items()))
    assert len(loaded) == 160
    return loaded


async def assert_carried_by(transport, node, weights):
    carried = {name: count for name, count in (await node.stats()).bytes_received.items() if count}
    assert carried == {transport: sum(tensor.nbytes for tensor in weights.values())}
    await assert_nothing_held(node)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
async def test_through_two_daemons(transport, path, weights):
    with (
        Daemon("trainer", transports=transport) as trainer,
        Daemon("rollout", transports=transport, peers={"trainer": trainer.address}) as rollout,
        Program(SENDER.format(node="tx.connect(address)"), path, "copy", trainer.address) as sender,
    ):
        async with tx.connect(rollout.address) as node:
            assert_same(await node.recv("gpt2", src="trainer", timeout=120), weights)
            await sender.succeeds()
            await assert_carried_by(transport, node, weights)


async def test_between_embedded_workers_over_cma(path, weights):
    out = {name: np.zeros_like(tensor) for name, tensor in weights.items()}
    source = SENDER.format(node="tx.Worker('trainer', peers={'rollout': address})")
    async with tx.Worker("rollout", transports=["cma"]) as node:
        with Program(source, path, "lend", node.address) as sender:
            await node.recv("gpt2", src="trainer", out=out, timeout=120)
            await sender.succeeds()
        assert_same(out, weights)
        await assert_carried_by("cma", node, weights)
