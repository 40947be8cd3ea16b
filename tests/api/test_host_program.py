"""What a user's program does around its node: Ctrl-C, late awaits and loaders that fork."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from tests.api.test_blocking import passes
from tests.harness import assert_same, nodes, noise, workers

pytestmark = pytest.mark.anyio
TRANSPORTS = ["shm", "cma", "tcp", "grpc"]


async def test_ctrl_c_at_random_moments_ends_a_call_and_loses_nothing(through):
    source = """
        import warnings
        from tests.interrupts import Rounds
        # Ctrl-C may come between the making of a call and its start.
        warnings.filterwarnings("ignore", "coroutine .* was never awaited")
        with Rounds(argv[0], seed=0) as rounds:
            rounds.run()
    """
    await passes(source, through)


async def test_ctrl_c_that_comes_too_late_for_its_call_follows_the_result():
    await passes("""
        import signal
        from tensorex.api.background import run
        async def ends_all_the_same():
            os.kill(os.getpid(), signal.SIGINT)
            try:
                await asyncio.Event().wait()
            except asyncio.CancelledError:
                return "the value"
        with tx.blocking.Worker("a") as node:
            for afterwards in (lambda: time.sleep(600), lambda: node.recv("x", src="a")):
                result = None
                try:
                    result = run(ends_all_the_same())
                    afterwards()
                except KeyboardInterrupt:
                    assert result == "the value"
                time.sleep(0.1)  # it comes once
    """)


SMALL_VALUES = {
    "array": lambda: noise(16),
    "largest array": lambda: noise(64 << 10),
    "strided array": lambda: noise(64)[::2],
    "tree": lambda: {"step": 1, "small": noise(16), "large": [noise(40 << 10)]},
}


@pytest.mark.parametrize("kind", SMALL_VALUES)
@pytest.mark.parametrize("way", ["name", "channel"])
async def test_a_small_value_is_sent_as_it_was_at_the_call_not_at_the_await(through, way, kind):
    value = SMALL_VALUES[kind]()
    async with nodes(through, "a", "b") as (a, b):
        async with a.sender("c", to="b") as sender, b.receiver("c", src="a") as receiver:
            sending = a.send("x", value, to="b") if way == "name" else sender.send(value)
            if kind == "tree":
                value["step"] = value["small"][:] = value["large"][0][:] = 2
            else:
                value[:] = 2
            await sending
            got = await (b.recv("x", src="a") if way == "name" else receiver.recv())
        await a.cleanup(None)  # the channel's end
    assert_same(got, SMALL_VALUES[kind]())


TRAINER = """
    import itertools, logging, threading, torch, warnings
    from concurrent.futures import ThreadPoolExecutor
    warnings.filterwarnings("ignore", "This DataLoader will create")  # on a machine with one core
    over, rounds = threading.Event(), {}

    def trade(transport, node):
        with node.sender("c", to="far") as sender, node.receiver("c", src="far") as receiver:
            for seed in itertools.count():
                value = noise([16, 200_000, BULK][seed % 3], seed)
                sender.send(value)
                node.send("k", value, to="far", mode="lend")
                assert_same(receiver.recv(out=np.zeros_like(value)), value)
                assert_same(node.recv("k", src="far"), value)
                assert_same(node.fetch("v", src="far"), (1, noise()))
                rounds[transport] = seed + 1
                if over.is_set():
                    return node.flush()

    def await_a_round_of_each():
        before = dict(rounds)
        while any(rounds.get(transport) == before.get(transport) for transport in nodes):
            time.sleep(0.005)
            assert not any(trader.done() for trader in traders)

    nodes = {
        transport: tx.blocking.Worker("near", peers={"far": address}, transports=[transport])
        for transport, address in (argument.split("=") for argument in argv)
    }
    # The children read results, which lie in the pool or were handed over.
    rows = [torch.from_numpy(node.recv("rows", src="far")).view(8, -1) for node in nodes.values()]
    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(*rows), 2, num_workers=2, multiprocessing_context="fork"
    )
    with ThreadPoolExecutor(len(nodes)) as threads:
        traders = [threads.submit(trade, *each) for each in nodes.items()]
        try:
            await_a_round_of_each()
            logging.basicConfig(level=logging.INFO)  # which tells of a connection that breaks
            for epoch in range(3):
                batches = iter(loader)
                await_a_round_of_each()  # while the children live
                for parts in zip(*batches):
                    assert_same(torch.cat(parts).numpy().ravel(), noise())
        finally:
            over.set()
            for trader in traders:
                trader.result()
    logging.disable()
    for transport, node in nodes.items():
        assert node.stats().bytes_received[transport] > rounds[transport] * BULK
"""


async def test_a_data_loader_forks_while_every_transport_is_in_use():
    async def echo_by_name(node):
        while True:
            await node.send("k", await node.recv("k", src="near"), to="near")

    async def echo_on_channel(node):
        async with node.sender("c", to="near") as sender:
            async with node.receiver("c", src="near") as receiver:
                async for value in receiver:
                    await sender.send(value)

    async with AsyncExitStack() as stack:
        far, echoes = {}, []
        for transport in TRANSPORTS:
            (node,) = await stack.enter_async_context(workers("far", transports=[transport]))
            await node.send("rows", noise(), to="near")
            await node.publish("v", noise(), version=1)
            far[transport] = node
            echoes += map(asyncio.create_task, (echo_by_name(node), echo_on_channel(node)))
        await passes(TRAINER, *(f"{name}={node.address}" for name, node in far.items()))
        for echo in echoes:
            echo.cancel()
        await asyncio.gather(*echoes, return_exceptions=True)
        for node in far.values():
            await node.unpublish("v")
            await node.cleanup(None)
