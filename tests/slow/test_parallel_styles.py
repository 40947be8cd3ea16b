"""What PyTorch's own parallel styles make, on four gloo ranks, checked against `full_tensor()`.

The ranks run this file.
"""

import sys
from datetime import timedelta

import pytest
import torch

import tensorex as tx
from tests.harness import Process, patience

RANKS = 4
SOURCES = [f"rank:{rank}" for rank in range(RANKS)]


def assert_equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def make_model(width, seed):
    torch.manual_seed(seed)
    layers = torch.nn.Embedding(width, 6), torch.nn.Linear(6, width), torch.nn.Linear(width, 6)
    torch.nn.init.normal_((norm := torch.nn.LayerNorm(6)).weight)
    return torch.nn.Sequential(*layers, norm)


def parallelise(model, shape, fsdp_dim=0):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, init_device_mesh, parallel

    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
    styles = "RowwiseParallel", "ColwiseParallel", "RowwiseParallel", "SequenceParallel"
    plan = {str(index): getattr(parallel, style)() for index, style in enumerate(styles)}
    parallel.parallelize_module(model, mesh["tp"], plan)
    return fully_shard(
        model, mesh=mesh["dp"], shard_placement_fn=lambda p: Shard(fsdp_dim % p.ndim)
    )


def locals_of(state):
    return {key: each.to_local() for key, each in state.items()}


def fsdp_with_tensor_parallelism(node):
    for width in (8, 9, 7, 3, 1):  # from even shards to mostly empty ones
        state = parallelise(make_model(width, 0), (2, 2)).state_dict()
        assert "_StridedShard" in {type(each).__name__ for each in state["1.weight"].placements}
        node.publish(name := f"fsdp {width}", state, version=1)
        whole = node.fetch(name, src=SOURCES)[1]
        assert_equal(whole, make_model(width, 0).state_dict())
        if width > 1:  # `full_tensor` loses an axis on a rank for which tp leaves nothing
            assert_equal(dict(whole), {key: each.full_tensor() for key, each in state.items()})
        for layout in [((2, 2), 0), ((4, 1), 0), ((1, 4), 0), *[((2, 2), 1)] * (width == 8)]:
            expected, out = (
                parallelise(make_model(width, n), *layout).state_dict() for n in (0, 1)
            )
            assert node.fetch(name, src=SOURCES, out=out)[1] is out
            assert_equal(locals_of(out), locals_of(expected))


def ranks_with_several_tiles(node):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.placement_types import _StridedShard as Strided

    grid = init_device_mesh("cpu", (2, 2))
    layouts = [
        [Strided(0, split_factor=3), Replicate()],
        [Strided(0, split_factor=2), Strided(1, split_factor=5)],
        [Strided(1, split_factor=3), Shard(1)],
        [Shard(0), Strided(0, split_factor=4)],
        [Shard(1), Shard(0)],
    ]
    for shape in ((24, 600), (7, 11), (2, 3)):
        full = torch.arange(float(shape[0] * shape[1])).reshape(shape)
        for number, layout in enumerate(layouts):
            value = {"w": distribute_tensor(full, grid, layout, src_data_rank=None)}
            node.publish(name := f"tiles {shape} {number}", value, version=1)
            assert_equal(node.fetch(name, src=SOURCES)[1], {"w": full})
            for wanted in layouts:
                out, expected = (
                    distribute_tensor(each, grid, wanted, src_data_rank=None)
                    for each in (torch.zeros(shape), full)
                )
                node.fetch(name, src=SOURCES, out={"w": out})
                assert_equal(out.to_local(), expected.to_local())
    # A view that merges a batch with a sharded sequence is how users come by these.
    full = torch.arange(48.0).reshape(3, 8, 2)
    merged = distribute_tensor(full, grid, [Replicate(), Shard(1)]).view(24, 2)
    assert type(merged.placements[1]) is Strided
    node.publish("view", merged, version=1)
    assert_equal(node.fetch("view", src=SOURCES)[1], merged.full_tensor())


def outputs_of_unfinished_collectives(node):
    from torch.distributed.tensor import init_device_mesh, parallel

    mesh, rank = init_device_mesh("cpu", (RANKS,)), torch.distributed.get_rank()
    for as_dtensor in (False, True):
        torch.manual_seed(0)
        layer = torch.nn.Linear(8, 50_000, bias=False)
        inputs = torch.randint(9, (2, 8)).float()
        expected = inputs @ layer.weight.detach().mul_(100).round_().T
        style = parallel.RowwiseParallel(use_local_output=not as_dtensor)
        parallel.parallelize_module(layer, mesh, style)
        if rank == 0:  # the others' collectives cannot finish before they have called `send`
            for other in SOURCES[1:]:
                node.recv("sending", src=other)
        output = layer(inputs.chunk(RANKS, 1)[rank])
        assert type(output).__name__ == ("DTensor" if as_dtensor else "AsyncCollectiveTensor")
        if rank:
            node.send("sending", None, to=SOURCES[0], mode="lend")
        node.send("output", {"y": output}, to=node.name)
        assert_equal(node.recv("output", src=node.name), {"y": expected})


def other_kinds_of_shard(node):
    from torch.distributed._shard import sharded_tensor, sharding_spec

    spec = sharding_spec.ChunkShardingSpec(0, [f"rank:{rank}/cpu" for rank in range(RANKS)])
    with pytest.raises(tx.InvalidArgumentError, match=r"value\['w'\].*ShardedTensor.*local_shards"):
        node.publish("refused", {"w": sharded_tensor.ones(spec, 8, 2)}, version=1)


def rank_main(rank, store):
    distributed, timeout = torch.distributed, timedelta(seconds=4 * patience())
    distributed.init_process_group("gloo", f"file://{store}", timeout, RANKS, rank)
    with tx.blocking.Worker(SOURCES[rank]) as node:
        addresses = [None] * RANKS
        distributed.all_gather_object(addresses, node.address)
        for name, address in zip(SOURCES[:rank], addresses, strict=False):
            node.add_peer(name, address)
        for case in CASES:
            case(node)
            distributed.barrier()
            if rank == 0:
                print(case.__name__)
    distributed.destroy_process_group()


CASES = [
    fsdp_with_tensor_parallelism,
    ranks_with_several_tiles,
    outputs_of_unfinished_collectives,
    other_kinds_of_shard,
]


@pytest.mark.anyio
@pytest.mark.timeout(240)
async def test_every_case_holds_on_every_rank(tmp_path):
    env = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with Process("-m", __name__, tmp_path / "store", env=env) as ranks:
        for case in CASES:
            assert await ranks.line(6 * patience()) == case.__name__
        await ranks.succeeds()


if __name__ == "__main__":
    import torch.distributed.fsdp
    import torch.distributed.tensor.parallel

    # Forked, so that the imports are paid for once.
    torch.multiprocessing.start_processes(rank_main, sys.argv[1:], RANKS, start_method="fork")
