"""Each mistake gets a typed error that names it, and nothing already sent is lost."""

import asyncio

import grpc
import numpy as np
import pytest

import tensorex as tx
from tests.harness import assert_same, free_address, noise, until_stat, workers

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["worker", "client"])
async def node(request):
    async with workers("a", memory="8MiB") as (worker,), tx.connect(worker.address) as client:
        node = worker if request.param == "worker" else client
        await node.send("kept", noise(), to="a")
        yield node
        assert_same(await node.recv("kept", src="a"), noise())


def cycle():
    tree = []
    tree.append(tree)
    return tree


async def test_bad_sends(node):
    good = {"name": "x", "value": 1, "to": "a"}
    mistakes = [
        ({"name": "a;b"}, "must not be empty or hold ';'"),
        ({"name": 3}, "must be a str"),
        ({"name": "\ud800"}, "valid Unicode"),
        ({"to": "no name"}, "not a worker's name"),
        ({"to": []}, "one or more"),
        ({"to": ["a", "a:0"]}, "different workers"),
        ({"step": 1.5}, "a step must be"),
        ({"step": 2**63}, "64-bit"),
        ({"mode": "move"}, "mode must be"),
        ({"ttl": -1}, "ttl must be"),
        ({"timeout": float("nan")}, "timeout must be"),
        ({"value": {"w": [np.array([{}])]}}, r"value\['w'\]\[0\]: arrays of dtype object"),
        ({"value": np.zeros(1, "i4,f4")}, "cannot be sent"),
        ({"value": np.ma.masked_array([1])}, "mask"),
        ({"value": {1.5: 1}}, "keys must be str or int"),
        ({"value": {1, 2}}, "a set cannot be sent"),
        ({"value": cycle()}, "holds itself"),
    ]
    for change, message in mistakes:
        with pytest.raises(tx.InvalidArgumentError, match=message):
            await node.send(**good | change)


async def test_bad_receives(node):
    frozen = np.zeros_like(noise())
    frozen.flags.writeable = False
    spread = np.lib.stride_tricks.as_strided(np.zeros(1, np.uint8), frozen.shape, (0,))
    mistakes = [
        ({"out": frozen}, "out is read-only"),
        ({"out": spread}, "share memory"),
        ({"out": [np.zeros(3)]}, "out is a list, but a tensor was sent"),
        ({"framework": "pandas"}, "framework must be"),
        ({"device": "tpu"}, "device must be"),
    ]
    for options, message in mistakes:
        with pytest.raises(tx.InvalidArgumentError, match=message):
            await node.recv("kept", src="a", **options)


async def test_two_tensors_cannot_fill_one(node):
    await node.send("x", [np.zeros(4), np.ones(4)], to="a")
    out = np.full(8, 7.0)
    for pair in ([out[:4], out[:4]], [out[:4], out[2:6]], [out[::2], out[3:7]]):
        with pytest.raises(tx.InvalidArgumentError, match="not sent tied"):
            await node.recv("x", src="a", out=pair)
    assert (out == 7).all()
    await node.recv("x", src="a", out=[out[::2], out[1::2]])
    assert out.tolist() == [0, 1] * 4


async def test_dead_leaves_out_alone(node):
    out = {"a": np.ones(2), "b": (np.ones(2), 0)}
    await node.send("x", tx.DEAD, to="a")
    assert await node.recv("x", src="a", out=out) is tx.DEAD
    await node.send("x", {"a": tx.DEAD, "b": (np.zeros(2), 5)}, to="a")
    assert_same(await node.recv("x", src="a", out=out), {"a": tx.DEAD, "b": (np.zeros(2), 5)})
    assert_same(out, {"a": np.ones(2), "b": (np.zeros(2), 5)})


async def test_other_bad_calls(node):
    calls = [
        (node.empty(-1, "f4"), "not a shape"),
        (node.empty((0, 2**70), "f4"), "not a shape"),
        (node.empty(1, "O"), "pickled"),
        (node.empty(1, "nonsense"), "not a dtype"),
        (node.abort(None, "why"), "cannot be aborted"),
        (node.add_peer("b", "nowhere"), "HOST:PORT"),
    ]
    for call, message in calls:
        with pytest.raises(tx.InvalidArgumentError, match=message):
            await call
    with pytest.raises(tx.ResourceExhaustedError, match="cannot allocate"):
        await node.empty(2**50, "u1")


async def test_a_value_larger_than_memory_is_refused_at_once(node):
    with pytest.raises(tx.ResourceExhaustedError, match=r"9 MiB.*`memory` is 8 MiB"):
        await node.send("x", np.zeros(9 << 20, np.uint8), to="a")


async def test_a_port_in_use(node):
    with pytest.raises(tx.FailedPreconditionError, match="Address already in use"):
        await tx.Worker("b", listen=node.address)


async def test_a_wrong_token(node):
    with pytest.raises(tx.UnauthenticatedError, match="token is wrong"):
        await tx.connect(node.address, token="guess")
    with pytest.raises(tx.UnauthenticatedError, match="token is missing"):
        await tx.connect(node.address, insecure=True)
    async with tx.Worker("b", peers={"a": node.address}, token="guess") as stranger:
        with pytest.raises(tx.UnauthenticatedError, match="token is wrong"):
            await stranger.recv("kept", src="a")


async def test_an_address_with_another_worker_on_it(node):
    async with tx.Worker("b", peers={"c": node.address}) as b:
        with pytest.raises(tx.FailedPreconditionError, match="the worker there is a, not c"):
            await b.recv("kept", src="c")


async def test_peers_that_never_come():
    async with tx.Worker("a", peers={"b": free_address()}, connect_timeout=0.2) as a:
        with pytest.raises(tx.UnavailableError, match=r"b at 127.0.0.1.*within 0.2 s.*refused"):
            await a.recv("x", src="b")
        with pytest.raises(tx.UnavailableError, match="address is unknown"):
            await a.send("x", 1, to="c", mode="lend")
    with pytest.raises(tx.UnavailableError, match="the daemon at"):
        await tx.connect(free_address(), connect_timeout=0.2)


async def test_use_before_start_and_after_close():
    worker = tx.Worker("a")
    with pytest.raises(tx.FailedPreconditionError, match="not started"):
        await worker.recv("x", src="a")
    async with worker:
        waiting = asyncio.create_task(worker.recv("x", src="a"))
        await until_stat(worker, "waiters", 1)
    await worker.close()
    for call in (waiting, worker.stats(), worker.send("x", 1, to="a")):
        with pytest.raises(tx.FailedPreconditionError, match="closed"):
            await call


def test_errors_are_the_builtin_ones_too():
    assert issubclass(tx.InvalidArgumentError, ValueError)
    assert issubclass(tx.DeadlineExceededError, TimeoutError)
    assert issubclass(tx.UnavailableError, ConnectionError)
    assert tx.PeerRestartedError("").code == grpc.StatusCode.ABORTED
