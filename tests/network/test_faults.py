"""Partitions, loss and resets, for keyed calls, channels and fetches at once."""

import asyncio

import pytest

import tensorex as tx
from tests.harness import BULK, patience
from tests.network.flows import LONG, MIXED, Flows, each, outcomes
from tests.network.topology import Network

pytestmark = pytest.mark.anyio


def assert_unavailable(results):
    assert all(isinstance(result, tx.UnavailableError) for result in results), results


async def begin_long_transfers(network, flows):
    network.throttle()
    transfers = await each(flow.begin_long_transfer() for flow in flows)
    assert not any(transfer.done() for transfer in transfers)
    return transfers


async def suffer_partition(network, flows, unheard):
    idle, busy = await flows.of_every_kind(), await flows.of_every_kind()
    calls = await each(flow.await_nothing() for flow in idle)
    calls += [flow.holder("lend_unwanted") for flow in idle if not flow.is_client]
    calls += await begin_long_transfers(network, busy)
    await each(flow.offer(*MIXED) for flow in busy)
    calls += [flow.holder("flush") for flow in busy if flow.way != "fetch" and not flow.is_client]
    network.partition(*unheard)
    assert_unavailable(await outcomes(calls, 10))
    await each(flow.offer(*MIXED) for flow in idle)
    network.unthrottle()
    network.heal()
    await each(flow.finish() for flow in idle + busy)


@pytest.mark.timeout(120)
async def test_full_and_one_way_partitions_fail_calls_and_lose_and_repeat_nothing():
    async def on_its_own_network(*unheard):
        with Network() as network, Flows(network) as flows:
            await suffer_partition(network, flows, unheard)

    async with asyncio.TaskGroup() as group:
        for unheard in (["holder", "reader"], ["holder"], ["reader"]):
            group.create_task(on_its_own_network(*unheard))


async def test_a_partition_of_a_second_fails_nothing(network, flows):
    busy = await flows.of_every_kind()
    transfers = await begin_long_transfers(network, busy)
    network.partition("holder", "reader")
    network.unthrottle()
    await asyncio.sleep(1)
    assert not any(transfer.done() for transfer in transfers)
    network.heal()
    await each(transfers)
    await each(flow.finish() for flow in busy)


async def test_lost_packets_fail_nothing(network, flows):
    network.lose_packets(one_in=64)
    lossy = await flows.of_every_kind() + await flows.of_every_kind(transports=["grpc"])
    await each(flow.pass_on(*[16] * 20, 200_000) for flow in lossy)
    await each(flow.finish() for flow in lossy)
    lost = {side: network.packets_lost(side) for side in network.hosts}
    print("packets lost:", lost)
    assert lost["reader"] > 1000 and lost["holder"] > 100


@pytest.mark.parametrize("data_only", [False, True], ids=["all", "data"])
async def test_resets_in_mid_transfer_fail_nothing(network, flows, data_only):
    await flows.allow_slow_redials()
    busy = await flows.of_every_kind()
    transfers = await begin_long_transfers(network, busy)
    await each(flow.offer(*MIXED) for flow in busy)
    for side in network.hosts:
        assert not any(transfer.done() for transfer in transfers)
        assert network.reset(side, data_only=data_only) >= len(busy)
        await asyncio.sleep(1)
    network.unthrottle()
    await each(transfers)
    await each(flow.finish() for flow in busy)


@pytest.mark.timeout(120)
async def test_a_silent_data_port_leaves_grpc_or_fails_the_call(network, flows):
    await flows.allow_slow_redials()
    idle, busy = await flows.of_every_kind(), await flows.of_every_kind()
    idle_tcp, busy_tcp = [await flows.of_every_kind(transports=["tcp"]) for _ in range(2)]
    transfers = await begin_long_transfers(network, busy + busy_tcp)
    network.silence_data_ports()
    network.unthrottle()
    calls = [*transfers, *(flow.pass_on(BULK) for flow in idle + idle_tcp)]
    results = await outcomes(calls, 3 * patience())
    for flow, result in zip(busy + busy_tcp + idle + idle_tcp, results, strict=True):
        if flow in busy_tcp + idle_tcp:
            assert isinstance(result, tx.TensorexError) and "data port" in str(result), result
        else:
            assert result is None
            if not flow.is_client:
                by_grpc = (await flow.reader("received"))["grpc"]
                assert by_grpc >= (LONG if flow in busy else BULK)
    await each(flow.finish() for flow in idle + busy)
    network.heal()
    await each(flow.finish() for flow in idle_tcp + busy_tcp)
