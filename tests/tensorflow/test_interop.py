"""Both directions, against a real TensorFlow."""

import asyncio

import grpc
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import tensorex as tx
from tensorex_server.rpc import tensorflow_handlers as handlers
from tests.harness import (
    Daemon,
    Process,
    Program,
    assert_nothing_held,
    assert_same,
    eventually,
    free_address,
    noise,
    until_stat,
    within,
)
from tests.tensorflow.server import EXT, WORKER, Server, recv_op

pytestmark = pytest.mark.anyio

DTYPES = [
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128"),
    *(ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn),
]
NUMBERS = {
    **{np.dtype(each).name: np.arange(1, 7).astype(each).reshape(2, 3) for each in DTYPES},
    "bool": np.array([True, False]),
    "scalar": np.array(-2.5, np.float32),
    "empty": np.zeros((3, 0), np.int32),
    "large": noise(8 * 2**20 + 4, dtype=np.int32),  # beyond gRPC's usual limit
}
STRINGS = {
    "strings": np.array([[b"ab", b""], [b"\xff\0c", b"d" * 300]]),
    "no_strings": np.zeros(0, "S1"),
    "string": b"ends with \0",
    "long_string": noise(100_000).tobytes(),
}


async def step_asked_of(node):
    async def waiters():
        return (await node.stats()).waiting

    return (await eventually(waiters))[0].step


async def test_tensorex_pulls_from_tensorflow(ext, server):
    values = NUMBERS | STRINGS
    early = asyncio.create_task(ext.recv("scalar", src="worker", step=-5))
    await server.send(-5, **values)
    assert_same(await early, values.pop("scalar"))
    for name, value in values.items():
        assert_same(await ext.recv(name, src="worker", step=-5), value)


async def test_a_session_pulls_from_tensorex(ext, server, monkeypatch):
    monkeypatch.setattr(handlers, "ACKNOWLEDGE_SECONDS", 600)  # so only TensorFlow's word releases
    texts = STRINGS | {"text": "é", "texts": np.array(["é", ""])}
    dtypes = {name: each.dtype for name, each in NUMBERS.items()} | dict.fromkeys(texts, tf.string)
    running = asyncio.create_task(
        server.run_session(lambda: {name: recv_op(name, dtypes[name]) for name in dtypes})
    )
    step = await step_asked_of(ext)
    for name, value in (NUMBERS | texts).items():
        await ext.send(name, value, to="worker", step=step, mode="lend", timeout=20)
    got = await running
    for name, value in NUMBERS.items():
        assert_same(np.asarray(got[name]), value)
    for name, value in STRINGS.items():
        assert np.array(got[name], object).tolist() == np.array(value, object).tolist()
    assert (got["text"], got["texts"].tolist()) == ("é".encode(), ["é".encode(), b""])


async def test_dead_tensors_go_both_ways(ext, server):
    def build():
        untaken, taken = tf.raw_ops.Switch(data=tf.constant(1), pred=tf.constant(True))
        server.send_op("untaken", untaken)
        server.send_op("taken", taken)
        server.send_op("echo", recv_op("x", tf.int64, ext.incarnation) + 1)

    await ext.send("x", tx.DEAD, to="worker", step=1)
    await server.run_step(1, build)
    got = [await ext.recv(name, src="worker", step=1) for name in ("untaken", "taken", "echo")]
    assert_same(got, [tx.DEAD, np.array(1, np.int32), tx.DEAD])


async def test_a_daemon_and_its_client_go_both_ways():
    address = free_address()
    flags = "--tensorflow", "--insecure", f"--peer=worker=tf://{address}"
    with Process(*Daemon.COMMAND, "serve", "ext", *flags) as daemon:
        own = (await daemon.line()).rpartition(" ")[2]
        async with (
            tx.connect(own, insecure=True) as node,
            grpc.aio.insecure_channel(address) as channel,
        ):
            key = f"{WORKER};{0:016x};{EXT};y;0:0"
            early = asyncio.create_task(node.rendezvous(3).recv(key))
            await until_stat(node, "waiters", 1)
            server = await Server(address, channel).start(own)
            await node.send("x", sent := NUMBERS["large"], to="worker", step=3)
            await server.run_step(3, lambda: server.send_op("y", ~recv_op("x", tf.int32)))
            assert_same(await early, ~sent)
            await assert_nothing_held(node)


async def test_a_failed_recv_leaves_the_value_and_the_step(ext, server):
    with pytest.raises(tx.DeadlineExceededError):
        # Long enough for TensorFlow to have ended a connection that kept pinging it.
        await ext.recv("x", src="worker", step=1, timeout=9)
    cancelled = asyncio.create_task(ext.recv("x", src="worker", step=1))
    await until_stat(ext, "waiters", 1)
    cancelled.cancel()
    await server.send(1, x=NUMBERS["int8"], y=NUMBERS["int16"])
    with pytest.raises(tx.InvalidArgumentError, match="shape"):
        await ext.recv("x", src="worker", step=1, out=np.zeros(1, np.int8))
    assert_same(await ext.recv("x", src="worker", step=1), NUMBERS["int8"])
    assert_same(await ext.recv("y", src="worker", step=1), NUMBERS["int16"])


async def test_what_the_other_cannot_take_is_an_error(ext, server):
    await ext.send("x", {"a": noise(3)}, to="worker", step=1)
    with pytest.raises(grpc.aio.AioRpcError, match="cannot take a tree"):
        await server.run_step(1, lambda: server.send_op("y", recv_op("x", tf.uint8)))
    assert len((await ext.stats()).values) == 1
    await ext.cleanup(1)
    await server.run_step(2, lambda: server.send_op("x", tf.bitcast(np.int8([1]), tf.qint8)))
    with pytest.raises(tx.InvalidArgumentError, match="DataType, 11"):
        await ext.recv("x", src="worker", step=2)


@pytest.mark.timeout(180)
async def test_a_server_that_freezes_or_dies_fails_its_calls(ext):
    source = """
        import tensorflow as tf
        tf.distribute.Server({"worker": argv}, job_name="worker", task_index=0).join()
    """
    address = free_address()
    await ext.add_peer("worker", f"tf://{address}")

    async def is_connected():
        return (await ext.stats()).peers[0].connected

    with Program(source, address) as program:
        for fault, seconds in ((program.freeze, 10), (program.kill, 1)):
            program.thaw()
            await eventually(is_connected)
            calls = [
                asyncio.create_task(ext.recv("x", src="worker", step=1)),
                asyncio.create_task(ext.send("x", noise(), to="worker", step=1, mode="lend")),
            ]
            await asyncio.sleep(0.5)  # for the server to answer once since they began
            with within(seconds):
                fault()
                outcomes = await asyncio.gather(*calls, return_exceptions=True)
            assert [type(each) for each in outcomes] == [tx.UnavailableError] * 2
