"""Trees of many small leaves, and large values that daemons pass on while they arrive."""

import asyncio
import ctypes
import enum
import random

import numpy as np
import pytest

import tensorex as tx
from tensorex.memory.layouts import address_of
from tensorex.transfer.inbound import RemoteLease
from tensorex.transports.tcp import data_connection
from tensorex.values.packing import take_apart
from tensorex.values.payloads import SLICE_BYTES, Progress
from tests.harness import assert_same, eventually, noise, until_stat, workers

pytestmark = pytest.mark.anyio
LARGE = 3 * SLICE_BYTES + 24
DTYPES = ["u1", "i2", "f4", "f8", "c16"]


def many_leaves(seed, count=1500):
    dice = random.Random(seed)
    sizes = [dice.choice([0, 1, 3, 64, 1000, 30_000, 40_000]) for _ in range(count)]
    return {f"k{i}": noise(size, seed + i, DTYPES[i % 5]) for i, size in enumerate(sizes)}


def test_an_arrays_address_is_read_from_where_numpy_keeps_it():
    whole = np.zeros((4, 4))
    for array in (whole, whole[1:, 2], whole[::-1], np.zeros(0), np.frombuffer(b"abc", "u1")):
        assert address_of(array) == array.ctypes.data


def test_small_leaves_are_bundled_with_no_padding():
    descriptor = take_apart([noise(size, 0, "u1") for size in (3, 4096, 100_000, 6, 8)]).descriptor
    assert list(descriptor.sizes) == [100_000, 3 + 4096 + 6 + 8]


@pytest.mark.parametrize("mode", ["copy", "lend"])
async def test_many_leaves_arrive_aligned_and_fill_an_out_in_any_order(mode):
    sent = many_leaves(1) | {"epoch": 3, "text": "x" * 5000}
    sent["tied"], sent["strided"] = sent["k4"], noise(800, 2, "f4")[::2]
    out = {key: np.zeros_like(leaf) if hasattr(leaf, "dtype") else 0 for key, leaf in sent.items()}
    out = dict(reversed(out.items()))
    async with workers("a", "b") as (a, b):
        for target in (None, out):
            _, got = await asyncio.gather(
                a.send("x", sent, to="b", mode=mode), b.recv("x", src="a", out=target)
            )
            assert_same({key: got[key] for key in sent}, sent)
            assert all(got[f"k{index}"].flags.aligned for index in range(1500))
            assert (got["tied"] is got["k4"]) == (target is None)


async def test_a_bad_leaf_far_into_a_large_tree_is_named():
    tree, frozen = [np.zeros(1) for _ in range(1000)], np.zeros(1)
    frozen.flags.writeable = False
    async with workers("a") as (a,):
        with pytest.raises(tx.InvalidArgumentError, match=r"value\[1000\]: arrays of dtype obj"):
            await a.send("x", [*tree, np.array([None])], to="a")
        await a.send("x", [np.ones(1) for _ in range(1001)], to="a")
        for leaf, problem in ((frozen, r"out\[1000\] is read-only"), (tree[7], "shares memory")):
            with pytest.raises(tx.InvalidArgumentError, match=problem):
                await a.recv("x", src="a", out=[*tree, leaf])
        assert not np.any(tree)
        await a.recv("x", src="a")


async def test_trees_that_look_alike_are_not_confused():
    x, y = noise(8, 1), noise(8, 2)
    trees = [{1: x}, {"1": x}, [x, y], (x, y), [x, x], [[x], y], [x, [y]], [x, 1], [x, tx.DEAD]]
    async with workers("a", "b") as (a, b):
        for tree in trees * 2:
            await a.send("x", tree, to="b")
            assert_same(await b.recv("x", src="a"), tree)
        for tree in ({enum.StrEnum("Keys", ["k"]).k: x}, {"k": x}):
            await a.send("x", tree, to="a")
            assert [type(key) for key in await a.recv("x", src="a")] == [str]
        with pytest.raises(tx.InvalidArgumentError, match="keys must be"):
            await a.send("x", {True: x}, to="b")


async def test_more_shapes_than_a_link_remembers():
    async with workers("a", "b") as (a, b):
        for size in [*range(300), *range(0, 300, 7)]:
            await a.send("x", noise(size), to="b")
            assert_same(await b.recv("x", src="a"), noise(size))


async def test_tcp_copies_where_a_sandbox_forbids_vmsplice(monkeypatch):
    def forbidden(*_):
        calls.append(ctypes.set_errno(38))
        return -1

    calls = []
    monkeypatch.setattr(data_connection, "_vmsplice", forbidden)
    async with workers("a", "b", transports=["tcp"]) as (a, b):
        await a.send("x", noise(), to="b")
        assert_same(await b.recv("x", src="a"), noise())
    assert calls


async def test_each_hop_begins_before_the_one_before_it_has_ended(monkeypatch):
    def advance(arrival, pieces):
        arrivals.setdefault(arrival, len(arrivals))
        original(arrival, pieces)

    async def move(pull, regions, arrival=None):
        await original_move(pull, regions, arrival)
        if arrival is not None and not arrivals[arrival]:
            await eventually(lambda: out[0])  # the first hop ends only once the last has begun

    arrivals, original, original_move = {}, Progress.advance, RemoteLease.move
    monkeypatch.setattr(Progress, "advance", advance)
    monkeypatch.setattr(RemoteLease, "move", move)
    sent, out = noise(LARGE) | 1, np.zeros(LARGE, np.uint8)
    async with workers("a", "b", transports=["tcp"]) as (a, b):
        async with tx.connect(a.address) as left, tx.connect(b.address) as right:
            receiving = asyncio.create_task(right.recv("x", src="a", out=out))
            await until_stat(a, "waiters", 1)
            await left.send("x", sent, to="b")
            assert_same(await receiving, sent)
    assert len(arrivals) == 2


async def test_a_send_that_fails_while_it_is_being_passed_on_is_not_delivered(monkeypatch):
    def advance(arrival, pieces):
        original(arrival, pieces)
        sending.cancel()

    original = Progress.advance
    async with workers("a", "b") as (a, b), tx.connect(a.address) as client:
        receiving = asyncio.create_task(b.recv("x", src="a"))
        await until_stat(a, "waiters", 1)
        monkeypatch.setattr(Progress, "advance", advance)
        sending = asyncio.create_task(client.send("x", noise(LARGE), to="b"))
        await asyncio.wait([sending])
        assert sending.cancelled()
        await client.send("x", "next", to="b")
        assert await receiving == "next"
