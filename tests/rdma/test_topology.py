"""The choice of NIC for a GPU, on a made-up machine with two sockets. It needs no guest."""

import pytest

from tensorex.transports.rdma.device.topology import aperture_bytes, nearest_nic

SWITCH = "pci0000:10/0000:10:01.0/0000:11:00.0"
GPUS = {
    f"{SWITCH}/0000:12:00.0/0000:13:00.0": 0,
    "pci0000:c0/0000:c0:01.0/0000:c1:00.0": 1,
    "pci0000:e0/0000:e0:01.0/0000:e1:00.0": -1,
}
NICS = {
    "unplaced": ("pci0000:f0/0000:f0:01.0/0000:f1:00.0", -1),
    "other_socket": ("pci0000:80/0000:80:01.0/0000:81:00.0", 1),
    "same_socket": ("pci0000:40/0000:40:01.0/0000:41:00.0", 0),
    "same_root": ("pci0000:10/0000:10:02.0/0000:1a:00.0", 0),
    "same_switch": (f"{SWITCH}/0000:12:01.0/0000:14:00.0", 0),
}


@pytest.fixture
def sysfs(tmp_path):
    def add(path, node, link):
        device = tmp_path / "devices" / path
        device.mkdir(parents=True)
        (device / "numa_node").write_text(f"{node}\n")
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(device)

    for path, node in GPUS.items():
        add(path, node, tmp_path / "bus/pci/devices" / path.rpartition("/")[2])
    for name, (path, node) in NICS.items():
        add(path, node, tmp_path / "class/infiniband" / name / "device")
    (tmp_path / "class/infiniband/rxe0").mkdir()
    return tmp_path


def test_shared_bridges_count_before_the_numa_node(sysfs):
    nics = ["rxe0", *NICS]
    for expected in ("same_switch", "same_root", "same_socket", "rxe0"):
        assert nearest_nic(sysfs, "0000:13:00.0", nics) == expected
        nics.remove(expected)


def test_each_gpu_has_its_own_nearest(sysfs):
    assert nearest_nic(sysfs, "0000:c1:00.0", list(NICS)) == "other_socket"


@pytest.mark.parametrize("gpu", ["0000:e1:00.0", "0000:99:00.0"], ids=["no node", "not listed"])
def test_the_first_nic_serves_a_gpu_whose_place_is_unknown(sysfs, gpu):
    assert nearest_nic(sysfs, gpu, ["same_root", "unplaced", "rxe0"]) == "same_root"


def test_the_aperture_is_the_largest_bar(sysfs):
    bars = [(0xFA000000, 16 << 20), (0x38000000000, 256 << 20), (0x38010000000, 32 << 20)]
    lines = [f"{start:#018x} {start + size - 1:#018x} 0x000000000014220c" for start, size in bars]
    lines += ["0x0 0x0 0x0"] * 4 + ["0x40000000000 0x4ffffffffff 0x14220c"]  # a virtual function's
    (sysfs / "bus/pci/devices/0000:13:00.0/resource").write_text("\n".join(lines))
    assert aperture_bytes(sysfs, "0000:13:00.0") == 256 << 20
    assert aperture_bytes(sysfs, "0000:c1:00.0") is None
