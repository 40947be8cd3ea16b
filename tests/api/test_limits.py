"""A call may reach each limit, and is refused just beyond it."""

import enum
import tracemalloc
from functools import partial
from itertools import product

import numpy as np
import pytest

import tensorex as tx
from tensorex import limits
from tensorex.values.flattening import Flat
from tensorex.values.packing import take_apart
from tests.harness import assert_same, nodes

pytestmark = pytest.mark.anyio
ONE = np.ones(1, np.uint8)
LONGEST = "\U0001f600" * limits.MAX_TEXT


def nested(depth, leaf=ONE, width=1):
    for _ in range(depth):
        leaf = [leaf] * width
    return leaf


def trees_beyond_limits():
    return [
        (nested(limits.MAX_DEPTH + 1), "limit of 100 levels"),
        ([ONE] * (limits.MAX_LEAVES + 1), "limit of 1048576 leaves"),
        (nested(12, None, 1000), "limit of 1048576 leaves"),
        (nested(80, {}, 2), "limit of 1048576 dicts"),
    ]


async def test_values_at_the_limits_arrive(through):
    values = [
        np.ones((1,) * limits.MAX_RANK),
        nested(limits.MAX_DEPTH),
        np.zeros((0, 2**63 - 1), np.uint8),
        np.zeros(3, "S100000"),
    ]
    async with nodes(through, "a", "b") as (a, b):
        for version, value in enumerate(values):
            await a.send(LONGEST, value, to="b", step=LONGEST)
            assert_same(await b.recv(LONGEST, src="a", step=LONGEST), value)
            await a.publish(LONGEST, value, version=version)
            assert_same(await b.fetch(LONGEST, src="a", version=version), (version, value))
        await a.unpublish(LONGEST)
        assert (await a.empty((1,) * limits.MAX_RANK, "f4")).ndim == limits.MAX_RANK


async def test_the_largest_description_arrives():
    async with nodes("workers", "a", "b") as (a, b):
        probe = take_apart({"k" * 2**24: ONE}).descriptor
        room = limits.MAX_DESCRIPTION_BYTES - (len(probe.manifest) - 2**24) - 8
        with pytest.raises(tx.InvalidArgumentError, match="limit of 64 MiB"):
            await a.send("x", {"k" * (room + 1): ONE}, to="b")
        await a.send("x", {"k" * room: ONE}, to="b")
        assert list(map(len, await b.recv("x", src="a"))) == [room]


def test_the_largest_send_fits_in_a_frame():
    device = f"/job:{'j' * 253}/replica:{'9' * 9}/task:{'t' * 253}/device:GPU:9999"
    key = tx.Key.parse(f"{device};{'f' * 16};{device};{LONGEST};{'9' * 20}:{'9' * 20}")
    keys = limits.MAX_WORKERS_PER_CALL * len(str(key).encode())
    assert keys + 2 * limits.MAX_DESCRIPTION_BYTES < limits.MAX_FRAME_BYTES


def test_the_most_leaves_are_taken_apart():
    assert len(Flat([[ONE] * 1024] * 1024).tensors) == limits.MAX_LEAVES
    with pytest.raises(tx.InvalidArgumentError, match="leaves"):
        Flat([[ONE] * 1024] * 1024 + [None])


async def test_values_beyond_the_limits_take_no_memory(through):
    values = [
        *trees_beyond_limits(),
        ([np.zeros(1 << 20), *["s" * 1024] * 66_000], "limit of 64 MiB"),
        ([1 << 8_000_000] * 30_000, "limit of 64 MiB"),
        (np.broadcast_to(ONE, limits.MAX_VALUE_BYTES + 1), "limit of 4096 GiB"),
        (np.broadcast_to(np.zeros(1, "S100000"), 2700), "limit of 1024 times"),
    ]
    async with nodes(through, "a") as (a,):
        async with a.sender("c", to="a") as channel:
            calls = [partial(a.send, "x", to="a"), partial(a.publish, "x", version=1), channel.send]
            for (value, message), call in product(values, calls):
                with pytest.raises(tx.InvalidArgumentError, match=message):
                    await call(value)
            stats = await a.stats()
            assert (stats.pool_bytes, stats.buffered_bytes) == (0, 0)
        await a.cleanup(None)


async def test_outs_beyond_the_limits(through):
    async with nodes(through, "a") as (a,), a.receiver("c", src="a") as channel:
        for out, message in trees_beyond_limits():
            for call in (
                a.recv("x", src="a", out=out),
                a.fetch("x", src="a", out=out),
                channel.recv(out=out),
            ):
                with pytest.raises(tx.InvalidArgumentError, match=message):
                    await call


async def test_ranks_beyond_the_limit(through):
    import torch

    shape = (1,) * (limits.MAX_RANK + 1)
    async with nodes(through, "a") as (a,):
        tensor = torch.ones(shape)
        for call in (
            a.send("x", tensor, to="a"),
            a.recv("x", src="a", out=[tensor]),
            a.empty(shape, "f4"),
        ):
            with pytest.raises(tx.InvalidArgumentError, match="rank is over the limit of 64"):
                await call
    with pytest.raises(tx.InvalidArgumentError, match="overflows"):
        tx.Shard(ONE, offset=[0], global_shape=[2**63])


async def test_the_number_of_workers_in_a_call(through):
    most = [f"b:{task}" for task in range(limits.MAX_WORKERS_PER_CALL)]
    async with nodes(through, "a") as (a,):
        for call in (a.send("x", 1, to=[*most, "c"]), a.fetch("x", src=[*most, "c"])):
            with pytest.raises(
                tx.InvalidArgumentError, match="4097 workers, over the limit of 4096"
            ):
                await call
        with pytest.raises(tx.InvalidArgumentError, match="limit of 4096"):
            a.sender("x", to=[*most, "c"])
        await a.send("x", 1, to=most, step=1)
        await a.cleanup(1)


async def test_what_is_shared_is_encoded_once():
    tracemalloc.start()
    try:
        descriptor = take_apart(["x" * 2**20] * 200).descriptor
        with pytest.raises(tx.InvalidArgumentError, match="limit of 64 MiB"):
            key = "k" * 2**20
            take_apart([{key: None, index: None} for index in range(500)])
        assert tracemalloc.get_traced_memory()[1] < 2 * limits.MAX_DESCRIPTION_BYTES
    finally:
        tracemalloc.stop()
    assert descriptor.nbytes == 2**20


def test_keys_that_would_arrive_equal_are_refused():
    class Text(str, enum.Enum):  # noqa: UP042
        KEY = "k"
        __hash__ = enum.Enum.__hash__

    with pytest.raises(tx.InvalidArgumentError, match="equal to another"):
        take_apart({Text.KEY: 1, "k": 2})


async def test_errors_do_not_echo_huge_arguments(through):
    huge = "?" * 1_000_000
    async with nodes(through, "a") as (a,):
        good = {"name": "x", "value": 1, "to": "a"}
        mistakes = [
            *({"name": LONGEST + "x"}, {"name": huge}, {"name": ";" * limits.MAX_TEXT}),
            *({"to": huge}, {"to": ["a"] * 4000}, {"mode": huge}),
            *({"step": huge}, {"step": [huge]}, {"step": 10**5000}),
            *({"value": {huge: {1}}}, {"value": {huge.encode(): 1}}, {"value": {10**5000: {1}}}),
        ]
        calls = [
            *(a.send(**good | change) for change in mistakes),
            a.rendezvous().recv(huge),
            a.recv("x", src="a", framework=huge),
            a.publish("x", 1, version=huge),
            a.empty(huge, "f4"),
            a.empty(1, huge),
            a.empty(1, "f4", device=huge),
            a.add_peer("b", huge),
            a.send("x", 1, to="a", ttl=10**5000),
            a.send(LONGEST, {1}, to=[f"b:{task}" for task in range(4000)]),
        ]
        for call in calls:
            with pytest.raises(tx.InvalidArgumentError) as refusal:
                await call
            assert len(str(refusal.value)) < 600
