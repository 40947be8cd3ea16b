"""Which NICs serve the host's memory and each GPU's."""

import os
from functools import partial

import pytest

from tensorex.errors import InvalidArgumentError
from tensorex.transports.rdma.device import nics as sysfs
from tensorex.transports.rdma.device import topology
from tensorex.transports.rdma.device.settings import RdmaSettings
from tensorex.transports.rdma.device.topology import Distance
from tests.nics import machines
from tests.nics.machines import Machine, at_root, behind_switch

SHAPES = {
    "a switch for each": (machines.hgx, 0),
    "storage NICs on the switches": (machines.hgx_with_storage, 3),
    "flat": (machines.flat, 0),
    "two on each switch": (machines.in_pairs, 0),
    **{
        f"B200 on {link} as {user}": (partial(machines.b200, link=link, as_root=user == "root"), 4)
        for link in ("InfiniBand", "Ethernet")
        for user in ("root", "a user")
    },
}


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(sysfs, "SYSFS", tmp_path)
    return tmp_path


def allowed():
    return [nic for nic in sysfs.find_nics(RdmaSettings()) if not nic.excluded]


def names(nics):
    return [nic.name for nic in nics]


def ranking(gpu=None):
    nics = allowed()
    fabric = topology.on_fabric(nics)
    ranked = (
        topology.rank_for_gpu(nics, fabric, gpu) if gpu else topology.rank_for_host(nics, fabric)
    )
    return {nic.name: distance for nic, distance in ranked}


def near(gpu=None):
    return [name for name, distance in ranking(gpu).items() if distance is Distance.NEAR]


def mlx5(*numbers):
    return [f"mlx5_{number}" for number in numbers]


@pytest.mark.parametrize("shape", SHAPES)
def test_eight_gpus_use_eight_nics(root, shape):
    build, first = SHAPES[shape]
    machine, fabric = build(root), mlx5(*range(first, first + 8))
    assert [near(gpu) for gpu in machine.gpus] == [[name] for name in fabric]
    nics = topology.on_fabric(allowed())
    assert [topology.nearest_gpu(nic, nics) for nic in nics if nic.name in fabric] == machine.gpus


@pytest.mark.parametrize("shape", [name for name in SHAPES if "B200" in name])
def test_the_nvswitches_ports_are_not_even_a_last_resort(root, shape, monkeypatch):
    monkeypatch.setenv("NCCL_IB_HCA", "mlx5")
    SHAPES[shape][0](root)
    found = sysfs.find_nics(RdmaSettings())
    assert names(nic for nic in found if "NVSwitches" in str(nic.excluded)) == mlx5(0, 1, 2, 3)
    assert near() == list(ranking()) == mlx5(*range(4, 12))


def test_four_functions_of_a_real_adapter_are_used(root):
    machine = Machine(root)
    for function in range(4):
        machine.nic(f"mlx5_{function}", at_root(4, function), 0, rate=100)
    assert near() == mlx5(0, 1, 2, 3)


def test_virtual_functions_are_not_taken_for_management_ports(root):
    machines.b200(root, "Ethernet", as_root=False)
    for function in range(4):
        (root / "devices" / at_root(4, function) / "physfn").mkdir()
    assert len(allowed()) == 12


def test_small_values_take_the_fastest_nics(root):
    machines.hgx_with_storage(root)
    assert near() == mlx5(*range(3, 11), 2)


def test_another_link_layer_or_a_much_slower_nic_is_spare(root):
    machine = machines.hgx_with_storage(root)
    machine.nic("mlx5_11", at_root(0xF0), 0, rate=100)
    spare = [name for name, distance in ranking().items() if distance is Distance.SPARE]
    assert spare == mlx5(0, 1, 11)


def test_a_gpu_takes_several_nics_if_no_other_needs_them(root):
    machine = Machine(root)
    for index in range(4):
        machine.nic(f"mlx5_{index}", behind_switch(0, 2 + index), 0)
    for index in range(2):
        machine.gpu(behind_switch(0, index), 0)
    assert [near(gpu) for gpu in machine.gpus] == [mlx5(0, 1), mlx5(2, 3)]


def test_a_gpus_other_nics_go_by_shared_bridges_and_then_the_node(root):
    machine = Machine(root)
    machine.gpu(behind_switch(0, 0), 0)
    machine.nic("other_socket", at_root(0x80), 1)
    machine.nic("same_socket", at_root(0x40), 0)
    machine.nic("same_root", "pci0000:10/0000:10:02.0/0000:1a:00.0", 0)
    machine.nic("same_switch", behind_switch(0, 1), 0)
    assert list(ranking(*machine.gpus)) == [
        "same_switch",
        "same_root",
        "same_socket",
        "other_socket",
    ]
    assert near("0000:99:00.0")  # a GPU that sysfs does not list


def test_host_memory_takes_the_nics_of_the_processs_sockets(root, monkeypatch):
    machines.hgx(root)
    assert near() == mlx5(*range(8))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {17, 18})
    assert near() == mlx5(4, 5, 6, 7)


@pytest.mark.parametrize("variable", ["LOCAL_RANK", "SLURM_LOCALID"])
def test_each_local_rank_begins_at_another_nic(root, monkeypatch, variable):
    machines.hgx(root)
    for rank in range(9):
        monkeypatch.setenv(variable, str(rank))
        assert near()[0] == f"mlx5_{rank % 8}"


def test_the_aperture_is_the_largest_bar(root):
    first, second, *_ = machines.hgx(root).gpus
    bars = [(0xFA000000, 16 << 20), (0x38000000000, 256 << 20), (0x38010000000, 32 << 20)]
    lines = [f"{start:#018x} {start + size - 1:#018x} 0x000000000014220c" for start, size in bars]
    lines += ["0x0 0x0 0x0"] * 4 + ["0x40000000000 0x4ffffffffff 0x14220c"]  # a virtual function's
    (root / "bus/pci/devices" / first / "resource").write_text("\n".join(lines))
    assert topology.aperture_bytes(first) == 256 << 20
    assert topology.aperture_bytes(second) is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("mlx5", range(4, 12)),
        ("mlx5_1", (10, 11)),
        ("=mlx5_5,mlx5_10,", (5, 10)),
        ("mlx5_4:1,mlx5_6:1:0:1,mlx5_7::2", (4, 6, 7)),
        ("^mlx5_1,mlx5_4", range(5, 10)),
        ("^=mlx5_1,mlx5_4:1,mlx5_5:2,absent", range(5, 12)),
    ],
)
def test_nccls_list_is_read_as_nccl_reads_it(root, monkeypatch, text, expected):
    machines.b200(root, "Ethernet", as_root=True)
    monkeypatch.setenv("NCCL_IB_HCA", text)
    found = sysfs.find_nics(settings := RdmaSettings())
    assert (names(nic for nic in found if not nic.excluded), settings.warnings) == (
        mlx5(*expected),
        [],
    )


def test_nccls_list_chooses_among_a_nics_ports(root, monkeypatch):
    Machine(root).nic("mlx4_0", at_root(4), 0, ports=2)
    assert allowed()[0].port == 1
    monkeypatch.setenv("NCCL_IB_HCA", "mlx4_0:2")
    assert allowed()[0].port == 2


def test_our_settings_come_before_nccls(root, monkeypatch):
    machines.b200(root, "Ethernet", as_root=True)
    nccls = {"HCA": "=mlx5_4", "GID_INDEX": "3", "TC": "0x6a", "SL": "010"}
    for name, value in nccls.items():
        monkeypatch.setenv(f"NCCL_IB_{name}", value)
    found = RdmaSettings()
    assert (found.nccl_gid_index, found.traffic_class, found.service_level) == (3, 106, 8)
    ours = {"DEVICE": "mlx5_9,mlx5_0", "GID_INDEX": "1", "TRAFFIC_CLASS": "0", "SL": "2"}
    for name, value in ours.items():
        monkeypatch.setenv(f"RDMA_{name}", value)
    found = RdmaSettings()
    assert (found.nccl_gid_index, found.traffic_class, found.service_level) == (None, 0, 2)
    assert names(allowed()) == mlx5(9, 0)


def test_nccls_files_count_where_its_variables_are_not_set(root, monkeypatch):
    (root / "system.conf").write_text("# a note\nNCCL_IB_TC=1\nNCCL_IB_SL=1\nNCCL_IB_GID_INDEX=1\n")
    (root / "user.conf").write_bytes(b"NCCL_IB_SL=2\r\nNCCL_IB_SL=9\nNCCL_IB_GID_INDEX=2\n\xff")
    monkeypatch.setenv("NCCL_IB_GID_INDEX", "-1")
    found = RdmaSettings()
    assert (found.traffic_class, found.service_level, found.nccl_gid_index) == (1, 2, None)


def test_a_device_that_is_not_there_is_an_error_that_lists_the_others(root, monkeypatch):
    machines.without_gpus(root, 400, 400)
    monkeypatch.setenv("RDMA_DEVICE", "mlx5_1,mlx5_7")
    with pytest.raises(InvalidArgumentError, match=r"'mlx5_7', but .* only mlx5_0, mlx5_1$"):
        allowed()
