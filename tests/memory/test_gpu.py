"""What the conformance suite leaves out, on the simulated GPU."""

import asyncio
import gc
import time
from collections import Counter

import numpy as np
import pytest

import tensorex as tx
from tests.harness import BULK, Daemon, Program, assert_same, eventually, noise, workers
from tests.media import SimulatedDaemon, open_medium

pytestmark = pytest.mark.anyio
MIB = 1 << 20


@pytest.fixture
def gpu(monkeypatch):
    with open_medium("simulated") as medium:
        monkeypatch.setattr(medium.cuda, "calls", Counter())
        yield medium


def simulating(source, *arguments, gpus="0,1"):
    prelude = """
        from tests.media import open_medium
        simulation = open_medium("simulated"); gpu = simulation.__enter__()
    """
    return Program(prelude.rstrip(" ") + source, *arguments, env={"SIMULATED_GPUS": gpus})


async def test_within_one_worker_a_lend_is_one_device_copy(gpu):
    async with workers("a") as (a,):
        for device in (0, 1):
            lending = a.send("x", gpu.upload(noise()), to="a", mode="lend")
            _, got = await asyncio.gather(lending, a.recv("x", src="a", device=f"cuda:{device}"))
            assert got.device.id == device
            assert_same(got.get(), noise())
    assert gpu.cuda.calls == {"device bytes": 2 * BULK}


async def test_a_value_lands_at_out_else_device_else_the_keys_device(gpu):
    on_gpu = "/job:b/task:0/device:GPU:1"
    async with workers("a", "b", "/job:c/device:GPU:1") as (a, b, c):

        async def landed(to, receiving):
            await a.send("x", noise(), to=to)
            got = await receiving
            return "cpu" if isinstance(got, np.ndarray) else got.device.id

        key = "a;0000000000000000;{};x;0:0".format
        assert await landed("b", b.recv("x", src="a")) == "cpu"
        assert await landed(on_gpu, b.recv("x", src="a")) == 1
        assert await landed(on_gpu, b.recv("x", src="a", device="cuda")) == 0
        assert await landed(on_gpu, b.recv("x", src="a", device="cpu")) == "cpu"
        assert await landed(on_gpu, b.recv("x", src="a", framework="numpy")) == "cpu"
        assert await landed("b", b.recv("x", src="a", framework="cupy")) == 0
        assert await landed("b", b.recv("x", src="a", out=noise(), device="cuda:1")) == "cpu"
        assert await landed("b", b.rendezvous().recv(key(on_gpu))) == 1
        assert await landed(on_gpu, b.rendezvous().recv(key("b"))) == "cpu"
        assert await landed("c", c.recv("x", src="a")) == 1


async def test_device_memory_is_a_budget_of_its_own(gpu):
    async with workers("a", memory=1024, device_memory=BULK) as (a,):
        await a.send("x", gpu.upload(noise()), to="a")
        stats = await a.stats()
        assert (stats.buffered_bytes, stats.buffered_device_bytes) == (0, BULK)
        with pytest.raises(tx.DeadlineExceededError):
            await a.send("x", gpu.upload(noise()), to="a", timeout=0.05)
        with pytest.raises(tx.ResourceExhaustedError, match="`device_memory` is 3 MiB"):
            await a.send("x", gpu.upload(noise(2 * BULK)), to="a")
        assert_same(await a.recv("x", src="a"), noise())


async def test_a_full_or_missing_gpu_leaves_the_value_receivable_on_the_host(gpu, monkeypatch):
    async with workers("a", "b") as (a, b):
        await a.send("x", noise(), to="b")
        value = gpu.upload(noise())
        monkeypatch.setattr(gpu.cuda, "capacity", 0)
        for call in (
            b.recv("x", src="a", device="cuda:0"),
            b.empty(1, "f4", device="cuda:0"),
            a.send("y", value, to="b"),
        ):
            with pytest.raises(tx.ResourceExhaustedError, match=r"out of memory.*device='cpu'"):
                await call
        for call in (b.recv("x", src="a", device="cuda:2"), b.empty(1, "f4", device="cuda:2")):
            with pytest.raises(tx.InvalidArgumentError, match="no cuda:2, as this process sees 2"):
                await call
        with pytest.raises(tx.InvalidArgumentError, match="numpy has no tensors on"):
            await b.recv("x", src="a", device="cuda:0", framework="numpy")
        assert_same(await b.recv("x", src="a"), noise())


async def test_without_cupy_the_error_has_the_remedy():
    source = """
        sys.modules["cupy"] = None
        with tx.blocking.Worker("a") as node:
            node.send("x", noise(), to="/job:a/device:GPU:0")
            for options in ({"device": "cuda:0"}, {"framework": "cupy"}, {}):
                print(node.recv("x", src="a", wait=False, **options).exception())
            assert_same(node.recv("x", src="a", device="cpu"), noise())
    """
    with Program(source) as program:
        for _ in range(3):
            assert "need CuPy: install tensorex with its extra `cuda12`" in await program.line()
        await program.succeeds()


async def test_host_tensors_never_load_cupy(tmp_path):
    (tmp_path / "cupy.py").write_text("raise SystemExit('CuPy was imported')")
    source = """
        sys.path.insert(0, argv[0])
        with tx.blocking.Worker("a") as a, tx.blocking.Worker("b", peers={"a": a.address}) as b:
            with tx.blocking.connect(a.address) as client:
                client.send("x", [noise(), client.empty(9, "f4")], to="b")
            b.recv("x", src="a")
            assert "cuda_ipc" not in b.stats().peers[0].refused
    """
    with Program(source, tmp_path) as program:
        await program.succeeds()


@pytest.mark.parametrize("daemon", ["no GPU", "another GPU", "no budget"])
async def test_a_daemon_without_the_gpu_serves_clients_that_have_one(gpu, daemon):
    start = {
        "no GPU": lambda: Daemon("a", env={"CUDA_VISIBLE_DEVICES": ""}),
        "another GPU": lambda: SimulatedDaemon("a", env={"SIMULATED_GPUS": "7"}),
        "no budget": lambda: SimulatedDaemon("a", device_memory=0),
    }[daemon]
    with start() as running:
        async with tx.connect(running.address) as client:
            await client.send("x", gpu.upload(noise()), to="a")
            assert (await client.stats()).buffered_bytes == BULK
            assert_same(gpu.fetch(await client.recv("x", src="a", device="cuda:0")), noise())


async def test_daemons_with_the_gpu_keep_the_value_on_it(gpu):
    with SimulatedDaemon("a") as a, SimulatedDaemon("b", peers={"a": a.address}) as b:
        async with tx.connect(a.address) as sender, tx.connect(b.address) as receiver:
            await sender.send("x", gpu.upload(noise()), to="b")
            assert (await sender.stats()).client_bytes_received == {"cuda_ipc": BULK}
            assert_same(gpu.fetch(await receiver.recv("x", src="a", device="cuda:0")), noise())
            assert (await receiver.stats()).bytes_received == {"cuda_ipc": BULK}
    assert set(gpu.cuda.calls) <= {"device bytes", "open_memory", "close_memory", "open_event"}


async def test_handles_are_opened_once_and_closed_when_their_memory_is_freed(gpu):
    source = """
        with tx.blocking.Worker("a", peers={"b": argv[0]}) as node:
            for seed in range(2):  # the second array gets the first one's address
                value = gpu.upload(noise(seed=9))
                print(value.data.ptr)
                for _ in range(3):
                    gpu.write_slowly(value, noise(seed=seed), 0.05)
                    node.send("x", value, to="b", mode="lend")
                del value
                while gpu.cuda.used:
                    time.sleep(0.01)
            input()
    """
    async with workers("b") as (b,):
        # Its first GPU is our second.
        with simulating(source, b.address, gpus="1,0") as program:
            for seed in (0, 0, 0, 1, 1, 1):
                assert_same(
                    gpu.fetch(await b.recv("x", src="a", device="cuda:0")), noise(seed=seed)
                )
            assert await program.line() == await program.line()
            await eventually(lambda: gpu.cuda.calls["close_memory"] >= 2)
            assert (gpu.cuda.calls["open_memory"], gpu.cuda.calls["open_event"]) == (2, 1)
            assert (await b.stats()).bytes_received == {"cuda_ipc": 6 * BULK}


@pytest.mark.parametrize(
    ("exportable", "gpus", "transport"), [(False, "0", "cuda_ipc"), (True, "7", "shm")]
)
async def test_memory_that_cannot_be_exported_or_opened(gpu, exportable, gpus, transport, caplog):
    source = """
        gpu.cuda.exportable = argv[1] == "True"
        with tx.blocking.Worker("a", peers={"b": argv[0]}) as node:
            for _ in range(2):
                node.send("x", gpu.upload(noise()), to="b", mode="lend")
    """
    async with workers("b") as (b,):
        with simulating(source, b.address, exportable, gpus=gpus) as program:
            for _ in range(2):
                assert_same(gpu.fetch(await b.recv("x", src="a", device="cuda:0")), noise())
            assert (await b.stats()).bytes_received == {transport: 2 * BULK}
            await program.succeeds()
    assert caplog.text.count("by cuda_ipc: the peer's GPU memory cannot be opened") == exportable


async def test_staging_is_pinned_bounded_and_released(gpu):
    await eventually(lambda: not gpu.cuda.pinned)
    sent = noise(300 * MIB)
    async with workers("a", "b", transports=["tcp"]) as (a, b):
        lending = a.send("x", gpu.upload(sent), to="b", mode="lend")
        _, got = await asyncio.gather(lending, b.recv("x", src="a", device="cuda:0"))
        assert np.array_equal(got.get(), sent)
        assert gpu.cuda.calls == {"pinned bytes": 2 * sent.nbytes}
        assert len(gpu.cuda.pinned) > 2 and sum(gpu.cuda.pinned.values()) <= 256 * MIB
    await eventually(lambda: not gpu.cuda.pinned)


async def test_empty_waits_for_kernels_that_outlived_the_last_array(gpu):
    async with workers("a") as (a,):
        first = await a.empty(BULK, "u1", device="cuda:0")
        address, elements = first.data.ptr, first._elements
        with gpu.side_stream():
            stream = gpu.cuda.current_stream(0)
            stream.queue(lambda: time.sleep(0.1))
            stream.queue(lambda: elements.view("u1").fill(1))
        del first
        second = await a.empty(BULK, "u1", device="cuda:0")
        assert second.data.ptr == address
        gpu.write(second, noise())
        stream.finish()
        assert_same(second.get(), noise())


async def test_closing_gives_the_device_memory_back(gpu):
    gc.collect()
    before = gpu.cuda.used
    async with workers("a") as (a,):
        await a.send("x", gpu.upload(noise()), to="a")
        await a.recv("x", src="a")
        assert (await a.stats()).device_pool_bytes >= BULK
    await eventually(lambda: gpu.cuda.used <= before)


async def test_blocking_calls_follow_the_calling_threads_stream():
    source = """
        with tx.blocking.Worker("a") as node, gpu.side_stream():
            value = gpu.upload(noise(seed=1))
            gpu.write_slowly(value, noise(), 0.1)
            node.send("x", value, to="a")
            gpu.write_slowly(value, noise(seed=2), 0.1)
            assert_same(gpu.fetch(node.recv("x", src="a", out=value)), noise())
    """
    with simulating(source) as program:
        await program.succeeds()


async def test_a_sender_whose_gpu_is_full_stages_on_the_host(gpu):
    source = """
        gpu.cuda.exportable = False
        value = gpu.upload(noise())
        gpu.cuda.capacity = 0
        with tx.blocking.Worker("a", peers={"b": argv[0]}) as node:
            node.send("x", value, to="b", mode="lend")
    """
    async with workers("b") as (b,):
        with simulating(source, b.address):
            assert_same(gpu.fetch(await b.recv("x", src="a", device="cuda:0")), noise())
            assert (await b.stats()).bytes_received == {"shm": BULK}


async def test_a_withdrawn_lend_frees_its_receiver_before_its_kernel_ends(gpu):
    source = """
        with tx.blocking.Worker("a", peers={"b": argv[0]}) as node:
            value = gpu.upload(noise())
            node.send("x", value, to="b", mode="lend")
            gpu.write_slowly(value, noise(), 1000)
            assert node.send("x", value, to="b", mode="lend", timeout=0.5, wait=False).exception()
            node.send("x", "next", to="b", mode="lend")
    """
    async with workers("b") as (b,):
        with simulating(source, b.address):
            await b.recv("x", src="a", device="cuda:0")
            assert await b.recv("x", src="a", device="cuda:0") == "next"


async def test_staging_works_if_pinning_is_refused(gpu, monkeypatch, caplog):
    def refuse(*_):
        raise tx.FailedPreconditionError("refused")

    monkeypatch.setattr(gpu.cuda, "pin", refuse)
    async with workers("a", "b", transports=["tcp"]) as (a, b):
        await a.send("x", gpu.upload(noise()), to="b")
        assert_same(await b.recv("x", src="a"), noise())
    assert "cannot be pinned" in caplog.text
