"""A user's graph capture survives whatever tensorex does meanwhile, on the simulated GPU."""

import asyncio
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import tensorex as tx
from tensorex.memory.gpu import library
from tensorex.memory.gpu.driver import cuda
from tensorex.values.frameworks import dlpack
from tests.harness import BULK, assert_same, eventually, noise, workers
from tests.media import open_medium
from tests.simulated.libraries import Driver, _current

pytestmark = pytest.mark.anyio
REFUSED = {"expected_exception": tx.FailedPreconditionError, "match": "part of a graph capture"}


@pytest.fixture
def gpu():
    with open_medium("simulated") as medium:
        yield medium
        assert not medium.cuda.captures.is_relaxed, "the caller's thread was left in relaxed mode"


def capturing(gpu, stream=None):
    return gpu.cuda.captures.of(stream or gpu.side_stream())


async def test_a_call_that_is_not_relaxed_invalidates_a_simulated_capture(gpu):
    ignoring = Driver(gpu.cuda)
    ignoring.cuThreadExchangeStreamCaptureMode = lambda mode: 0
    address = gpu.upload(noise(8)).data.ptr
    with mock.patch.object(cuda()._library, "functions", ignoring):
        with pytest.raises(AssertionError, match=r"invalidated by.*cuPointerGetAttributes"):
            with capturing(gpu):
                cuda().allocation(address)


def test_a_driver_that_switches_modes_only_in_a_context_works(gpu):
    def switch(mode):
        return Driver(gpu.cuda).cuThreadExchangeStreamCaptureMode(mode) if _current.gpus else 201

    strict = Driver(gpu.cuda)
    strict.cuThreadExchangeStreamCaptureMode = switch
    fresh = library.Library(strict)
    with fresh.on(None), fresh.on(1):
        assert gpu.cuda.captures.is_relaxed
    assert not gpu.cuda.captures.is_relaxed and not _current.gpus


def test_a_switch_of_modes_that_fails_leaves_no_context_current(gpu):
    failing = Driver(gpu.cuda)
    failing.cuThreadExchangeStreamCaptureMode = lambda mode: 1
    with pytest.raises(tx.FailedPreconditionError, match="CaptureMode"):
        with library.Library(failing).on(0):
            pass
    assert not _current.gpus


@pytest.mark.parametrize("transport", ["cuda_ipc", "tcp"])
async def test_transfers_and_frees_leave_a_capture_valid(gpu, transport):
    sent = np.arange(1 << 16, dtype=np.float32).reshape(64, -1)
    value, out = gpu.upload(sent), gpu.upload(np.zeros_like(sent))
    before = gpu.cuda.used
    with capturing(gpu):
        async with workers("a", "b", transports=gpu.transports(transport)) as (a, b):
            gpu.write_slowly(value, sent, 0.01)
            await a.send("x", [value.transpose(), tx.Blocks(value, [3, 1])], to="b")
            got = gpu.fetch(await b.recv("x", src="a", device="cuda:0"))
            assert_same(got, [sent.T, sent[[3, 1]]])
            lending = a.send("x", value, to="b", mode="lend")
            await asyncio.gather(lending, b.recv("x", src="a", out=out))
            assert_same(out.get(), sent)
            await a.publish("w", tx.Blocks(value, [2]), version=1, dtype="float64")
            assert_same(
                (await b.fetch("w", src="a", device="cuda:0"))[1].get(),
                sent[[2]].astype(np.float64),
            )
            await a.unpublish("w")
            for _ in range(2):
                await a.empty(BULK, "u1", device="cuda:0")
        await eventually(lambda: gpu.cuda.used <= before and not gpu.cuda.pinned)


@pytest.mark.parametrize("stream", ["its own", "the legacy one, beside a blocking one"])
async def test_a_call_on_a_stream_that_a_capture_holds_is_refused(gpu, stream):
    value, captured = gpu.upload(noise()), gpu.cuda.new_stream(0, is_blocking=True)
    async with workers("a") as (a,):
        await a.send("x", noise(seed=1), to="a")
        with capturing(gpu, captured), captured if stream == "its own" else nullcontext():
            for call in (
                a.send("y", value, to="a"),
                a.recv("x", src="a", out=value),
                a.recv("x", src="a", device="cuda:0"),
            ):
                with pytest.raises(**REFUSED):
                    await call
            assert_same(await a.recv("x", src="a"), noise(seed=1))


async def test_a_waiting_recv_allocates_nothing_on_a_stream_that_has_begun_to_capture(gpu):
    async with workers("a") as (a,):
        with (stream := gpu.side_stream()):
            receiving = asyncio.ensure_future(a.recv("x", src="a", device="cuda:0"))
        with capturing(gpu, stream), mock.patch.object(gpu.cuda, "new_array") as allocate:
            await a.send("x", noise(), to="a")
            with pytest.raises(**REFUSED):
                await receiving
        allocate.assert_not_called()
        assert_same(gpu.fetch(await a.recv("x", src="a", device="cuda:0")), noise())


async def test_a_dlpack_producer_is_not_asked_on_a_capturing_stream(gpu):
    class Foreign:
        __dlpack__ = mock.Mock()

        def __dlpack_device__(self):
            return dlpack._CUDA, 0

    async with workers("a") as (a,):
        with (stream := gpu.side_stream()), capturing(gpu, stream), pytest.raises(**REFUSED):
            await a.send("x", Foreign(), to="a")
    Foreign.__dlpack__.assert_not_called()


def test_pytorchs_stream_is_checked_for_dlpack_too_unless_it_is_cupys(gpu, monkeypatch):
    producer, calls = SimpleNamespace(__dlpack__=mock.Mock()), Counter()
    torchs = SimpleNamespace(cuda_stream=gpu.cuda.current_stream(0).ptr)
    monkeypatch.setattr(dlpack.Torch, "streams", lambda _: {0: torchs})
    monkeypatch.setattr(gpu.cuda, "api_calls", calls)
    dlpack._export_on_gpu(producer, 0)
    assert calls["cuStreamIsCapturing"] == 2  # before and after
    torchs.cuda_stream = (stream := gpu.side_stream()).ptr
    with capturing(gpu, stream), pytest.raises(**REFUSED):
        dlpack._export_on_gpu(producer, 0)
    producer.__dlpack__.assert_called_once()


@pytest.fixture
def pinned(gpu, monkeypatch):
    """A tensor that PyTorch takes to be pinned, with its streams on the simulated GPU."""
    torch = pytest.importorskip("torch")

    def current_stream(index=None):
        stream = gpu.cuda.current_stream(0)

        def record_event():
            gpu.cuda.captures.meet("record_event")
            (event := gpu.cuda.new_event(0)).record(stream)
            return SimpleNamespace(query=lambda: gpu.cuda.captures.meet("query") or event.done())

        return SimpleNamespace(device_index=0, cuda_stream=stream.ptr, record_event=record_event)

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", current_stream)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: True)
    return torch.zeros(BULK, dtype=torch.uint8)


async def send_behind_a_slow_copy(gpu, node, pinned):
    gpu.write_slowly(gpu.upload(noise(8)), noise(8), 0.02)
    gpu.cuda.current_stream(0).queue(lambda: pinned.fill_(7))
    await node.send("x", pinned, to="a")
    assert (await node.recv("x", src="a") == 7).all()


async def test_pytorchs_events_leave_a_capture_valid(gpu, pinned):
    async with workers("a") as (a,):
        with capturing(gpu, stream := gpu.side_stream()):
            await send_behind_a_slow_copy(gpu, a, pinned)
            with stream, pytest.raises(**REFUSED):
                await a.send("x", pinned, to="a")


async def test_pinned_tensors_need_no_driver_of_nvidias(gpu, pinned, monkeypatch):
    monkeypatch.setattr(library, "_library", None)
    monkeypatch.setattr(library, "load_library", mock.Mock(side_effect=OSError))
    async with workers("a") as (a,):
        await send_behind_a_slow_copy(gpu, a, pinned)
