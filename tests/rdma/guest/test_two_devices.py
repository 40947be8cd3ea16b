"""Two more Soft-RoCE devices, each of which reaches only itself, as on a fabric of rails."""

import asyncio
import subprocess
import sys
import time
from collections import Counter
from ipaddress import IPv6Address
from pathlib import Path

import numpy as np
import pytest

from tensorex.errors import TransportError
from tensorex.transports.rdma.device import ports, verbs
from tensorex.transports.rdma.device.queues import QueuePair, find_route
from tensorex.transports.rdma.paths import path, reads
from tests.harness import assert_same, eventually, noise, workers
from tests.rdma.guest.support import MIB, Ends, lend, session_of, until_wired

pytestmark = pytest.mark.anyio
DEVICES = {"rxe1": "10.78.0.1/24", "rxe2": "10.79.0.1/24"}
LARGE = 64 * MIB
PACKET_BYTES = 4096
BOTH = ["rdma", "tcp"]


def run(command):
    return subprocess.run(command.split(), check=True, capture_output=True, text=True, timeout=120)


def set_address(change, device):
    run(f"ip address {change} {DEVICES[device]} dev {device}-eth")


@pytest.fixture(scope="module")
def added():
    for device in DEVICES:
        run(f"ip link add {device}-eth mtu 9000 up type dummy")
        Path(f"/proc/sys/net/ipv6/conf/{device}-eth/disable_ipv6").write_text("1")  # no other GID
        set_address("add", device)
        run(f"rdma link add {device} type rxe netdev {device}-eth")
    yield
    for device in DEVICES:
        run(f"rdma link delete {device}")  # which waits until no process has it open
        run(f"ip link delete {device}-eth")


@pytest.fixture(autouse=True)
def two_devices(added, monkeypatch):
    monkeypatch.setenv("NCCL_IB_HCA", "^=rxe0")
    monkeypatch.setattr(path, "OVERDUE_SECONDS", 10)  # an emulated device is slow to answer
    for device in DEVICES:
        run(f"ip link set {device}-eth up")
        set_address("replace", device)


@pytest.fixture(scope="module")
def sent():
    return noise(LARGE)


def packets():
    """By the devices' own counters."""
    counter = "/sys/class/infiniband/{}/ports/1/hw_counters/rcvd_pkts"
    return np.array([int(Path(counter.format(device)).read_text()) for device in DEVICES])


async def carried_by(node):
    return (await node.stats()).bytes_received


@pytest.fixture
def in_mid_transfer(monkeypatch):
    """Calls back once a device has read a part of its stripe, and has more posted."""
    monkeypatch.setattr(reads, "IN_FLIGHT_SECONDS", 0)
    monkeypatch.setattr(reads, "LEAST_IN_FLIGHT_BYTES", 4 * MIB)
    post, posts = verbs.post_reads, Counter()

    def arrange(fault):
        def post_and_strike(queue_pair, columns, label):
            post(queue_pair, columns, label)
            posts[queue_pair] += 1
            if posts[queue_pair] == 16:  # of 32, so the other has not finished either
                monkeypatch.setattr(verbs, "post_reads", post)
                fault()

        monkeypatch.setattr(verbs, "post_reads", post_and_strike)

    return arrange


async def test_each_device_carries_a_third_of_a_large_value(sent):
    out, before = np.zeros_like(sent), packets()
    async with workers("a", "b", transports=["rdma"]) as (a, b):
        await lend(a, b, sent, out)
        by_nic = (await b.stats()).nic_bytes_received
    assert_same(out, sent)
    assert (packets() - before).min() * PACKET_BYTES >= LARGE / 3
    assert sorted(by_nic) == list(DEVICES) and min(by_nic.values()) >= LARGE / 3


@pytest.mark.parametrize("failing", DEVICES, ids=["with the wire", "without the wire"])
async def test_a_device_that_goes_down_in_mid_transfer_loses_nothing(
    sent, in_mid_transfer, failing
):
    out = np.zeros_like(sent)
    async with workers("a", "b", transports=BOTH) as (a, b):
        async with b.receiver("first", src="a"):
            await until_wired(a, b)
        session = session_of(b)
        in_mid_transfer(lambda: run(f"ip link set {failing}-eth down"))
        await lend(a, b, sent, out)
        assert_same(out, sent)
        assert await carried_by(b) == {"rdma": LARGE}
        assert session.closed == (failing == "rxe1")
        assert (await b.stats()).nic_bytes_received[failing] < LARGE / 2


async def test_tcp_takes_over_from_both_and_rdma_is_back_within_a_minute(sent, in_mid_transfer):
    out = np.zeros_like(sent)
    async with workers("a", "b", transports=BOTH) as (a, b):
        in_mid_transfer(lambda: [set_address("delete", device) for device in DEVICES])
        await lend(a, b, sent, out)
        assert_same(out, sent)
        assert await carried_by(b) == {"tcp": LARGE}
        out[:] = 0

        async with a.sender("stream", to="b") as sender, b.receiver("stream", src="a") as receiver:
            await eventually(lambda: session_of(b).reads_by == "tcp")
            session, tcp_wires = session_of(b), [session_of(each).writer.wire for each in (a, b)]
            for device in DEVICES:
                set_address("add", device)
            deadline, seed = time.monotonic() + 60, 0
            while (await b.stats()).peers[0].transport != "rdma" or session.reads_by != "rdma":
                assert time.monotonic() < deadline
                for each in range(seed, seed := seed + 4):  # some are under way as the wire changes
                    await sender.send(noise(70_000, each))
                await asyncio.sleep(0.5)
                for each in range(seed - 4, seed):
                    assert_same(await receiver.recv(), noise(70_000, each))
                assert_same(await lend(a, b, sent[: 3 * MIB]), sent[: 3 * MIB])
            await eventually(lambda: all(wire._closed for wire in tcp_wires))
            assert not session.closed
        assert not out.any(), "something wrote to it after its call"


async def test_a_gid_that_has_moved_is_followed(monkeypatch):
    monkeypatch.setenv("RDMA_DEVICE", "rxe1")
    sent, out = noise(MIB), np.zeros(MIB, np.uint8)
    async with Ends() as ends:
        (device,) = ends.transports[1].host.devices
        index = device.port.gid.table_index
        set_address("delete", "rxe1")  # the connection keeps the old entry's slot taken
        await eventually(lambda: device.current_port().gid.table_index != index)
        set_address("add", "rxe1")
        await eventually(lambda: device.current_port().gid.address.ipv4_mapped)
        assert device.port.gid.table_index != index
        await ends.disconnect()
        await ends.connect()
        await ends.copy(sent, out)
    assert_same(out, sent)


def test_in_a_container_the_gid_of_its_own_address_is_chosen():
    source = """if True:
        from pyverbs.device import Context
        from tensorex.transports.rdma.device.ports import query_port
        from tensorex.transports.rdma.device.settings import RdmaSettings
        port = query_port(Context(name="rxe1"), 1, RdmaSettings(), "10.78.0.1")
        print(port.gid.address.ipv4_mapped)
    """
    run("ip address add 10.88.0.5/24 dev rxe1-eth")
    script = 'ip link set lo up && ip address add 10.88.0.5/32 dev lo && exec "$0" -c "$1"'
    command = ["unshare", "--net", "sh", "-c", script, sys.executable, source]
    try:
        chosen = subprocess.run(command, capture_output=True, text=True, timeout=300)
    finally:
        run("ip address delete 10.88.0.5/24 dev rxe1-eth")
    assert chosen.stdout == "10.88.0.5\n", chosen.stderr


async def test_an_address_that_nothing_answers_for_fails_without_blocking(monkeypatch):
    monkeypatch.setenv("RDMA_DEVICE", "rxe0")  # on the link to the other guest
    async with Ends() as ends:
        (device,) = ends.transports[0].host.devices
        (pair := QueuePair(device)).close()
        pair.address.gid = IPv6Address("::ffff:10.77.0.99").packed
        finding, turns = asyncio.create_task(find_route(device, pair.address)), 0
        while not finding.done():
            await asyncio.sleep(ports.NEIGHBOUR_SECONDS / 100)
            turns += 1
        with pytest.raises(TransportError, match=r"10\.77\.0\.99: nothing answers"):
            await finding
        assert turns > 2
