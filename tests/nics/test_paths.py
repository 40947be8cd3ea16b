"""Whole workers on the model's NICs: what is spread where, and what happens when paths fail."""

import asyncio
import errno
import logging
import sys
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import numpy as np
import pytest

import tensorex as tx
from tensorex.errors import TransportError
from tensorex.net import endpoint, managers
from tensorex.transfer import reader
from tensorex.transports.base import pack
from tensorex.transports.rdma import host, manager
from tensorex.transports.rdma.device import verbs
from tensorex.transports.rdma.paths import finder, matching, path, reads
from tensorex.transports.rdma.registration import quotas, registry
from tensorex.v1.rdma_pb2 import RdmaDevices, RdmaPath, RdmaWireEnd
from tests.harness import assert_same, eventually, noise, until_wire, workers
from tests.media import open_medium
from tests.nics import machines
from tests.nics.model import VerbsError, modelled
from tests.rdma.guest.support import Ends

pytestmark = pytest.mark.anyio
MIB = 2**20
LARGE = 24 * MIB
NETWORK = ["rdma", "tcp"]


@pytest.fixture(autouse=True)
def in_miniature(monkeypatch):
    """Sizes are a thirty-second of the real ones."""
    monkeypatch.setattr(matching, "LEAST_STRIPE_BYTES", MIB)
    monkeypatch.setattr(registry, "STRIPE_BYTES", MIB // 2)
    monkeypatch.setattr(quotas, "READ_WINDOW_BYTES", MIB // 4)
    monkeypatch.setattr(quotas, "_by_limit", {})
    monkeypatch.setattr(path, "SMALL_READ_BYTES", MIB // 4)
    monkeypatch.setattr(path, "OVERDUE_SECONDS", 30)  # no trial is passed over on a busy machine
    monkeypatch.setattr(host, "REFRESH_SECONDS", 0)


@pytest.fixture
def on(tmp_path):
    with ExitStack() as stack:

        def model(*rates, build=machines.without_gpus, **options):
            return stack.enter_context(modelled(build(tmp_path / "sys", *rates), **options))

        yield model


@pytest.fixture
def only_the_network(monkeypatch):
    """The default transports, as between two hosts."""
    kinds = {name: endpoint.TRANSPORTS[name] for name in (*NETWORK, "grpc")}
    monkeypatch.setattr(endpoint, "TRANSPORTS", kinds)


async def lend(a, b, value, out, name="x"):
    await asyncio.gather(
        a.send(name, value, to=b.name, mode="lend"), b.recv(name, src=a.name, out=out)
    )


async def move(a, b, nbytes=LARGE, name="x"):
    out = np.zeros(nbytes, np.uint8)
    await lend(a, b, sent := noise(nbytes), out, name)
    assert_same(out, sent)


def shares(fabric):
    carried = fabric.carried()
    return {
        (int(ours[5:]), int(theirs[5:])): round(nbytes / sum(carried.values()), 2)
        for (ours, theirs), nbytes in carried.items()
        if nbytes > 4096  # the trial transfer
    }


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


async def until_reading(fabric, count):
    """Freeze the links once that many NICs are in the middle of large READs."""
    fabric.speed = 1e-12

    def busy():
        nics = fabric.nics.values()
        return sum(any(pair.posted[0].nbytes > 4096 for pair in nic.busy) for nic in nics) >= count

    await eventually(busy)


def thaw(fabric):
    fabric.speed = 1.0
    for queue_pair in fabric.queue_pairs:
        if queue_pair.posted:
            queue_pair.plan_wake()


async def test_the_first_large_value_is_spread_by_rate_and_registered_about_once(on):
    fabric = on(400, 400, 200, 200, 25)
    sent, out = noise(LARGE), np.zeros(LARGE, np.uint8)
    async with workers("a", "b", transports=["rdma"]) as (a, b):
        await lend(a, b, sent, out)
        assert_same(out, sent)
        kinds = [kind for kind, *_, nbytes in fabric.events if nbytes > 4096]
        assert "register" in kinds[kinds.index("read") :], "registering must overlap the READs"
        registered = sum(event[-1] for event in fabric.events if event[0] == "register")
        assert registered < 1.2 * 2 * LARGE
        assert shares(fabric) == {(0, 0): 0.33, (1, 1): 0.33, (2, 2): 0.17, (3, 3): 0.17}
        await lend(a, b, sent, out)
        assert not [event for event in fabric.events if event[0] == "register"]
        by_nic = (await b.stats()).nic_bytes_received
        assert (by_nic["mlx5_1"], by_nic["mlx5_4"]) == (2 * LARGE // 3, 0)


async def test_one_fast_nic_is_matched_with_two_slower_ones(on, monkeypatch):
    fabric = on(400, 200, 200)
    monkeypatch.setenv("RDMA_DEVICE", "mlx5_0")
    async with workers("a", transports=["rdma"]) as (a,):
        monkeypatch.setenv("RDMA_DEVICE", "mlx5_1,mlx5_2")
        async with tx.Worker("b", peers={"a": a.address}, transports=["rdma"]) as b:
            await move(a, b)
    assert shares(fabric) == {(1, 0): 0.5, (2, 0): 0.5}


async def test_the_chunks_of_a_version_are_spread(on):
    fabric = on(400, 400)
    sent, out = noise(64 * MIB), np.zeros(64 * MIB, np.uint8)
    async with workers("a", "b", transports=["rdma"]) as (a, b):
        await a.publish("w", sent, version=1)
        await b.fetch("w", src="a", out=out)
        assert_same(out, sent)
        assert shares(fabric) == {(0, 0): 0.5, (1, 1): 0.5}
        await a.unpublish("w")


async def test_small_values_open_one_connection(on, monkeypatch):
    fabric = on(build=machines.hgx)
    monkeypatch.setenv("LOCAL_RANK", "5")
    async with workers("a", "b", transports=["rdma"]) as (a, b):
        for _ in range(3):
            await move(a, b, 100_000)
        assert shares(fabric) == {(5, 5): 1}
        assert {pair.nic.name for pair in fabric.queue_pairs} == {"mlx5_5"}


async def test_a_small_value_does_not_wait_behind_a_large_one(on):
    fabric = on(400)
    async with workers("a", "b", transports=["rdma"]) as (a, b):
        await move(a, b, 100_000)
        large = asyncio.create_task(move(a, b, name="large"))
        await until_reading(fabric, 1)
        await eventually(lambda: len(fabric.nics["mlx5_0"].busy) == 2)  # both of its connections
        fabric.speed = 2e-5  # 1 MB/s
        await move(a, b, 70_000)
        assert not large.done()
        thaw(fabric)
        await large


@pytest.mark.parametrize("silence", [0.02, 3600], ids=["refused", "silent"])
async def test_the_pairs_that_reach_each_other_are_found(on, monkeypatch, silence):
    fabric = on(400, 400, 400, 400)
    fabric.reaches = lambda ours, theirs, _: int(ours[5:]) + int(theirs[5:]) == 3
    fabric.silence = silence
    monkeypatch.setattr(path, "OVERDUE_SECONDS", 0.05)
    async with workers("a", "b", transports=["rdma"]) as (a, b):

        async def all_are_used():
            await move(a, b)
            return shares(fabric) == {(0, 3): 0.25, (1, 2): 0.25, (2, 1): 0.25, (3, 0): 0.25}

        await eventually(all_are_used)


async def test_a_spare_nic_serves_if_the_fabric_does_not_reach_the_peer(on, caplog):
    fabric = on(400, 400, 25)
    fabric.reaches = lambda ours, theirs, _: ours == theirs == "mlx5_2"
    async with workers("a", "b", transports=["rdma"]) as (a, b):
        await move(a, b)
    assert shares(fabric) == {(2, 2): 1}
    assert warnings(caplog) == [
        "a peer is read from by mlx5_2, as no path on the fabric reaches it"
    ]


async def test_a_peer_that_no_path_reaches_is_not_tried_one_path_at_a_time(on, monkeypatch):
    fabric, rounds = on(build=machines.hgx), []
    fabric.reaches, fabric.silence = lambda *_: False, 3600
    monkeypatch.setattr(path, "OVERDUE_SECONDS", 0.02)
    monkeypatch.setattr(reads, "_LEAST_TRIAL_SECONDS", 0.2)
    monkeypatch.setenv("RDMA_TIMEOUT", "8")
    try_pairs = finder.PathFinder._try
    monkeypatch.setattr(
        finder.PathFinder,
        "_try",
        lambda self, pairs: rounds.append(len(pairs)) or try_pairs(self, pairs),
    )
    async with workers("a", "b", transports=NETWORK) as (a, b):
        await move(a, b, 3 * MIB)
        assert "made no progress" in (await b.stats()).peers[0].refused["rdma"]
    assert (rounds[0], max(rounds)) == (1, 8)


async def test_a_mended_path_is_retried_though_better_ones_never_work(on, monkeypatch):
    fabric, crossed = on(400, 400, 25), {("mlx5_0", "mlx5_1"), ("mlx5_1", "mlx5_0")}
    reaching = {*crossed, ("mlx5_2", "mlx5_2")}
    fabric.reaches = lambda ours, theirs, _: (ours, theirs) in reaching
    monkeypatch.setattr(path, "RETRY_SECONDS", 0)
    async with workers("a", "b", transports=["rdma"]) as (a, b):

        async def takes(expected):
            await move(a, b)
            await asyncio.sleep(5 * fabric.silence)  # so that every failed path is due again
            return shares(fabric) == expected

        await eventually(lambda: takes({(0, 1): 0.5, (1, 0): 0.5}))
        reaching -= crossed
        await eventually(lambda: takes({(2, 2): 1}))
        reaching |= crossed
        await eventually(lambda: takes({(0, 1): 0.5, (1, 0): 0.5}))


async def test_a_path_that_breaks_only_under_load_waits_longer_each_time(on, monkeypatch):
    fabric, now = on(400), 0.0
    fabric.reaches = lambda ours, theirs, nbytes: nbytes < MIB // 8
    monkeypatch.setattr(path, "time", SimpleNamespace(monotonic=lambda: now))
    async with Ends() as ends:
        (only,) = ends.reader.paths._paths.values()
        for wait in (10, 20, 40):
            await ends.copy(noise(1000), np.zeros(1000, np.uint8))
            with pytest.raises(reads.PathError):
                await ends.copy(noise(MIB), np.zeros(MIB, np.uint8))
            now += wait - 1
            assert not only.is_due
            now += 2
            assert only.is_due
            await only.run_trial(is_extra=False)


async def test_a_holder_with_no_room_for_more_connections_is_read_on_the_first(on, monkeypatch):
    on(400)
    async with workers("a", "b", transports=["rdma"]) as (a, b):
        await move(a, b, 100_000)
        monkeypatch.setattr(manager, "QueuePair", Mock(side_effect=TransportError("no room")))
        await move(a, b)
        assert manager.QueuePair.called


async def test_registrations_are_relaxed_and_only_an_old_kernel_is_protected_from_forks(on):
    fabric = on(400)
    library = verbs.library()
    library.fork_init = Mock()
    async with Ends() as ends:
        await ends.copy(noise(MIB), np.zeros(MIB, np.uint8))
        assert {each.access >> 20 for each in fabric.registered.values()} == {1}
    assert not library.fork_init.called
    library.is_fork_initialized = lambda: verbs.IBV_FORK_DISABLED
    async with Ends():
        assert library.fork_init.called


async def test_malformed_lists_of_devices_and_paths_are_refused(on, monkeypatch):
    on(400)
    async with Ends() as ends:
        with pytest.raises(TransportError, match="no RDMA device number 7"):
            async with ends.holder.offer_on(pack(RdmaPath(holder_device=7)), []):
                pass
        with pytest.raises(TransportError, match="no RDMA device number 7"):
            await ends.holder.answer(pack(RdmaWireEnd(answerer_device=7)))
        for numbers in ([0, 0], [64], [1 << 31]):
            listed = RdmaDevices(devices=[{"number": number} for number in numbers])
            monkeypatch.setattr(ends.holder, "answer", AsyncMock(return_value=listed))
            with pytest.raises(TransportError, match="list of RDMA devices is malformed"):
                await ends.reader.paths.schedule(finder.Demand(holder_gpu=b"another"))


async def test_a_device_that_does_not_open_is_explained(on):
    on(400)
    verbs.library().Context = Mock(side_effect=VerbsError(errno.ENODEV))
    with pytest.raises(tx.FailedPreconditionError, match=r"mlx5_0: cannot open .*/dev/infiniband"):
        await tx.Worker("a", transports=["rdma"])


@pytest.mark.usefixtures("only_the_network")
@pytest.mark.parametrize("reaches", [True, False])
async def test_the_tcp_wire_is_worth_a_warning_only_if_reads_fail_too(on, caplog, reaches):
    on(400).reaches = lambda *_: reaches
    async with workers("a", "b") as (a, b), b.receiver("x", src="a"):
        await until_wire(b, "tcp")
        await eventually(lambda: reaches or warnings(caplog))
        await move(a, b, 3 * MIB, "y")
    assert len(warnings(caplog)) == (not reaches)


@pytest.mark.parametrize("fabric_is", ["whole", "in rails"])
@pytest.mark.parametrize("gpudirect", ["1", "0"])
async def test_gpus_use_their_own_nics(on, monkeypatch, fabric_is, gpudirect):
    fabric = on(build=machines.hgx)
    fabric.reaches = lambda ours, theirs, _: fabric_is == "whole" or ours == theirs
    monkeypatch.setenv("RDMA_GPUDIRECT", gpudirect)
    with open_medium("simulated") as gpu:
        monkeypatch.setattr(gpu.cuda, "peer_memory", True)
        monkeypatch.setattr(
            gpu.cuda, "pci_bus_id", lambda index: fabric.machine.gpus[2 + 4 * index]
        )
        source, out = gpu.upload(noise(9 * MIB), 0), gpu.upload(np.zeros(9 * MIB, np.uint8), 1)
        gpu.cuda.calls.clear()
        async with workers("a", "b", transports=["rdma"]) as (a, b):
            await lend(a, b, source, out)
        assert_same(out.get(), noise(9 * MIB))
        assert gpu.cuda.calls["pinned bytes"] == (0 if gpudirect == "1" else 18 * MIB)
    used = {pair for pair, share in shares(fabric).items() if share}
    assert used == {(6, 2) if fabric_is == "whole" else (2, 2)}


async def test_a_failed_nics_part_moves_and_it_is_used_again_later(on, monkeypatch, caplog):
    fabric = on(400, 400, 400)
    monkeypatch.setattr(path, "RETRY_SECONDS", 0)
    async with workers("a", "b", transports=NETWORK) as (a, b):
        await move(a, b)
        fabric.carried()
        moving = asyncio.create_task(move(a, b))
        await until_reading(fabric, 3)
        fabric.set_link("mlx5_1", None)
        thaw(fabric)
        await moving
        carried = fabric.carried()
        assert set(carried) == {("mlx5_0", "mlx5_0"), ("mlx5_2", "mlx5_2")}
        assert sum(carried.values()) == LARGE
        (warning,) = warnings(caplog)
        assert "others take its part" in warning and "mlx5_1" in warning

        fabric.set_link("mlx5_1", 400)

        async def is_back():
            await move(a, b)
            return shares(fabric) == {(0, 0): 0.33, (1, 1): 0.33, (2, 2): 0.33}

        await eventually(is_back)
        assert (await b.stats()).bytes_received["tcp"] == 0


@pytest.mark.usefixtures("only_the_network")
@pytest.mark.parametrize("fault", ["the links go down", "only empty READs pass"])
async def test_when_every_nic_fails_tcp_takes_over_until_they_are_back(
    on, monkeypatch, caplog, fault
):
    fabric = on(400, 400)
    async with workers("a", "b") as (a, b):
        await move(a, b, 100_000)
        moving = asyncio.create_task(move(a, b))
        await until_reading(fabric, 2)
        fabric.reaches = lambda ours, theirs, nbytes: not nbytes
        for name in fabric.nics:
            fabric.set_link(name, None if fault == "the links go down" else 400)
        thaw(fabric)
        await moving
        assert (await b.stats()).bytes_received["tcp"] == LARGE
        assert not any(pair.posted for pair in fabric.queue_pairs), "a READ outlived the call"
        assert sum("cannot read from a by rdma" in each for each in warnings(caplog)) == 1

        fabric.reaches = lambda *_: True
        for name in fabric.nics:
            fabric.set_link(name, 400)
        monkeypatch.setattr(reader, "RETRY_REFUSED_SECONDS", 0)

        async def is_back():
            await move(a, b, 3 * MIB)  # too large for the wire
            return (await b.stats()).peers[0].transport == "rdma"

        await eventually(is_back)


async def test_a_cancelled_recv_leaves_no_read_on_any_nic(on):
    fabric = on(400, 400, 400, 400)
    sent, out = noise(LARGE), np.zeros(LARGE, np.uint8)
    async with workers("a", "b", transports=["rdma"]) as (a, b):
        await move(a, b, 100_000)
        await a.send("x", sent, to="b")
        receiving = asyncio.create_task(b.recv("x", src="a", out=out))
        await until_reading(fabric, 4)
        receiving.cancel()
        await asyncio.wait([receiving])
        assert not any(pair.posted for pair in fabric.queue_pairs)
        thaw(fabric)
        assert_same(await b.recv("x", src="a"), sent)
        assert not out.any()
    assert (fabric.queue_pairs, fabric.registered) == (set(), {})


@pytest.mark.usefixtures("only_the_network")
async def test_ports_that_are_down_at_the_start_are_used_once_they_are_up(on, monkeypatch, caplog):
    fabric = on(None, None)
    monkeypatch.setattr(path, "RETRY_SECONDS", 0)
    async with workers("a", "b") as (a, b):
        await move(a, b)
        (warning,) = warnings(caplog)
        assert "by tcp: mlx5_0: port 1 is not active" in warning
        monkeypatch.setattr(reader, "RETRY_REFUSED_SECONDS", 0)
        for name, expected in [("mlx5_1", {(1, 1): 1}), ("mlx5_0", {(0, 0): 0.5, (1, 1): 0.5})]:
            fabric.set_link(name, 400)

            async def is_used(expected=expected):
                await move(a, b)
                return shares(fabric) == expected

            await eventually(is_used)


async def test_a_holder_of_the_first_release_chooses_its_device_itself(on, monkeypatch):
    fabric = on(400, 400)
    fabric.reaches = lambda ours, theirs, _: ours != theirs
    monkeypatch.setattr(managers._ControlChannel, "is_first_release", True)
    async with workers("a", "b", transports=["rdma"]) as (a, b):
        await move(a, b)
    assert shares(fabric) == {(1, 0): 1}


@pytest.mark.parametrize(
    ("variable", "value", "expected"),
    [
        ("NCCL_IB_HCA", "mlx5_0;mlx5_1", "NCCL_IB_HCA is ignored: it must be a list"),
        ("NCCL_IB_HCA", "^", "NCCL_IB_HCA is ignored: it must be a list"),
        ("NCCL_IB_HCA", "=mlx5", "NCCL_IB_HCA is ignored, as it names mlx5, which"),
        ("NCCL_IB_HCA", "mlx5,mlx5_0:2", "NCCL_IB_HCA names mlx5_0:2, which"),
        ("NCCL_IB_TC", "256", "NCCL_IB_TC is ignored: it must be a whole number from 0 to 255"),
        ("NCCL_IB_SL", "\x1b[2J", r"NCCL_IB_SL is ignored: it must be a whole number from 0 to 15"),
        ("NCCL_IB_GID_INDEX", "three", "NCCL_IB_GID_INDEX is ignored"),
    ],
)
async def test_a_mistake_in_nccls_settings_is_a_warning(
    on, monkeypatch, caplog, variable, value, expected
):
    on(400, 400)
    monkeypatch.setenv(variable, value)
    async with workers("a", transports=["rdma"]) as (a,):
        assert sorted((await a.stats()).nic_bytes_received) == ["mlx5_0", "mlx5_1"]
    (warning,) = warnings(caplog)
    assert warning.startswith(expected) and warning.isprintable()
    assert warning.endswith("The RDMA devices here are mlx5_0, mlx5_1")


@pytest.mark.usefixtures("only_the_network")
@pytest.mark.parametrize(
    ("nic", "transports", "expected"),
    [
        ({}, None, "pyverbs cannot be imported"),
        ({"driver": "efa", "node_type": "7: unspecified"}, None, "rdmap0: it is an AWS EFA"),
        ({"node_type": "4: RNIC"}, None, "rdmap0: it is neither InfiniBand nor RoCE"),
        ({}, ["tcp"], None),
        (None, None, None),
    ],
)
async def test_a_host_with_a_device_warns_once_that_it_uses_tcp(
    tmp_path, monkeypatch, caplog, nic, transports, expected
):
    machine = machines.Machine(tmp_path)
    if nic is not None:
        machine.nic("rdmap0", machines.at_root(4), 0, **nic)
    async with workers("a", "b", transports=["tcp"]) as (a, b):
        monkeypatch.setattr("tensorex.transports.rdma.device.nics.SYSFS", tmp_path)
        monkeypatch.setitem(sys.modules, "pyverbs", None)
        peers = {"a": a.address, "b": b.address}
        async with tx.Worker("c", peers=peers, transports=transports) as c:
            assert not warnings(caplog)
            for holder in (a, b, a):
                await move(holder, c, MIB)
    assert [expected in each for each in warnings(caplog)] == ([True] if expected else [])
