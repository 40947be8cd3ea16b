"""Any split of the publishers to any split of the readers, against plain NumPy slicing."""

import math
import random
from contextlib import asynccontextmanager

import numpy as np
import pytest

import tensorex as tx
from tensorex.sharding import plans as assembly
from tests.harness import assert_same, noise, workers
from tests.splits import cut_out, random_split, shard

pytestmark = pytest.mark.anyio
SOURCES = ["p:0", "p:1", "p:2"]


@asynccontextmanager
async def published(*values):
    async with workers(*SOURCES[: len(values)], "r") as (*sources, reader):
        for source, value in zip(sources, values, strict=True):
            await source.publish("m", value, version=1)
        yield lambda **options: reader.fetch("m", src=SOURCES[: len(values)], **options)
        for source in sources:
            await source.unpublish("m")


def random_tensor(dice):
    rank = dice.randrange(5)
    largest = dice.choice([4, int(60_000 ** (1 / (rank or 1)))])
    shape = tuple(dice.randint(dice.random() > 0.05, largest) for _ in range(rank))
    dtype = np.dtype(dice.choice(["u1", "f2", "f4", "i8", "c16"]))
    return noise(math.prod(shape) * dtype.itemsize, dice.randrange(1000), dtype).reshape(shape)


@pytest.mark.parametrize("seed", range(4))
async def test_random_splits_match_numpy_and_move_only_what_is_needed(seed, monkeypatch):
    dice = random.Random(seed)
    monkeypatch.setattr(assembly, "CHUNK_BYTES", [16 << 20, 100_000, 40_000, 3001][seed])
    async with workers(*SOURCES, "r") as (*sources, reader):
        for version in range(12):
            whole = {f"t{index}": random_tensor(dice) for index in range(4)}
            values = [{}, {}, {}]
            for key, tensor in whole.items():
                blocks = random_split(dice, tensor.shape, dice.randint(1, 3))
                for value in dice.sample(values, 3):  # the others hold any overlapping block
                    block = blocks.pop() if blocks else random_split(dice, tensor.shape, 2)[0]
                    value[key] = shard(cut_out(tensor, block), block, tensor.shape)
            for source, value in zip(sources, values, strict=True):
                await source.publish("m", value, version=version)
            splits = {key: random_split(dice, tensor.shape, 2) for key, tensor in whole.items()}
            for part in range(2):
                wanted = {key: splits[key][part] for key in dice.sample(list(whole), 3)}
                expected = {key: cut_out(whole[key], block) for key, block in wanted.items()}
                got = {
                    key: np.zeros(x.shape, x.dtype, dice.choice("CF"))
                    for key, x in expected.items()
                }
                out = {key: shard(got[key], wanted[key], whole[key].shape) for key in wanted}
                before = sum((await reader.stats()).bytes_received.values())
                await reader.fetch("m", src=SOURCES, out=out)
                assert_same(got, expected)
                moved = sum((await reader.stats()).bytes_received.values()) - before
                assert moved == sum(leaf.nbytes for leaf in expected.values())
            assert_same(await reader.fetch("m", src=SOURCES), (version, whole))
        for source in sources:
            await source.unpublish("m")


def rows(start, stop, dtype="f4", shape=(8, 4)):
    return tx.Shard(np.ones((stop - start, shape[1]), dtype), offset=(start, 0), global_shape=shape)


@pytest.mark.parametrize(
    ("second", "mine", "message"),
    [
        (rows(5, 8), rows(0, 8), r"needs the block \[4:5, 0:4\], which no source holds"),
        (rows(4, 8, "f8"), rows(0, 8), "is of dtype float32 .* at p, but of dtype float64 .* p:1"),
        (rows(4, 8, shape=(9, 4)), rows(0, 8), r"is .*\(8, 4\) at p, but .*\(9, 4\) at p:1"),
        (3, rows(0, 8), "is a tensor at p, but a scalar at p:1"),
        (rows(4, 8), rows(0, 8, shape=(9, 4)), r"has global shape \(9, 4\), but \(8, 4\) was"),
        (rows(4, 8), rows(0, 8, "i4"), "has dtype int32"),
        (rows(4, 8), np.ones((4, 8), "f4"), r"has dtype float32 and shape \(4, 8\)"),
        (rows(4, 8), [], "is a list, but a tensor"),
    ],
)
async def test_a_gap_or_a_clash_is_refused_by_name_before_any_write(second, mine, message):
    out = {"fine": np.zeros(100_000), "layer": {"w": mine}}
    first = {"fine": np.ones(100_000), "layer": {"w": rows(0, 4)}}
    async with published(first, {"layer": {"w": second}}) as fetch:
        with pytest.raises(tx.InvalidArgumentError, match=r"out\['layer'\]\['w'\] " + message):
            await fetch(out=out)
        assert not out["fine"].any()
        await fetch(out={"fine": out["fine"]})  # what `out` omits is not looked at
        assert out["fine"].all()


async def test_a_gap_that_the_reader_does_not_need_is_no_error_but_an_unknown_leaf_is():
    async with published({"w": rows(0, 4), "step": 7}) as fetch:
        mine = tx.Shard(np.zeros((2, 2), "f4"), offset=(1, 1), global_shape=(8, 4))
        assert await fetch(out={"w": mine, "step": None}) == (1, {"w": mine, "step": 7})
        assert mine.local.all()
        with pytest.raises(tx.InvalidArgumentError, match=r"value\['w'\] needs the block"):
            await fetch()
        with pytest.raises(tx.InvalidArgumentError, match=r"out\['v'\] was not published"):
            await fetch(out={"v": mine})


async def test_tied_shards_fill_tied_tensors_and_travel_once():
    halves = rows(0, 4), rows(4, 8)
    async with published(*({"wte": half, "head": half} for half in halves)) as fetch:
        mine = tx.Shard(np.zeros((8, 1), "f4"), offset=(0, 2), global_shape=(8, 4))
        await fetch(out={"wte": mine, "head": mine})
        assert mine.local.all()
        _, value = await fetch()
        assert value["wte"] is value["head"]


def test_a_shard_must_lie_in_its_tensor():
    mistakes = [((0,), (8, 4)), ((7, 0), (8, 4)), ((-1, 0), (8, 4)), ((0.5, 0), (8, 4)), (0, 8)]
    for offset, shape in mistakes:
        with pytest.raises(tx.InvalidArgumentError):
            tx.Shard(np.ones((2, 4)), offset=offset, global_shape=shape)


async def test_tied_leaves_of_out_are_read_once_if_any_source_ties_them():
    weight, mine = noise(64), np.zeros(64, np.uint8)
    async with published({"wte": weight, "head": weight}, {"head": weight}) as fetch:
        await fetch(out={"wte": mine, "head": mine})
        assert_same(mine, weight)
    async with published({"wte": weight}, {"head": weight}) as fetch:
        with pytest.raises(tx.InvalidArgumentError, match="leave one out"):
            await fetch(out={"wte": mine, "head": mine})
