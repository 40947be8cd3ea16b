"""What the conformance suite leaves out, on the simulated GPU."""

import asyncio
import gc
import threading
import time
from collections import Counter, defaultdict
from unittest import mock

import numpy as np
import pytest

import tensorex as tx
from tensorex.memory.gpu import driver
from tensorex.transports import cuda_ipc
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


@pytest.mark.parametrize("state", ["possible", "already enabled", "impossible", "refused"])
async def test_peer_access_is_asked_for_once_for_each_pair(gpu, monkeypatch, caplog, state):
    enabled, both = set(), {(0, 1), (1, 0)}
    monkeypatch.setattr(driver.cuda(), "_peers_tried", set())
    monkeypatch.setattr(gpu.cuda, "api_calls", Counter())
    monkeypatch.setattr(gpu.cuda, "allows_peer_access", state != "impossible")
    monkeypatch.setattr(gpu.cuda, "peer_access", enabled)
    if state in ("already enabled", "refused"):
        enabled |= both
    if state == "refused":  # with CUDA_ERROR_TOO_MANY_PEERS
        monkeypatch.setattr("tests.simulated.libraries.ALREADY_ENABLED", 711)
    async with workers("a") as (a,):
        for source, target in [(0, 0), (0, 1), (1, 0)] * 2:
            await a.send("x", gpu.upload(noise(MIB), source), to="a")
            assert_same((await a.recv("x", src="a", device=f"cuda:{target}")).get(), noise(MIB))
    assert enabled == (set() if state == "impossible" else both)
    assert gpu.cuda.api_calls["cuCtxEnablePeerAccess"] == len(enabled)
    assert caplog.text.count("through the host") == (2 if state == "refused" else 0)


@pytest.mark.parametrize("ended", ["the lend", "the recv"])
async def test_a_call_outlasts_a_slow_device_copy_that_the_loop_began(gpu, monkeypatch, ended):
    began, may_end, move = threading.Event(), threading.Event(), gpu.cuda.move_bytes

    def slow_move(*arguments):
        began.set()
        may_end.wait(30)
        move(*arguments)

    async with workers("a") as (a,):
        value, out = gpu.upload(noise()), gpu.upload(noise(seed=1))
        await a.send("x", value, to="a")
        await a.recv("x", src="a")  # which leaves an idle stream
        monkeypatch.setattr(gpu.cuda, "move_bytes", slow_move)
        monkeypatch.setattr(gpu.cuda, "api_calls", Counter())
        calls = {
            "the lend": asyncio.ensure_future(a.send("x", value, to="a", mode="lend")),
            "the recv": asyncio.ensure_future(a.recv("x", src="a", out=out)),
        }
        await eventually(began.is_set)
        assert gpu.cuda.api_calls["cuStreamQuery"]
        calls[ended].cancel()
        finished, _ = await asyncio.wait([calls[ended]], timeout=0.05)
        may_end.set()
        assert not finished
        for call in calls.values():
            call.cancel()
        await asyncio.wait(calls.values())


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


async def test_offers_follow_slow_kernels_when_ipc_events_run_out(gpu, monkeypatch):
    """The reader opens the memory on its own GPU, through peer access."""
    source = """
        from tensorex.transports import cuda_ipc
        cuda_ipc.MAX_IPC_EVENTS = 1
        values = [gpu.upload(noise(1 << 17), 1) for _ in range(3)]
        with tx.blocking.Worker("a", peers={"b": argv[0]}) as node:
            for seeds in (range(3), range(3, 6)):  # by the second time, offers come with replies
                sends = []
                for name, seed, value in zip("xyz", seeds, values):
                    gpu.write_slowly(value, noise(1 << 17, seed), 0.05)
                    sends.append(node.send(name, value, to="b", mode="lend", wait=False))
                [send.result() for send in sends]
    """
    monkeypatch.setattr(gpu.cuda, "allows_peer_access", True)
    async with workers("b") as (b,):
        with simulating(source, b.address):
            for seeds in (range(3), range(3, 6)):
                got = await asyncio.gather(*(b.recv(x, src="a", device="cuda:0") for x in "xyz"))
                assert_same(gpu.fetch(got), [noise(1 << 17, seed) for seed in seeds])
            assert (await b.stats()).bytes_received == {"cuda_ipc": 6 << 17}
    assert gpu.cuda.calls["open_event"] == 1


def test_a_gpu_that_has_all_its_ipc_events_in_use_leaves_another_its_own(gpu, monkeypatch):
    monkeypatch.setattr(cuda_ipc, "MAX_IPC_EVENTS", 1)
    monkeypatch.setattr(cuda_ipc, "_ipc_events", defaultdict(list))
    assert [cuda_ipc._ipc_event_behind([], index).event.gpu for index in (0, 1)] == [0, 1]
    with pytest.raises(cuda_ipc._MustWaitError):
        cuda_ipc._ipc_event_behind([], 0)


async def test_two_workers_of_one_process_open_a_holders_event_once(gpu):
    source = """
        from tensorex.transports import cuda_ipc
        cuda_ipc.MAX_IPC_EVENTS = 1
        value = gpu.upload(noise())
        with tx.blocking.Worker("a", peers={"b": argv[0], "c": argv[1]}) as node:
            for seed, to in enumerate("bcc"):
                input()
                gpu.write_slowly(value, noise(seed=seed), 0.2)
                node.send("x", value, to=to, mode="lend")
            input()
    """

    async def receive(node, seed):
        program.tell()
        assert_same(gpu.fetch(await node.recv("x", src="a", device="cuda:0")), noise(seed=seed))

    async with tx.Worker("b") as b, workers("c") as (c,):
        with simulating(source, b.address, c.address) as program:
            await receive(b, 0)
            await receive(c, 1)
            await b.close()
            await receive(c, 2)
            assert gpu.cuda.calls["open_event"] == 1
    await eventually(lambda: not cuda_ipc._opened_events)


def test_the_same_handle_from_another_process_is_another_event(gpu, monkeypatch):
    monkeypatch.setattr(driver.cuda(), "open_event", lambda *_: mock.Mock())
    old, again, new = (cuda_ipc._open_event(each, b"handle", 0) for each in (b"1", b"1", b"2"))
    assert old is again is not new


async def test_an_offer_by_cuda_ipc_does_not_keep_a_value_from_the_host(gpu):
    async with workers("a", "b") as (a, b):
        for device in ("cuda:0", "cpu", "cuda:0"):
            await a.send("x", gpu.upload(noise()), to="b")
            got = await b.recv("x", src="a", device=device)
            assert_same(got if device == "cpu" else got.get(), noise())
        assert (await b.stats()).bytes_received == {"cuda_ipc": 2 * BULK, "shm": BULK}
    assert not cuda_ipc._own_offers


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


async def test_the_stages_of_a_staged_transfer_overlap(gpu):
    """The first upload lasts until later windows have been downloaded, and have crossed."""
    overlapped, move = threading.Barrier(3), gpu.cuda.move_bytes
    uploads = iter(range(3))

    def held_move(ends, size):
        if ends[1][1] is not None and next(uploads, None) is not None:
            overlapped.wait(20)
        move(ends, size)

    async with workers("a", "b", transports=["tcp"]) as (a, b):
        value, out = gpu.upload(noise(24 * MIB)), gpu.upload(np.zeros(24 * MIB, np.uint8))
        with mock.patch.object(gpu.cuda, "move_bytes", held_move):
            lending = a.send("x", value, to="b", mode="lend")
            await asyncio.gather(lending, b.recv("x", src="a", out=out))
        assert next(uploads, None) is None and not overlapped.broken
        assert np.array_equal(out.get(), value.get())


@pytest.mark.parametrize("nbytes", [64, BULK])
async def test_empty_is_safe_from_kernels_that_outlived_the_last_array(gpu, nbytes):
    async with workers("a") as (a,):
        first = await a.empty(nbytes, "u1", device="cuda:0")
        elements, stream = first._elements, gpu.side_stream()
        stream.queue(lambda: time.sleep(0.1))
        stream.queue(lambda: elements.view("u1").fill(1))
        del first
        second = await a.empty(nbytes, "u1", device="cuda:0")
        gpu.write(second, noise(nbytes))
        stream.finish()
        assert_same(second.get(), noise(nbytes))


async def test_small_empty_arrays_share_a_slab_that_goes_with_the_last(gpu):
    async with workers("a") as (a,):
        arrays = [await a.empty(64, "u1", device="cuda:0") for _ in range(100)]
        assert len({array.data.ptr for array in arrays}) == 100
        assert (await a.stats()).device_pool_bytes == 2 * MIB
        slab = gpu.cuda.allocation(arrays[0].data.ptr)
        del arrays
        await eventually(lambda: gpu.cuda.allocation(slab.address) != slab)


async def test_small_empty_arrays_that_are_dropped_one_by_one_share_a_slab(gpu, monkeypatch):
    monkeypatch.setattr("tensorex.api.runner.HOUSEKEEPING_SECONDS", 3600)
    async with workers("a") as (a,):
        addresses = [(await a.empty(64, "u1", device="cuda:0")).data.ptr for _ in range(20)]
        assert len(set(addresses)) == 20
        (slab,) = {gpu.cuda.allocation(address) for address in addresses}
    await eventually(lambda: gpu.cuda.allocation(slab.address) != slab)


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
