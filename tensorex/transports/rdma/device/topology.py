"""Where GPUs and NICs sit on the PCI bus, as sysfs tells it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

SYSFS = Path("/sys")
_BRIDGE = re.compile(r"(pci)?[0-9a-f]{4,}:[0-9a-f:.]+")


def nearest_nic(sysfs: Path, gpu_bus_id: str, nics: Sequence[str]) -> str:
    """The NIC that shares most bridges with a GPU, else its NUMA node. The first wins a tie."""
    gpu = sysfs / "bus/pci/devices" / gpu_bus_id
    bridges, node = _bridges(gpu), _numa_node(gpu)

    def nearness(name: str) -> tuple[int, bool]:
        nic = sysfs / "class/infiniband" / name / "device"
        return len(bridges & _bridges(nic)), node is not None and _numa_node(nic) == node

    return max(nics, key=nearness)


def aperture_bytes(sysfs: Path, gpu_bus_id: str) -> int | None:
    """The GPU's largest BAR, which bounds how much of its memory other devices can reach."""
    try:
        lines = (sysfs / "bus/pci/devices" / gpu_bus_id / "resource").read_text().splitlines()
        bars = [[int(field, 16) for field in control.split()] for control in lines[:6]]
        return max((last - first + 1 for first, last, _ in bars if last), default=None)
    except (OSError, ValueError):
        return None


def _bridges(device: Path) -> set[str]:
    """The bridges above a device. None for one that is not on the bus, such as Soft-RoCE."""
    return {part for part in device.resolve().parent.parts if _BRIDGE.fullmatch(part)}


def _numa_node(device: Path) -> int | None:
    try:
        node = int((device / "numa_node").read_text())
    except (OSError, ValueError):
        return None
    return node if node >= 0 else None
