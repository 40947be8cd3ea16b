"""DTensors on real gloo ranks are shards, in what is published and in `out`.

The ranks run this file. What they expect comes from full tensors, split by PyTorch itself.
"""

import sys
from datetime import timedelta

import pytest
import torch

import tensorex as tx
from tests.harness import Process, patience

RANKS = 4
SOURCES = [f"rank:{rank}" for rank in range(RANKS)]
SHAPES = {
    "rows": (1001, 67),  # uneven, and beyond the control message
    "columns": (6, 11),
    "few": (5, 3),  # the last rank's share is empty
    "replicated": (7, 9),
    "parameter": (10, 6),
    "tiles": (9, 7),
    "nested": (11, 5),
}


def full_tensors():
    generator = torch.Generator().manual_seed(0)
    full = {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}
    return full | {"columns": full["columns"].bfloat16()}


def assert_equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def run_rank(node, rank):
    from torch.distributed.tensor import (
        DeviceMesh,
        DTensor,
        Partial,
        Replicate,
        Shard,
        distribute_tensor,
    )

    line, grid = DeviceMesh("cpu", [0, 1, 2, 3]), DeviceMesh("cpu", [[0, 1], [2, 3]])
    three = DeviceMesh("cpu", [0, 1, 2])
    full = full_tensors()

    def spread(tensors, layouts):
        result = {
            name: distribute_tensor(tensors[name].clone(), mesh, placements)
            for name, (mesh, *placements) in layouts.items()
        }
        return result | {"parameter": torch.nn.Parameter(result["parameter"])}

    published = {
        "rows": (line, Shard(0)),
        "columns": (line, Shard(1)),
        "few": (line, Shard(0)),
        "replicated": (line, Replicate()),
        "parameter": (line, Shard(0)),
        "tiles": (grid, Shard(0), Shard(1)),
        "nested": (grid, Shard(0), Shard(0)),
    }
    wanted = {
        "rows": (line, Shard(1)),
        "columns": (grid, Replicate(), Shard(0)),
        "few": (line, Shard(-1)),
        "replicated": (line, Shard(0)),
        "parameter": (grid, Shard(1), Shard(0)),
        "tiles": (grid, Shard(1), Shard(1)),
        "nested": (line, Replicate()),
    }
    value = spread(full, published)
    node.publish("model", value, version=1)
    out = spread({name: torch.zeros_like(each) for name, each in full.items()}, wanted)
    leaves = dict(out)
    version, result = node.fetch("model", src=SOURCES, out=out)
    assert version == 1
    for name, expected in spread(full, wanted).items():
        assert result[name] is leaves[name], name
        assert_equal(result[name].to_local(), expected.to_local())
        assert_equal(result[name].full_tensor(), full[name])

    # With no tree around it, and straight from a collective that may still be running.
    moved = value["rows"].redistribute(line, [Replicate()], async_op=True)
    node.publish("lone", moved, version=1)
    single = distribute_tensor(torch.zeros(SHAPES["rows"]), line, [Shard(1)])
    assert node.fetch("lone", src=SOURCES, out=single)[1] is single
    assert_equal(single.full_tensor(), full["rows"])

    partial = {"sums": [DTensor.from_local(torch.ones(3), line, [Partial()])]}
    with pytest.raises(tx.InvalidArgumentError, match=r"value\['sums'\]\[0\].*Partial"):
        node.publish("refused", partial, version=1)
    with pytest.raises(tx.InvalidArgumentError, match=r"out\['sums'\]\[0\].*Partial"):
        node.fetch("model", src=SOURCES, out=partial)
    with pytest.raises(tx.InvalidArgumentError, match=r"value\['rows'\].*DTensor"):
        node.send("refused", value, to="plain")
    elsewhere = {"w": DTensor.from_local(torch.ones(3), three, [Replicate()])}
    if rank == 3:
        with pytest.raises(tx.InvalidArgumentError, match=r"value\['w'\].*not in the .* mesh"):
            node.publish("refused", elsewhere, version=1)


def rank_main(rank, store, plain):
    distributed, timeout = torch.distributed, timedelta(seconds=2 * patience())
    distributed.init_process_group("gloo", f"file://{store}", timeout, RANKS, rank)
    with tx.blocking.Worker(SOURCES[rank], peers={"plain": plain}) as node:
        addresses = [None] * RANKS
        distributed.all_gather_object(addresses, node.address)
        for name, address in zip(SOURCES[:rank], addresses, strict=False):
            node.add_peer(name, address)
        run_rank(node, rank)
        distributed.barrier()
        if rank == 0:
            print("every rank is content")
        node.recv("leave", src="plain", timeout=2 * patience())
    distributed.destroy_process_group()


@pytest.mark.anyio
@pytest.mark.timeout(180)
async def test_dtensors_are_resharded_and_gathered(tmp_path):
    env = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    async with tx.Worker("plain") as node:
        with Process("-m", __name__, tmp_path / "store", node.address, env=env) as ranks:
            assert await ranks.line(6 * patience()) == "every rank is content"

            # This reader is in no process group.
            full = full_tensors()
            assert_equal(await node.fetch("model", src=SOURCES), (1, full))
            out = {name: torch.zeros_like(each) for name, each in full.items()}
            await node.fetch("model", src=SOURCES, out=out)
            assert_equal(out, full)

            await node.send("leave", None, to=SOURCES)
            await ranks.succeeds()


if __name__ == "__main__":
    import torch.distributed.tensor

    # Forked, so that the imports, which are most of this test's time, are paid for once.
    torch.multiprocessing.start_processes(rank_main, sys.argv[1:], RANKS, start_method="fork")
