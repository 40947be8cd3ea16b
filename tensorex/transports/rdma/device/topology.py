"""Which NICs suit the memory of the host, and of each GPU, going by the PCI bus and the rates."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import TypeAlias

from tensorex.transports.rdma.device import nics as sysfs
from tensorex.transports.rdma.device.nics import Nic, read_attribute

_BRIDGE = re.compile(r"(pci)?[0-9a-f]{4,}:[0-9a-f:.]+")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


class Distance(IntEnum):
    """From some memory to a NIC. A transfer takes the paths whose two ends add up to least."""

    NEAR = 0
    OTHER_NODE = 1  # from host memory
    OTHER_GPU = 2  # from a GPU, for which a detour costs more
    SPARE = 8  # it is on another network than the fabric, or is much slower


Ranking: TypeAlias = list[tuple[Nic, Distance]]  # the best first


def on_fabric(nics: Sequence[Nic]) -> list[Nic]:
    """Those of the link layer with most bandwidth, but for any under half the fastest one's rate.

    The others usually serve storage or management.
    """
    layers = ([nic for nic in nics if nic.infiniband == kind] for kind in (True, False))
    layer = max(layers, key=lambda members: (sum(nic.rate for nic in members), len(members)))
    return [nic for nic in layer if 2 * nic.rate >= max(each.rate for each in layer)]


def rank_for_host(nics: Sequence[Nic], fabric: Sequence[Nic]) -> Ranking:
    """Memory lies where it was first touched, so by the cores that this process may run on.

    The ranks of one host begin at different NICs, so that their small values do not share one.
    """
    cores = sum(1 << core for core in os.sched_getaffinity(0))
    near = [nic for nic in fabric if _local_cores(nic) & cores] or list(fabric)
    fastest = [nic for nic in near if nic.rate == max(each.rate for each in near)]
    first = _local_rank() % max(len(fastest), 1)
    return _ranking([*fastest[first:], *fastest[:first], *near], fabric, Distance.OTHER_NODE, nics)


def rank_for_gpu(nics: Sequence[Nic], fabric: Sequence[Nic], bus_id: str) -> Ranking:
    gpu = _pci_folder(bus_id)
    by_nearness = sorted(fabric, key=lambda nic: _nearness(gpu, nic.pci), reverse=True)
    return _ranking(_share(gpu, fabric), by_nearness, Distance.OTHER_GPU, nics)


def nearest_gpu(nic: Nic, fabric: Sequence[Nic]) -> str | None:
    """The bus id of a GPU that the NIC serves, or else of the one that is nearest to it."""
    gpu = max(
        _gpus(sysfs.SYSFS),
        key=lambda gpu: (nic in _share(gpu, fabric), _nearness(gpu, nic.pci)),
        default=None,
    )
    return gpu.name if gpu else None


def aperture_bytes(bus_id: str) -> int | None:
    """The GPU's largest BAR, which bounds how much of its memory other devices can reach."""
    lines = read_attribute(_pci_folder(bus_id) / "resource").splitlines()
    bars = [[int(field, 16) for field in line.split()] for line in lines[:6]]
    return max((last - first + 1 for first, last, _ in bars if last), default=None)


def _ranking(
    near: Iterable[Nic], far: Iterable[Nic], distance: Distance, spare: Iterable[Nic]
) -> Ranking:
    ranking = dict.fromkeys(near, Distance.NEAR)
    for nic in far:
        ranking.setdefault(nic, distance)
    for nic in sorted(spare, key=lambda nic: -nic.rate):
        ranking.setdefault(nic, Distance.SPARE)
    return list(ranking.items())


def _share(gpu: Path, fabric: Sequence[Nic]) -> list[Nic]:
    """The GPUs that have the same nearest NICs divide them, in the order of the bus.

    Every GPU of the host counts, and not only the visible ones, so that all processes agree.
    """
    nearest = _nearest(gpu, fabric)
    rivals = sorted(
        {gpu, *(each for each in _gpus(sysfs.SYSFS) if _nearest(each, fabric) == nearest)}
    )
    start, end = ((rivals.index(gpu) + n) * len(nearest) // len(rivals) for n in (0, 1))
    return nearest[start : max(end, start + 1)]


def _nearest(gpu: Path, fabric: Sequence[Nic]) -> list[Nic]:
    merits = {nic: (*_nearness(gpu, nic.pci), nic.rate) for nic in fabric}
    best = (nic for nic, merit in merits.items() if merit == max(merits.values()))
    return sorted(best, key=lambda nic: nic.pci)


@cache
def _nearness(gpu: Path, nic: Path) -> tuple[int, bool]:
    node = read_attribute(gpu / "numa_node")
    is_on_node = node.isdecimal() and read_attribute(nic / "numa_node") == node
    return len(_bridges(gpu) & _bridges(nic)), is_on_node


@cache
def _gpus(root: Path) -> list[Path]:
    return [
        device.resolve()
        for device in sorted(root.glob("bus/pci/devices/*"))
        if read_attribute(device / "vendor") == _NVIDIA
        and read_attribute(device / "class").startswith(_DISPLAY_CLASS)
    ]


def _pci_folder(bus_id: str) -> Path:
    return (sysfs.SYSFS / "bus/pci/devices" / bus_id).resolve()


def _bridges(device: Path) -> set[str]:
    """The bridges above a device. None for one that is not on the bus, such as Soft-RoCE."""
    return {part for part in device.parent.parts if _BRIDGE.fullmatch(part)}


def _local_cores(nic: Nic) -> int:
    """As a mask, which is empty for a NIC that is not on the bus."""
    return int(read_attribute(nic.pci / "local_cpus").replace(",", "") or "0", 16)


def _local_rank() -> int:
    text = os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID", "")
    return int(text) if text.isdecimal() else 0
