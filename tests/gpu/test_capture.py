"""Transfers during a CUDA graph capture in the default, global mode, on a real GPU."""

import asyncio
import gc
from contextlib import contextmanager, nullcontext

import cupy
import pytest
import torch

import tensorex as tx
from tensorex.memory.gpu.driver import released
from tensorex.memory.gpu.library import relaxed
from tests.harness import BULK, assert_same, noise, workers
from tests.media import RealGpu
from tests.values.test_frameworks import Foreign

pytestmark = pytest.mark.anyio


@contextmanager
def capturing():
    """Yields the capture's stream, and at the end checks that the graph replays."""
    gc.collect()  # an earlier test's graph must not be destroyed during the capture
    graph, stream, total = torch.cuda.CUDAGraph(), torch.cuda.Stream(), torch.zeros(1).cuda()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="global"):
        total += 1
        with torch.cuda.stream(torch.cuda.default_stream()):
            yield stream
        total += 2
    graph.replay()
    assert total.item() == 3


def tensors():
    value = torch.rand(1024, BULK // 4096, device="cuda")
    return value, torch.zeros_like(value)


@pytest.mark.parametrize("transport", ["cuda_ipc", "tcp"])
async def test_a_workers_whole_life_leaves_a_capture_valid(transport):
    (value, out), array = tensors(), cupy.arange(BULK)
    pinned = value.cpu().pin_memory()
    with capturing():
        async with workers("a", "b", transports=[transport, "tcp"]) as (a, b):
            await a.send("x", [value.T, tx.Blocks(value, [3, 1]), pinned, array], to="b")
            got = await b.recv("x", src="a", device="cuda:0")
            lending = a.send("x", value, to="b", mode="lend")
            await asyncio.gather(lending, b.recv("x", src="a", out=out))
            await a.publish("w", value, version=1, dtype="bfloat16")
            _, cast = await b.fetch("w", src="a", device="cuda:0")
            await a.unpublish("w")
            for _ in range(2):
                await a.empty(BULK, "u1", device="cuda:0")
        gc.collect()
        await released()
    assert all(map(torch.equal, [*got[:3], out], [value.T, value[[3, 1]], value, value]))
    assert bool((got[3] == array).all()) and torch.equal(cast, value.bfloat16())


async def test_transfers_through_ipc_handles_leave_a_capture_valid(daemon):
    value, out = tensors()
    with capturing():
        async with tx.connect(daemon.address) as client:
            for _ in range(3):
                await client.send("x", value, to="a")
                await client.recv("x", src="a", out=out)
            assert list((await client.stats()).client_bytes_received) == ["cuda_ipc"]
        gc.collect()
        await released()
    assert torch.equal(out, value)


@pytest.mark.parametrize("during", [nullcontext, capturing])
async def test_a_kernel_that_outlives_its_empty_array_never_writes_to_the_next(during):
    """This rests on cudaFree's waiting for the kernels that use the memory."""
    gpu, expected = RealGpu(), noise(BULK)
    slow, quick, source = gpu.side_stream(), gpu.side_stream(), gpu.upload(expected)
    async with workers("a") as (a,):
        first = await a.empty(BULK, "u1", device="cuda:0")
        with during():
            with slow, relaxed():  # since the helper allocates and synchronises
                gpu.write_slowly(first, noise(BULK, seed=1), 0.5)
            del first
            await released()
            second = await a.empty(BULK, "u1", device="cuda:0")
            second.data.copy_from_device_async(source.data, BULK, quick)
        for stream in (slow, quick):
            stream.synchronize()
        assert_same(second.get(), expected)


async def test_a_call_on_the_capturing_stream_is_refused(node):
    value, out = tensors()
    await node.send("x", value, to="a")
    with capturing() as stream, torch.cuda.stream(stream):
        for call in (
            node.send("y", value, to="a"),
            node.send("y", Foreign(value), to="a"),
            node.recv("x", src="a", out=out),
            node.recv("x", src="a", device="cuda:0"),
        ):
            with pytest.raises(tx.FailedPreconditionError, match="part of a graph capture"):
                await call
    assert torch.equal(await node.recv("x", src="a", out=out), value)


async def test_the_legacy_stream_is_refused_while_a_blocking_stream_captures(node):
    value, stream = cupy.zeros(BULK, "u1"), cupy.cuda.Stream()
    stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
    try:
        with pytest.raises(tx.FailedPreconditionError, match="part of a graph capture"):
            await node.send("x", value, to="a")
        value.data.memset_async(7, BULK, stream)
    finally:
        graph = stream.end_capture()
    graph.launch(stream)
    stream.synchronize()
    assert bool((value == 7).all())
