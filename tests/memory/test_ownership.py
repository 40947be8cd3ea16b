"""Whose memory it is: across a fork, after a call that failed, and where leaves overlap."""

import os
import textwrap
from contextlib import AsyncExitStack

import numpy as np
import pytest

import tensorex as tx
from tests.api.test_blocking import passes
from tests.certificates import Authority
from tests.harness import BULK, Daemon, Process, Program, assert_same, noise, workers

pytestmark = pytest.mark.anyio
MIB = 1 << 20


def fork(check):
    """Returns a function that has the child run `check`, and says whether that held."""
    wait, go = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.close(go)  # so that the parent's death ends the wait too
            os.read(wait, 1)
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)

    def finish():
        os.write(go, b"!")
        return os.waitpid(pid, 0)[1] == 0

    return finish


TWO_CLIENTS = """
    from tests.memory.test_ownership import fork

    async def receive_at_once(clients):
        for seed, client in enumerate(clients):
            await client.send(f"x{seed}", noise(seed=seed), to="a")
        calls = [client.recv(f"x{seed}", src="a") for seed, client in enumerate(clients)]
        receiving = asyncio.gather(*calls)
        while not receiving.done():
            time.sleep(0.01)  # the daemon answers both meanwhile, so they keep in step
            await asyncio.sleep(0)
        return list(receiving.result())

    async def main(scenario):
        async with tx.connect(argv[0]) as first, tx.connect(argv[0]) as second:
            await scenario([first, second])

    sent = [noise(seed=0), noise(seed=1)]
"""


async def test_a_childs_writes_reach_no_result_of_two_clients_that_received_at_once():
    source = """
    async def scenario(clients):
        results = await receive_at_once(clients)
        assert fork(lambda: [result.fill(0) for result in results])()
        assert all(map(np.array_equal, results, sent)), "the child wrote to its parent's result"
    asyncio.run(main(scenario))
    """
    with Daemon("a") as daemon:
        await passes(TWO_CLIENTS + source, daemon.address)


async def test_a_child_keeps_the_results_of_two_clients_that_received_at_once():
    source = """
    import gc
    async def scenario(clients):
        results = await receive_at_once(clients)
        child_agrees = fork(lambda: all(map(np.array_equal, results, sent)))
        results.clear()
        await asyncio.sleep(0)  # the loop still holds the calls that returned them
        gc.collect()
        kept = []
        for client in clients * 3:
            await client.send("y", noise(seed=9), to="a")
            kept.append(await client.recv("y", src="a"))
        assert child_agrees(), "the child's result was recycled"
    asyncio.run(main(scenario))
    """
    with Daemon("a") as daemon:
        await passes(TWO_CLIENTS + source, daemon.address)


@pytest.mark.parametrize("kind", ["handed over", "copied", "empty"])
async def test_after_a_fork_a_parent_changes_and_sends_an_array_and_its_child_sees_none_of_it(
    through, kind
):
    source = """
        from tests.memory.test_ownership import fork
        address, through, kind = argv

        async def main():
            embedded = through == "workers"
            node = tx.Worker("b", peers={"a": address}) if embedded else tx.connect(address)
            async with node, tx.connect(address) as other:
                async def receive(seed, out=None, to=(node.name,)):
                    await other.send("in", noise(seed=seed), to=list(to))
                    return await node.recv("in", src="a", out=out)

                async def make():
                    if kind == "empty":
                        array = await node.empty(BULK, np.uint8)
                        array[:] = noise()
                        return array
                    # A value that has two receivers is not handed over.
                    return await receive(0, to=[node.name, "nobody"][: 1 + (kind == "copied")])

                arrays = filled, written = [await make(), await make()]
                first = fork(lambda: np.array_equal(filled, noise()))
                second = fork(lambda: np.array_equal(written, noise()))
                assert await receive(1, out=filled) is filled
                written[:] = noise(seed=2)
                assert first(), "the parent's recv changed the child's array"
                assert second(), "the parent's write changed the child's array"

                # These pass through the daemon's process, which must see the new contents.
                later = [await receive(3)]
                for seed, array in enumerate(arrays, 1):
                    for mode in ("copy", "lend", "give"):
                        sending = node.send("out", array, to="a", mode=mode)
                        _, got = await asyncio.gather(sending, other.recv("out", src=node.name))
                        assert_same(got, noise(seed=seed))
                later += [await receive(seed) for seed in (4, 5)]
                assert_same(later, [noise(seed=seed) for seed in (3, 4, 5)])
        asyncio.run(main())
    """
    with Daemon("a") as daemon:
        await passes(source, daemon.address, through, kind)


@pytest.mark.parametrize("ending", ["timeout", "cancel"])
@pytest.mark.parametrize("path", ["staged", "one worker", "client", "tls"])
async def test_a_tensor_may_be_freed_once_its_lend_has_failed(path, ending, tmp_path):
    source = """
        import torch
        from functools import partial
        from tests.stalls import end_in_mid_copy
        path, ending = argv

        async def main():
            through = "clients" if path == "client" else "workers"
            async with nodes(through, "a", "b") as (a, b):
                b = a if path == "one worker" else b
                lend = partial(a.send, "x", to=b.name, mode="lend")
                await asyncio.gather(lend(noise()), b.recv("x", src="a"))  # connects the transport
                tensor = torch.ones(40 << 20, dtype=torch.uint8)  # so large that freeing unmaps it
                receiving = asyncio.create_task(b.recv("x", src="a"))
                span = tensor.data_ptr(), tensor.nbytes
                stall = await end_in_mid_copy(partial(lend, tensor), *span, ending)
                tensor.untyped_storage().resize_(0)
                stall.release()
                await lend(noise(seed=1))
                assert_same(await receiving, noise(seed=1))
                assert not stall.late, "a thread read the tensor after its lend had ended"
        asyncio.run(main())
    """
    env = {"TENSOREX_TRANSPORTS": "tcp" if path == "tls" else "shm", "PYTHONFAULTHANDLER": "1"}
    if path == "tls":
        files = Authority(tmp_path).issue("127.0.0.1")
        env |= {f"TENSOREX_{name.upper()}": str(file) for name, file in files.items()}
    with Program(source, path, ending, env=env) as program:
        await program.succeeds()


@pytest.mark.parametrize("path", ["shm", "one worker", "one daemon", "two daemons"])
async def test_overlapping_views_that_are_given_arrive_apart(path):
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        if path in ("shm", "one worker"):
            names = "ab" if path == "shm" else "a"
            ends = await enter(workers(*names, transports=["shm"]))
        else:
            daemons = [stack.enter_context(Daemon("a"))]
            if path == "two daemons":
                daemons.append(stack.enter_context(Daemon("b", peers={"a": daemons[0].address})))
            ends = [await enter(tx.connect(each.address)) for each in (daemons[0], daemons[-1])]
        sender, receiver = ends[0], ends[-1]
        expected = noise(BULK, dtype=np.int64)
        tokens = await sender.empty(expected.shape, expected.dtype)
        tokens[:] = expected
        batch = {"inputs": tokens[:-1], "labels": tokens[1:]}
        await sender.send("x", batch, to=receiver.name, mode="give")
        got = await receiver.recv("x", src="a")
        assert_same(got, {"inputs": expected[:-1], "labels": expected[1:]})
        got["labels"][:] = -100
        assert_same(got["inputs"], expected[:-1])


@pytest.mark.parametrize("nbytes", [8 * MIB, 40 * MIB], ids=["with the loop", "threads alone"])
async def test_a_copy_whose_thread_cannot_start_fails_and_stops_writing(nbytes):
    # A process of its own has no idle threads, and can be told that it has cores for several.
    cores = "import os; os.sched_getaffinity = lambda _: {0, 1, 2, 3}\n"
    source = """
        import threading
        from unittest.mock import patch
        from tests.stalls import LINGER, stalled

        def start_only_one(thread):
            if started:
                stall.reached.wait(0.2)  # so that the first is at work
                raise RuntimeError("can't start new thread")
            started.append(start(thread))

        async def main():
            global stall
            async with tx.Worker("b", peers={"a": argv[0]}, transports=["shm"]) as b:
                await b.recv("first", src="a")  # connects the transport
                out, error = np.zeros(int(argv[1]), np.uint8), None
                with stalled(out.ctypes.data, out.nbytes, LINGER) as stall:
                    with patch("threading.Thread.start", start_only_one):
                        try:
                            await b.recv("x", src="a", out=out)
                        except Exception as raised:
                            error = raised
                    out[:] = 0
                    stall.release()
                    await asyncio.sleep(0.1)
                assert not (stall.late or out.any()), f"`out` was written after {error!r}"
                assert isinstance(error, tx.ResourceExhaustedError), repr(error)
                assert_same(await b.recv("x", src="a"), noise(out.nbytes))

        start, started = threading.Thread.start, []
        asyncio.run(main())
    """
    async with workers("a") as (a,):
        await a.send("first", noise(100_000), to="b")
        await a.send("x", noise(nbytes), to="b")
        text = cores + Program.PRELUDE + textwrap.dedent(source)
        with Process("-c", text, a.address, nbytes) as program:
            await program.succeeds()


async def test_a_ttl_never_ends_early_under_uvloop():
    await passes("""
        import uvloop
        async def main():
            async with tx.Worker("a", linger=0) as a:
                for index in range(100):
                    ttl = 0.002 + index * 1e-5  # its timers count whole milliseconds
                    began = time.monotonic()
                    await a.send(f"x{index}", noise(8), to="a", ttl=ttl)
                    while (await a.stats()).buffered_bytes:
                        await asyncio.sleep(0)
                    lasted = time.monotonic() - began
                    assert lasted >= ttl, f"a ttl of {ttl:.5f} s ended after {lasted:.5f} s"
        uvloop.run(main())
    """)
