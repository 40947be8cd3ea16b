"""The RDMA_* settings reach the queue pair, and those that the machine cannot honour are named."""

from contextlib import closing

import numpy as np
import pytest

import tensorex as tx
from tensorex.memory.layouts import region_of
from tensorex.memory.regions import carve
from tensorex.transports.rdma.device import verbs
from tensorex.transports.rdma.device.queues import QueuePair
from tests.harness import assert_same, noise
from tests.rdma.guest.constants import enums
from tests.rdma.guest.support import MIB, Ends

pytestmark = pytest.mark.anyio


def reading_state(ends):
    (queue,) = ends.read_queues()
    return queue._pair.handle.query(enums.IBV_QP_STATE | enums.IBV_QP_AV | enums.IBV_QP_CAP)[0]


def test_the_constants_are_those_of_pyverbs():
    own = {name: value for name, value in vars(verbs).items() if name.startswith("IBV_")}
    assert own
    assert own == {name: getattr(enums, name) for name in own}


async def test_the_default_address_is_roce_v2_over_ipv4():
    async with Ends() as ends:
        gid = ends.transports[0].registries[0].device.port.gid
        assert gid.roce_v2
        assert str(gid.address.ipv4_mapped).startswith("10.77.0.")
        assert reading_state(ends).ah_attr.sgid_index == gid.table_index


async def test_settings_reach_the_queue_pair(monkeypatch):
    settings = {"DEVICE": "rxe0", "DEVICE_PORT": 1, "PKEY": 0, "QUEUE_DEPTH": 3, "TIMEOUT": 19}
    settings |= {"RETRY_CNT": 5, "MTU": 512, "TRAFFIC_CLASS": 96}
    for name, value in settings.items():
        monkeypatch.setenv(f"RDMA_{name}", str(value))
    source, out = noise(200 * 128), np.zeros(200 * 64, np.uint8)
    async with Ends() as ends:
        await ends.copy_regions(carve(region_of(source), [64] * 400)[::2], [region_of(out)])
        assert_same(out, source.reshape(-1, 64)[::2].flatten())
        state = reading_state(ends)
        assert (state.timeout, state.retry_cnt, state.path_mtu) == (19, 5, enums.IBV_MTU_512)
        assert (state.rnr_retry, state.min_rnr_timer) == (7, 12)
        assert (state.cap.max_send_wr, state.ah_attr.traffic_class) == (3, 96)


async def test_nccls_settings_reach_the_queue_pair(monkeypatch):
    monkeypatch.setenv("NCCL_IB_TC", "106")
    monkeypatch.setenv("NCCL_IB_GID_INDEX", "0")  # the link-local one, which is not the default
    transport = Ends().transports[0]
    await transport.start()
    try:
        with closing(QueuePair(device := transport.host.devices[0])) as pair:
            assert device.port.gid.table_index == 0
            route = pair._path_to(pair.address)
            assert (route.sgid_index, route.traffic_class) == (0, 106)
    finally:
        await transport.stop()


async def test_a_gid_index_of_nccls_that_the_port_lacks_is_a_warning(monkeypatch, caplog):
    monkeypatch.setenv("NCCL_IB_GID_INDEX", "200")
    async with Ends() as ends:
        await ends.copy(noise(MIB), np.zeros(MIB, np.uint8))
    assert (
        "ignored on rxe0, where there is no GID 200. The RDMA devices here are rxe0" in caplog.text
    )


@pytest.mark.parametrize("limited", [0, 1], ids=["holder", "reader"])
async def test_the_smaller_mtu_is_agreed(monkeypatch, limited):
    ends = Ends()
    for index, transport in enumerate(ends.transports):
        monkeypatch.setenv("RDMA_MTU", "1024" if index == limited else "")
        await transport.start()
    try:
        await ends.connect()
        out = np.zeros(MIB, np.uint8)
        await ends.copy(noise(MIB), out)
        assert_same(out, noise(MIB))
        assert reading_state(ends).path_mtu == enums.IBV_MTU_1024
    finally:
        await ends.__aexit__()


@pytest.mark.parametrize(
    ("variable", "value", "hint"),
    [
        ("RDMA_DEVICE", "mlx5_9", "has only rxe0"),
        ("RDMA_DEVICE_PORT", "2", "the last is 1"),
        ("RDMA_GID_INDEX", "200", r"has only .*\(10\.77\.0\."),
        ("RDMA_PKEY", "500", "index into a table"),
    ],
)
async def test_a_setting_that_names_nothing_here_is_refused(monkeypatch, variable, value, hint):
    monkeypatch.setenv(variable, value)
    with pytest.raises(tx.InvalidArgumentError, match=f"{variable} .*{value}.*{hint}"):
        await tx.Worker("a")
