"""The host's RDMA NICs as sysfs lists them, and why some are never used. It needs no pyverbs."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tensorex.errors import InvalidArgumentError
from tensorex.transports.rdma.device.settings import HcaList, RdmaSettings

SYSFS = Path("/sys")
_CHANNEL_ADAPTER = "1: CA"  # InfiniBand or RoCE
_MANAGEMENT_MARK = b"SW_MNG"  # in the vital product data of an NVSwitch's management port
_MANAGEMENT_FUNCTIONS = 4  # on one PCI device


@dataclass(frozen=True)
class Nic:
    """One port of an RDMA device."""

    name: str
    port: int
    infiniband: bool
    is_active: bool
    rate: float  # in Gb/s, which means nothing while the port is down
    pci: Path  # its folder in sysfs, below those of its bridges
    excluded: str | None = None  # why it is never used

    def as_it_is_now(self) -> Nic:
        return _read(self.name, self.port)


def read_attribute(path: Path) -> str:
    """Empty if the driver lacks it, or the device has gone."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def natural_order(name: str) -> str:
    """A key by which mlx5_2 comes before mlx5_10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(8), name)


def nic_names() -> list[str]:
    return sorted((path.name for path in SYSFS.glob("class/infiniband/*")), key=natural_order)


def find_nics(settings: RdmaSettings) -> list[Nic]:
    """Every NIC, with those that RDMA_DEVICE names first. It adds to the settings' warnings."""
    names = nic_names()
    for name in settings.devices:
        if names and name not in names:
            raise InvalidArgumentError(
                f"RDMA_DEVICE names {name!r}, but this machine has only {', '.join(names)}"
            )
    ordered = dict.fromkeys([*settings.devices, *names]) if names else {}
    ports = {name: _ports(name) for name in ordered}
    hcas = _checked(settings, ports)
    nics = [_choose_port(name, numbers, settings, hcas) for name, numbers in ports.items()]
    return [replace(nic, excluded=_exclusion(nic, nics, settings, hcas)) for nic in nics]


def _folder(name: str) -> Path:
    return SYSFS / "class/infiniband" / name


def _ports(name: str) -> list[int]:
    return sorted(int(path.name) for path in _folder(name).glob("ports/*")) or [1]


def _read(name: str, port: int) -> Nic:
    folder = _folder(name) / "ports" / str(port)
    return Nic(
        name,
        port,
        infiniband=read_attribute(folder / "link_layer") == "InfiniBand",
        is_active=read_attribute(folder / "state").endswith("ACTIVE"),
        rate=float(read_attribute(folder / "rate").partition(" ")[0] or 0),
        pci=(_folder(name) / "device").resolve(),
    )


def _checked(settings: RdmaSettings, ports: dict[str, list[int]]) -> HcaList | None:
    """NCCL_IB_HCA, unless it names no NIC at all."""
    if (hcas := settings.hcas) is None or hcas.excludes:
        return hcas
    known = [(name, port) for name, numbers in ports.items() for port in numbers]
    unknown = [e for e in hcas.entries if not any(hcas.matches(e, *each) for each in known)]
    is_ignored = len(unknown) == len(hcas.entries)
    if unknown:
        listed = ", ".join(name if port is None else f"{name}:{port}" for name, port in unknown)
        outcome = "is ignored, as it " if is_ignored else ""
        settings.warnings.append(f"NCCL_IB_HCA {outcome}names {listed}, which this machine lacks")
    return None if is_ignored else hcas


def _choose_port(name: str, ports: list[int], settings: RdmaSettings, hcas: HcaList | None) -> Nic:
    """The first active one that the settings allow."""
    if settings.port is not None:
        return _read(name, settings.port if settings.port in ports else ports[0])
    allowed = [port for port in ports if hcas is None or hcas.allows(name, port)]
    return max((_read(name, port) for port in allowed or ports), key=lambda nic: nic.is_active)


def _exclusion(
    nic: Nic, nics: Sequence[Nic], settings: RdmaSettings, hcas: HcaList | None
) -> str | None:
    if (nic.pci / "driver").resolve().name == "efa":
        return "it is an AWS EFA, which lacks the reliable connections that tensorex needs"
    if read_attribute(_folder(nic.name) / "node_type") != _CHANNEL_ADAPTER:
        return "it is neither InfiniBand nor RoCE"
    if settings.devices:
        return None if nic.name in settings.devices else "RDMA_DEVICE leaves it out"
    if hcas is not None and not hcas.allows(nic.name, nic.port):
        return "NCCL_IB_HCA leaves it out"
    if _manages_nvswitches(nic, nics):
        return "it manages the NVSwitches, and reaches no other host"
    return None


def _manages_nvswitches(nic: Nic, nics: Sequence[Nic]) -> bool:
    """Only root may read the mark. Others go by the shape: no real adapter has four InfiniBand
    ports, and these are slower than the fabric's."""
    functions = sum(each.pci.with_suffix("") == nic.pci.with_suffix("") for each in nics)
    has_shape = functions >= _MANAGEMENT_FUNCTIONS and not (nic.pci / "physfn").exists()  # SR-IOV
    is_slow = any(each.is_active and each.rate > nic.rate for each in nics)
    if not nic.infiniband or not (has_shape or is_slow):  # the mark is slow to read
        return False
    with suppress(OSError):
        return _MANAGEMENT_MARK in (nic.pci / "vpd").read_bytes()
    return has_shape and is_slow
