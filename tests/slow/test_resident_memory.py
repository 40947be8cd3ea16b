"""Resident memory follows `memory` and the results that are held, by the kernel's own figures."""

import asyncio
import time
from contextlib import AsyncExitStack

import numpy as np
import pytest

import tensorex as tx
from tensorex.memory.results import split_blocks
from tensorex.memory.slabs import block_at
from tests.harness import (
    Daemon,
    Program,
    assert_same,
    eventually,
    nodes,
    noise,
    until_stat,
    workers,
)
from tests.kernel import memfd_bytes, private_bytes

pytestmark = pytest.mark.anyio
MIB = 1 << 20


async def test_results_of_clients_that_close_before_they_drop_them_are_freed():
    with Daemon("a", memory="64MiB") as daemon:
        async with tx.connect(daemon.address) as sender:
            for number in range(8):
                await sender.send("large", noise(40 * MIB, number), to="a")
                await sender.send("small", noise(100_000, number), to="a")
                async with tx.connect(daemon.address) as client:
                    result = await client.recv("large", src="a")
                await until_stat(sender, "leases", 0)
                assert_same(result, noise(40 * MIB, number))
                del result
            held = memfd_bytes(daemon.popen.pid)
            assert held <= 128 * MIB
            assert (await sender.stats()).shared_bytes == pytest.approx(held, abs=MIB)
            for number in range(8):
                assert_same(await sender.recv("small", src="a"), noise(100_000, number))


@pytest.mark.parametrize("through", ["worker", "daemon"])
async def test_forks_pin_a_batch_only_while_a_child_may_read_it(through):
    source = """
        from tests.kernel import memfd_bytes
        connect = tx.blocking.connect
        with connect(argv[0]) if argv[0] else tx.blocking.Worker("a", memory="64MiB") as node:
            kept, children = [], []
            for epoch in range(12):
                node.send("x", [noise(30 << 20, epoch), noise(100_000, epoch)], to="a")
                batch, small = node.recv("x", src="a")
                kept.append(small)
                ends = os.pipe()
                if not (child := os.fork()):
                    os.dup2(ends[0], 0)
                    os.closerange(3, 4096)
                    os.read(0, 1)
                    os._exit(not np.array_equal(batch, noise(30 << 20, epoch)))
                children.append((child, ends[1]))
                del batch
                if len(children) > 1:  # each outlives its batch in the parent by an epoch
                    child, end = children.pop(0)
                    os.write(end, b"!")
                    assert os.waitpid(child, 0)[1] == 0
            os.write(children[0][1], b"!")
            assert os.waitpid(children[0][0], 0)[1] == 0
            print("done")
            input()
            assert_same(kept, [noise(100_000, epoch) for epoch in range(12)])
    """
    with (
        Daemon("a", memory="64MiB") as daemon,
        Program(source, daemon.address if through == "daemon" else "") as program,
    ):
        assert await program.line() == "done"
        await eventually(lambda: memfd_bytes(program.popen.pid) <= 128 * MIB)
        program.tell()
        await program.succeeds()


@pytest.mark.parametrize("transport", ["shm", "cma", "tcp"])
@pytest.mark.parametrize(("images", "label"), [(3 * MIB, 8), (3 * MIB, 40_000), (MIB, 40_000)])
async def test_a_leaf_that_is_kept_pins_no_other(transport, images, label):
    before, labels = memfd_bytes(), []
    async with workers("a", "b", transports=[transport]) as (a, b):
        async with a.sender("x", to="b") as sender, b.receiver("x", src="a") as receiver:
            for number in range(80):
                await sender.send({"images": noise(images), "label": noise(label, number)})
                labels.append((await receiver.recv())["label"])
        assert memfd_bytes() - before < 40 * MIB
    assert_same(labels, [noise(label, number) for number in range(80)])


@pytest.mark.parametrize("growth", [8 << 10, 4 * MIB])
async def test_a_value_that_grows_stays_within_twice_memory(growth):
    before = memfd_bytes()
    async with workers("a", memory=160 * MIB) as (a,):
        for number in range(8):
            await a.send("x", np.zeros(129 * MIB + number * growth, np.uint8), to="a")
            await a.recv("x", src="a")
            assert memfd_bytes() - before <= 2 * 160 * MIB


async def test_a_burst_is_freed_although_a_result_is_kept_in_each_slab():
    before = memfd_bytes()
    async with workers("a", memory=16 * MIB) as (a,):
        results = []
        for number in range(64):
            await a.send("x", np.full(8 * MIB, number, np.uint8), to="a")
            results.append(await a.recv("x", src="a"))
        results = results[::16]
        await eventually(lambda: memfd_bytes() - before <= (32 + 16 + 128) * MIB)
        assert [set(np.unique(each)) for each in results] == [{0}, {16}, {32}, {48}]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("through", ["worker", "daemon"])
async def test_leaves_that_share_a_block_are_freed_apart(through, transport):
    """The others' pages are then used again, which must not harm the leaf that is kept."""
    before, kept = memfd_bytes(), []
    settings = {"memory": "16MiB", "transports": transport}
    async with AsyncExitStack() as stack:
        a = stack.enter_context(Daemon("a", **settings))
        sender = await stack.enter_async_context(tx.connect(a.address))
        if through == "daemon":
            b = stack.enter_context(Daemon("b", peers={"a": a.address}, **settings))
            node = await stack.enter_async_context(tx.connect(b.address))
        else:
            b = tx.Worker("b", peers={"a": a.address}, memory=16 * MIB, transports=[transport])
            node = await stack.enter_async_context(b)
        for number in range(120):
            await sender.send("x", [noise(50_000, number + n) for n in range(64)], to="b")
            kept.append((await node.recv("x", src="a"))[number % 64])
            await sender.send("y", noise(100_000), to="b")  # which fits in the gaps
            assert_same(await node.recv("y", src="a"), noise(100_000))
        await eventually(lambda: memfd_bytes() - before < (32 + 128 + 8) * MIB)
        expected = [noise(50_000, number + number % 64) for number in range(120)]
        assert_same(kept, expected)
        await node.send("back", kept, to="a", mode="give")
        del kept
        assert_same(await sender.recv("back", src="b"), expected)


@pytest.mark.parametrize(
    ("through", "origin"), [("workers", "result"), ("clients", "result"), ("workers", "empty")]
)
async def test_a_given_leaf_that_waits_pins_no_other(through, origin):
    before = memfd_bytes()
    async with nodes(through, "a", "b", memory=8 * MIB) as (a, b):
        for number in range(80):
            if origin == "result":
                await a.send(
                    "x", [noise(70_000, number)] + [noise(70_000) for _ in range(57)], to="b"
                )
                leaf = (await b.recv("x", src="a"))[0]
            else:
                (whole := await b.empty(4 * MIB, np.uint8))[:] = 1
                (leaf := whole[5000:75_000])[:] = noise(70_000, number)
            await b.send("y", leaf, to="a", mode="give")
        await eventually(lambda: memfd_bytes() - before < 160 * MIB)
        for number in range(80):
            assert_same(await a.recv("y", src="b"), noise(70_000, number))


@pytest.mark.parametrize("transport", ["shm", "tcp"])
async def test_leaves_are_freed_apart_after_their_node_has_closed(transport):
    before, trees = memfd_bytes(), []
    async with workers("a", "b", transports=[transport]) as (a, b):
        for _ in range(20):
            await a.send("x", [noise(70_000, number) for number in range(58)], to="b")
            trees.append(await b.recv("x", src="a"))
    kept = [tree[number] for number, tree in enumerate(trees)]
    del trees
    assert memfd_bytes() - before < 16 * MIB
    assert_same(kept, [noise(70_000, number) for number in range(20)])


@pytest.mark.parametrize("is_given", [False, True])
async def test_a_block_is_split_although_a_peer_was_mapping_its_slab(is_given):
    async with workers("a") as (a,):
        await a.send("x", [noise(70_000, number) for number in range(58)], to="a")
        tree = await a.recv("x", src="a")
        with open(block_at(tree[0].ctypes.data, 1).slab.descriptor_to_pass()):
            kept = tree[7]
            del tree
            if is_given:
                await a.send("y", kept, to="a", mode="give")
                del kept
            split_blocks()
            assert (await a.stats()).idle_bytes < MIB
        async with asyncio.timeout(10):
            while (await a.stats()).idle_bytes < 3 * MIB:
                await asyncio.sleep(0.1)
        assert_same(await a.recv("y", src="a") if is_given else kept, noise(70_000, 7))


async def test_a_result_pins_nothing_else_of_a_holder_that_was_killed():
    before = memfd_bytes()
    with Daemon("a") as daemon:
        async with tx.connect(daemon.address) as first, tx.connect(daemon.address) as second:
            for name in ("other", "kept"):
                await first.send(name, noise(60 * MIB if name == "other" else MIB), to="a")
            kept = await second.recv("kept", src="a")
            assert memfd_bytes() - before > 60 * MIB
            daemon.kill()
    async with workers("b"):  # any open node does the housekeeping
        await eventually(lambda: memfd_bytes() - before < 2 * MIB)
    assert_same(kept, noise(MIB))


async def test_trees_of_ever_new_shapes_fill_no_cache():
    leaves = [np.zeros(2, np.float32) for _ in range(20_100)]
    with Daemon("a") as daemon:
        async with tx.connect(daemon.address) as client:
            for number in range(60):
                await client.send("x", leaves[: 20_000 + number], to="a")
                assert len(await client.recv("x", src="a")) == 20_000 + number
                if number == 9:
                    before = private_bytes(daemon.popen.pid)
            assert private_bytes(daemon.popen.pid) - before < 16 * MIB
            await client.send("x", leaves[:20_000], to="a")  # which both ends have forgotten
            assert len(await client.recv("x", src="a")) == 20_000


@pytest.mark.parametrize("mode", ["copy", "lend"])
@pytest.mark.parametrize(
    ("strings", "error"),
    [
        (np.broadcast_to(np.array("a"), (10**6, 10**6)), tx.ResourceExhaustedError),
        (np.broadcast_to(np.array(b"abc"), (10**7, 10**7)), tx.InvalidArgumentError),
        (np.broadcast_to(np.array("a" * 10**6, "T"), (10**6,)), tx.ResourceExhaustedError),
    ],
    ids=["many", "over the limit", "long"],
)
async def test_strings_that_stand_for_terabytes_are_refused_first(strings, error, mode):
    async with workers("a") as (a,):
        with pytest.raises(error, match="GiB"):
            await a.send("x", strings, to="a", mode=mode)
        await a.send("x", few := strings[(slice(2),) * strings.ndim], to="a")
        assert_same(await a.recv("x", src="a"), few)


async def test_relays_and_cached_chunks_share_one_headroom():
    async with workers("a") as (a,), tx.Worker("b", peers={"a": a.address}, memory=32 * MIB) as b:
        async with tx.connect(b.address) as client:
            await a.publish("w", noise(32 * MIB), version=1)
            await client.fetch("w", src="a")
            assert (await b.stats()).headroom_bytes == (await b.stats()).cached_bytes == 32 * MIB
            await a.send("x", noise(24 * MIB), to="b")
            receiving, peak = asyncio.create_task(client.recv("x", src="a")), 0
            deadline = time.monotonic() + 20
            while not receiving.done() and time.monotonic() < deadline:
                peak = max(peak, (await b.stats()).headroom_bytes)
                await asyncio.sleep(0)
            assert_same(await receiving, noise(24 * MIB))
            assert peak <= 32 * MIB
            assert (await b.stats()).cached_bytes <= 8 * MIB
        await a.unpublish("w")


async def test_small_values_of_ever_new_shapes_stop_taking_memory_early():
    program = """
        async def exchange(a, b, sizes):
            for size in sizes:
                await a.send("x", [np.zeros((0, size)), np.zeros((size, 0))], to="b")
                await b.recv("x", src="a")
            gc.collect()
            return sys.getallocatedblocks()

        async def main():
            async with workers("a", "b") as (a, b):
                early = await exchange(a, b, range(2500))
                print(await exchange(a, b, range(2500, 5000)) - early)
        import gc
        asyncio.run(main())
    """
    with Program(program) as process:
        assert int(await process.line()) < 2500
