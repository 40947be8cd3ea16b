"""TensorFlow's wire without TensorFlow: one worker pulls from another."""

import asyncio
from contextlib import asynccontextmanager

import grpc
import ml_dtypes
import numpy as np
import pytest

import tensorex as tx
from tensorex.v1 import worker_pb2 as pb
from tensorex_server.rpc import tensorflow_handlers as handlers
from tensorex_server.tensorflow import peer as inbox
from tensorex_server.tensorflow import server
from tensorex_server.tensorflow.tensors import payload_in
from tests.harness import (
    assert_nothing_held,
    assert_same,
    eventually,
    free_address,
    nodes,
    noise,
    until_stat,
    within,
    workers,
)

pytestmark = pytest.mark.anyio
DOOR = {"tensorflow": True, "insecure": True, "linger": 0}


@asynccontextmanager
async def pair(through="workers", **settings):
    async with tx.Worker("a", **DOOR) as a, nodes(through, "b", **settings) as (b,):
        await b.add_peer("a", f"tf://{a.address}")
        yield a, b


async def give_up_on(node, step):
    """Leave a pull under way that no call waits for."""

    async def is_connected():
        return (await node.stats()).peers[0].connected

    await eventually(is_connected)
    with pytest.raises(tx.DeadlineExceededError, match="is up"):
        await node.recv("x", src="a", step=step, timeout=0.3)


async def test_values_arrive_in_order(through):
    values = [
        noise(dtype=np.float32),
        noise(12, dtype=ml_dtypes.bfloat16).reshape(2, 3),
        np.array(-3, np.int64),
        np.zeros((2, 0), np.bool_),
        np.array([[b"ab", b""], [b"\xff\0c", b"d" * 200]]),
        b"ends with \0",
        noise(100_000).tobytes(),
        tx.DEAD,
    ]
    async with pair(through) as (a, b):
        calls = [asyncio.create_task(b.recv("x", src="a", step=-7)) for _ in values]
        for value in values:
            await a.send("x", value, to="b", step=-7)
        assert_same(await asyncio.gather(*calls), values)
        (peer,) = (await b.stats()).peers
        assert (peer.address, peer.connected) == (f"tf://{a.address}", True)
        assert peer.incarnation == a.incarnation
        await assert_nothing_held(a)


async def test_a_failed_recv_leaves_the_value(through):
    async with pair(through) as (a, b):
        await give_up_on(b, 1)
        await until_stat(a, "waiters", 1)
        await a.send("x", sent := noise(), to="b", step=1, mode="lend")
        await until_stat(b, "buffered_bytes", sent.nbytes)
        with pytest.raises(tx.InvalidArgumentError, match="shape"):
            await b.recv("x", src="a", step=1, out=np.zeros(3, np.uint8))
        await a.close()
        assert_same(await b.recv("x", src="a", step=1, out=np.zeros_like(sent)), sent)
        await assert_nothing_held(b)


async def test_pulls_are_bounded_and_freed_by_abort_and_cleanup(monkeypatch):
    monkeypatch.setattr(inbox, "MAX_PULLS", 2)
    async with pair(memory=100) as (a, b):
        for step in (1, 2):
            await give_up_on(b, step)
            await until_stat(a, "waiters", step)
        with pytest.raises(tx.ResourceExhaustedError, match="2 pulls"):
            await b.recv("x", src="a", step=3)
        await b.abort(1, "no longer wanted")
        await until_stat(a, "waiters", 1)
        await a.send("x", noise(100), to="b", step=2)
        await until_stat(b, "buffered_bytes", 100)
        with pytest.raises(tx.ResourceExhaustedError, match="fill `memory`"):
            await b.recv("x", src="a", step=3)
        await b.cleanup(2)


async def test_a_server_is_waited_for_and_its_loss_and_restart_are_seen():
    address = free_address()
    async with tx.Worker("b", peers={"a": f"tf://{address}"}) as b:
        for _ in range(2):
            first, second = [asyncio.create_task(b.recv("x", src="a", step=1)) for _ in range(2)]
            await until_stat(b, "waiters", 2)
            async with tx.Worker("a", listen=address, **DOOR) as a:
                await a.send("x", np.array(1), to="b", step=1)
                assert await first == 1
                with pytest.raises(tx.PeerRestartedError):
                    await b.rendezvous(1).recv(f"a;{a.incarnation ^ 1:016x};b;y;0:0")
            with within(1), pytest.raises(tx.UnavailableError):
                await second
    async with tx.Worker("b", peers={"a": f"tf://{address}"}, connect_timeout=0.1) as b:
        with pytest.raises(tx.UnavailableError, match=r"not reached within 0\.1 s"):
            await b.recv("x", src="a", step=1)


async def test_a_call_made_after_the_news_of_a_loss_waits_for_the_next_server(monkeypatch):
    monkeypatch.setattr(server, "PAUSE_WHILE_WANTED", 30)  # so only the pull can bring the news
    async with pair() as (a, b):
        lost = asyncio.create_task(b.recv("x", src="a", step=1))
        await until_stat(a, "waiters", 1)
        await a.close()
        with pytest.raises(tx.UnavailableError):
            await lost
        with pytest.raises(tx.DeadlineExceededError):
            await b.recv("x", src="a", step=1, timeout=0.3)


async def test_a_status_that_comes_late_does_not_revive_a_lost_server(monkeypatch):
    async def delay_one_status(peer, method, *rest):
        reply = await call(peer, method, *rest)
        if method == "GetStatus" and peer.is_connected and not is_delayed.is_set():
            is_delayed.set()
            await may_come.wait()
        return reply

    call, is_delayed, may_come = server.TensorFlowServer._call, asyncio.Event(), asyncio.Event()
    async with pair() as (a, b):
        lost = asyncio.create_task(b.recv("x", src="a", step=1))
        await until_stat(a, "waiters", 1)
        monkeypatch.setattr(server.TensorFlowServer, "_call", delay_one_status)
        await is_delayed.wait()
        await a.close()
        with pytest.raises(tx.UnavailableError):
            await lost
        may_come.set()
        await asyncio.sleep(0)
        assert not (await b.stats()).peers[0].connected


async def test_a_value_that_tensorflow_cannot_take_stays():
    unfit = {"tree": [noise(3)], "no dtype": np.zeros(1, "m8[s]"), "Python int": 1}
    async with pair() as (a, b):
        for step, (cause, value) in enumerate(unfit.items()):
            await a.send("x", value, to="b", step=step)
            with pytest.raises(tx.FailedPreconditionError, match=cause):
                await b.recv("x", src="a", step=step)
            assert [each.leased for each in (await a.stats()).values] == [False]
            await a.cleanup(step)


async def test_a_value_that_is_never_acknowledged_is_released(monkeypatch):
    monkeypatch.setattr(handlers, "ACKNOWLEDGE_SECONDS", 0.05)
    async with workers("a", **DOOR) as (a,), grpc.aio.insecure_channel(a.address) as channel:
        await a.send("x", np.int8(1), to="b", step=1)
        key = str((await a.stats()).values[0].key)
        request = pb.RecvTensorRequest(step_id=1, rendezvous_key=key, request_id=5)
        await channel.unary_unary("/tensorflow.WorkerService/RecvTensor")(
            request.SerializeToString()
        )
        await a.flush()


async def test_cleanup_graph_ends_a_step():
    async with pair() as (a, b), grpc.aio.insecure_channel(a.address) as channel:
        await a.send("y", noise(3), to="b", step=5)
        waiting = asyncio.create_task(b.recv("x", src="a", step=5))
        await until_stat(a, "waiters", 1)
        await channel.unary_unary("/tensorflow.WorkerService/CleanupGraph")(b"\x08\x05")
        with pytest.raises(tx.AbortedError, match="cleaned up"):
            await waiting
        await assert_nothing_held(a)


async def test_a_peer_may_change_its_kind_unless_it_is_connected():
    async with workers("a", **DOOR) as (a,), workers("b", insecure=True) as (b,):
        for address in (f"tf://{a.address}", a.address):
            early = asyncio.create_task(b.recv("x", src="a", step=1))
            await until_stat(b, "waiters", 1)
            await b.add_peer("a", address)
            with pytest.raises(tx.PeerRestartedError, match="is now at"):
                await early
            await a.send("y", np.array(1), to="b", step=1)
            assert await b.recv("y", src="a", step=1) == 1
        with pytest.raises(tx.FailedPreconditionError, match="still running"):
            await b.add_peer("a", f"tf://{a.address}")


async def test_what_cannot_work_is_refused(through):
    async def receive_on_a_channel():
        async with b.receiver("x", src="a") as channel:
            await channel.recv()

    async with pair(through) as (_, b):
        for call in (
            b.recv("x", src="a"),
            b.recv("x", src="a", step="one"),
            b.send("x", 1, to="a"),
            b.fetch("x", src="a"),
            b.sender("x", to="a").__aenter__(),
            receive_on_a_channel(),
        ):
            with pytest.raises(tx.InvalidArgumentError, match="an int for `step`"):
                await call
        with pytest.raises(tx.InvalidArgumentError, match="wildcard"):
            await b.recv("x", src="a:*", step=1)
        with pytest.raises(tx.InvalidArgumentError, match="has no device"):
            await b.recv("x", src="/job:a/device:GPU:0", step=1)


async def test_the_service_is_off_unless_asked_for():
    with pytest.raises(tx.InvalidArgumentError, match="`tensorflow` needs `insecure`"):
        tx.Worker("a", tensorflow=True)
    async with workers("a", insecure=True) as (a,), workers("b") as (b,):
        await b.add_peer("a", f"tf://{a.address}")
        with pytest.raises(tx.FailedPreconditionError, match="needs the setting `tensorflow`"):
            await b.recv("x", src="a", step=1)


@pytest.mark.parametrize(
    ("dtype", "shape", "content", "cause"),
    [
        (1, [2], bytes(7), "does not fit"),
        (1, [2], bytes(9), "leaves bytes over"),
        (1, [-1], b"", "negative"),
        (1, [2**62, 4], b"", "overflows"),
        (1, [1] * 65, bytes(4), "rank"),
        (21, [], b"", "DataType, 21"),
        (7, [2**40], b"\0", "lack the lengths"),
        (7, [1], b"\5ab", "add up to 5"),
        (7, [1], b"\2a\0", "ends with a zero byte"),
    ],
)
def test_a_false_reply_is_refused(dtype, shape, content, cause):
    dims = {"dim": [{"size": size} for size in shape]}
    tensor = {"dtype": dtype, "tensor_shape": dims, "tensor_content": content}
    with pytest.raises(tx.InvalidArgumentError, match=cause):
        payload_in(pb.RecvTensorResponse(tensor=tensor))
