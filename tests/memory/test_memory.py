"""The memory limit, the pool, and handing memory over."""

import asyncio
import gc
import os
import threading
import weakref

import numpy as np
import pytest

import tensorex as tx
from tensorex.memory import pool as pool_module
from tensorex.memory.pool import Pool
from tensorex.memory.slabs import SharedSlab, block_at
from tests.harness import BULK, Daemon, Program, assert_same, eventually, noise, until_stat, workers

pytestmark = pytest.mark.anyio
MIB = 1 << 20


async def test_send_waits_for_room():
    async with workers("a", "b", memory=2 * BULK) as (a, b), tx.connect(a.address) as client:
        for sender in (a, client):
            for seed in range(2):
                await sender.send("x", noise(seed=seed), to="b")
            with pytest.raises(tx.DeadlineExceededError):
                await sender.send("x", noise(seed=9), to="b", timeout=0.05)
            third = asyncio.create_task(sender.send("x", noise(seed=2), to="b"))
            assert (await a.stats()).buffered_bytes == 2 * BULK
            for seed in range(3):
                assert_same(await b.recv("x", src="a"), noise(seed=seed))
            await third


async def test_two_full_daemons_do_not_deadlock():
    async with (
        workers("a", "b", memory=BULK, transports=["tcp"]) as (a, b),
        tx.connect(a.address) as left,
        tx.connect(b.address) as right,
    ):
        await asyncio.gather(left.send("x", noise(), to="b"), right.send("x", noise(), to="a"))
        got = await asyncio.gather(left.recv("x", src="b"), right.recv("x", src="a"))
        assert_same(got, [noise(), noise()])


async def test_results_and_lent_values_do_not_count():
    async with workers("a", "b", memory=BULK) as (a, b):
        kept = []
        for seed in range(4):
            await a.send("x", noise(seed=seed), to="b")
            kept.append(await b.recv("x", src="a"))
        assert_same(kept, [noise(seed=seed) for seed in range(4)])
        await asyncio.gather(a.send("x", kept, to="b", mode="lend"), b.recv("x", src="a"))


@pytest.mark.parametrize("transport", ["shm", "cma", "tcp", "grpc"])
async def test_nothing_keeps_a_tensor_after_its_call(transport):
    gc.disable()  # a cycle that waits for the collector is a leak too
    try:
        async with workers("a", "b", transports=[transport]) as (a, b):
            value, out = noise(), noise()
            await asyncio.gather(
                a.send("x", value, to="b", mode="lend"), b.recv("x", src="a", out=out)
            )
            references = [weakref.ref(value), weakref.ref(out)]
            del value, out
            await eventually(lambda: not any(each() is not None for each in references))
    finally:
        gc.enable()


async def test_the_pools_stay_one_slab_in_a_steady_exchange():
    with Daemon("a") as daemon:
        async with tx.connect(daemon.address) as client:
            for _ in range(60):
                await client.send("x", np.zeros(16 * MIB, np.uint8), to="a")
                await client.recv("x", src="a")
            assert (await client.stats()).pool_bytes == 128 * MIB


async def test_given_pool_memory_crosses_two_daemons_with_no_copy():
    receiver = """
        async def main():
            async with tx.connect(argv[0]) as node:
                (await node.recv("x", src="a"))[-1] = 42
        asyncio.run(main())
    """
    with Daemon("a") as a, Daemon("b", peers={"a": a.address}) as b:
        async with tx.connect(a.address) as node:
            array = await node.empty((512, 512), "float32")
            array[...] = 0
            await node.send("x", array, to="b", mode="give")
            with Program(receiver, b.address) as program:
                await program.succeeds()
            assert (array[-1] == 42).all()  # a user must not look, but this shows one memory


async def test_a_result_outlives_the_worker_whose_memory_it_was():
    with Daemon("a") as daemon:
        async with tx.connect(daemon.address) as first:
            await first.send("x", noise(), to="a")
            result = await first.recv("x", src="a")
        async with tx.connect(daemon.address) as second:
            for seed in range(1, 4):
                await second.send("x", noise(seed=seed), to="a")
                await second.recv("x", src="a")
    assert_same(result, noise())


async def test_passing_one_block_to_and_fro_builds_no_chain():
    echo = """
        with tx.blocking.Worker("b", peers={"a": argv[0]}) as node:
            for _ in range(50):
                array = node.recv("x", src="a")
                array += 1
                node.send("x", array, to="a", mode="give")
    """
    async with workers("a") as (a,):
        with Program(echo, a.address) as program:
            array = await a.empty(MIB, "u1")
            array[...] = 0
            block = block_at(array.ctypes.data, MIB)
            for _ in range(50):
                await a.send("x", array, to="b", mode="give")
                array = await a.recv("x", src="b")
            assert (array == 50).all()
            assert block_at(array.ctypes.data, MIB) is block is not None
            await program.succeeds()


async def test_the_pool_reuses_a_block_only_after_its_last_view(monkeypatch):
    pool = Pool(SharedSlab.create, 4 * MIB, idle_limit=4 * MIB)
    block = await pool.allocate(3 * MIB)
    address, view = block.address, np.asarray(block.region())[5:]
    del block
    assert (await pool.allocate(3 * MIB)).address != address
    del view
    pieces = [await pool.allocate(MIB) for _ in range(8)]
    assert pool.nbytes == 8 * MIB
    del pieces
    assert (await pool.allocate(4 * MIB)).nbytes == 4 * MIB
    assert pool.nbytes == 8 * MIB
    monkeypatch.setattr(pool_module, "IDLE_SECONDS", 0)
    pool.trim()
    assert pool.nbytes == 4 * MIB
    monkeypatch.setattr(pool_module, "LONG_IDLE_SECONDS", 0)
    pool.trim()
    assert pool.nbytes == 0


async def test_workers_that_come_and_go_leave_no_descriptors_or_tasks():
    async def visit():
        for transport in ("shm", "cma", "tcp"):
            async with workers("a", "b", transports=[transport]) as (a, b):
                async with tx.connect(b.address) as client:
                    await a.send("x", noise(), to="b")
                    await client.recv("x", src="a")
                await until_stat(a, "leases", 0)

    def census():
        gc.collect()
        lanes = [thread for thread in threading.enumerate() if thread.name == "tensorex-tcp"]
        return len(os.listdir("/proc/self/fd")), len(asyncio.all_tasks()), len(lanes)

    await visit()
    before = census()
    for _ in range(3):
        await visit()
    await eventually(lambda: all(now <= then for now, then in zip(census(), before, strict=True)))


async def test_concurrent_sends_share_a_slab():
    async with workers("a") as (a,):
        await asyncio.gather(*(a.send(f"t{i}", noise(100_000), to="a") for i in range(100)))
        assert (await a.stats()).pool_bytes == 128 * MIB
        await a.cleanup(None)


async def test_a_small_value_passes_a_large_one_that_waits_for_room():
    async with workers("a", memory=BULK + 8) as (a,):
        await a.send("x", noise(), to="a")
        waiting = asyncio.create_task(a.send("x", noise(), to="a"))
        # It takes some turns of the loop to reach its wait, and no statistic shows that it has.
        assert not (await asyncio.wait([waiting], timeout=0.05))[0]
        for _ in range(20):  # in case one slow turn took all of that time
            await asyncio.sleep(0)
        await a.send("go", noise(8), to="a", timeout=2)
        assert not waiting.done()
        await asyncio.gather(waiting, *(a.recv(name, src="a") for name in ("go", "x", "x")))
