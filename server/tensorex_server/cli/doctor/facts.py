"""What bears on each transport, as JSON values. None of it decides whether one works."""

from __future__ import annotations

import os
import resource
import sys
from collections.abc import Sequence
from logging import LogRecord
from pathlib import Path
from typing import Any

from tensorex.errors import InvalidArgumentError
from tensorex.memory.gpu.cuda import Cuda
from tensorex.quantities import format_size
from tensorex.transports.base import Transport
from tensorex.transports.rdma import RdmaTransport
from tensorex.transports.rdma.device.devices import Device
from tensorex.transports.rdma.device.limits import describe_limit, effective_limit
from tensorex.transports.rdma.device.nics import Nic, find_nics, natural_order
from tensorex.transports.rdma.device.ports import Port, plain_ip
from tensorex.transports.rdma.device.settings import RdmaSettings, nccl_settings
from tensorex.transports.rdma.device.topology import Distance, nearest_gpu, on_fabric, rank_for_host
from tensorex.transports.rdma.host import HostDevices

Facts = dict[str, Any]
PTRACE_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")
_USES = {
    Distance.NEAR: "it is on the fabric",
    Distance.OTHER_NODE: "it is on the fabric, but this process's host memory has nearer ones",
    Distance.SPARE: "a last resort, as it is much slower than the fabric or has another link layer",
}


def machine_facts(transport: str) -> Facts:
    """Those that hold even if the transport does not start. The children inherit them."""
    if transport == "cma":
        return {"ptrace_scope": _ptrace_scope()}
    if transport == "rdma":
        limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        return {
            "memlock_bytes": None if limit == resource.RLIM_INFINITY else limit,
            "memlock_applies": effective_limit() is not None,
            "variables": _variables("RDMA_") | nccl_settings(),
            "nics": _nics_without_a_worker(),
        }
    return {"variables": _variables("CUDA_VISIBLE_DEVICES")} if transport == "cuda_ipc" else {}


def transport_facts(transport: Transport) -> Facts:
    """What a transport chose as it started."""
    if not isinstance(transport, RdmaTransport):
        return {}
    host = transport.host
    facts: Facts = {
        "devices": [_device(device, device.port) for device in host.devices if device.port],
        "nics": _nics(host),
        "warnings": host.warnings,
    }
    if effective_limit() is not None:
        largest = format_size(transport.wire_contexts[0].quota_bytes)
        facts["staging"] = f"tensors over {largest} are copied at each end, as {describe_limit()}"
    return facts


def cuda_facts(cuda: Cuda | None) -> Facts:
    facts: Facts = {}
    if cupy := sys.modules.get("cupy"):
        facts["cupy"] = cupy.__version__
    if cuda is not None:
        facts["driver_cuda"] = cuda.driver_version()
        facts["gpus"] = [
            {"index": gpu, "name": cuda.name(gpu), "pci": cuda.pci_bus_id(gpu)}
            for gpu in range(len(cuda.uuids))
        ]
    return facts


def gpudirect_facts(log: list[LogRecord]) -> Facts:
    """What the GPUDirect trial logged: its method, or each one's error and needs."""
    lines = [record.getMessage() for record in log if record.module == "gpudirect"]
    return {"gpudirect": lines} if lines else {}


def _ptrace_scope() -> int | None:
    try:
        return int(PTRACE_SCOPE.read_text())
    except OSError:
        return None


def _variables(prefix: str) -> dict[str, str]:
    return {name: os.environ[name] for name in sorted(os.environ) if name.startswith(prefix)}


def _device(device: Device, port: Port) -> Facts:
    roce = "RoCE v2" if port.gid.roce_v2 else "RoCE v1"
    return {
        "name": device.name,
        "port": port.number,
        "link": "InfiniBand" if port.infiniband else roce,
        "gid_index": port.gid.table_index,
        "gid": str(plain_ip(port.gid.address)),
        "mtu": port.mtu,
    }


def _nic(nic: Nic, fabric: Sequence[Nic], use: str, *, is_used: bool = False) -> Facts:
    return {
        "name": nic.name,
        "port": nic.port,
        "link": "InfiniBand" if nic.infiniband else "Ethernet",
        "gigabits_per_second": nic.rate if nic.is_active else None,
        "nearest_gpu": nearest_gpu(nic, fabric),
        "used": is_used,
        "reason": use,
    }


def _nics_without_a_worker() -> list[Facts]:
    try:
        nics = find_nics(RdmaSettings())
    except InvalidArgumentError:  # which the worker will report
        return []
    fabric = on_fabric([nic for nic in nics if nic.is_active and not nic.excluded])
    return [_nic(nic, fabric, nic.excluded or "rdma did not start") for nic in nics]


def _nics(host: HostDevices) -> list[Facts]:
    up = host.up()
    fabric = host.fabric(up)
    distances = dict(rank_for_host(up, fabric))
    found = [_nic(nic, fabric, str(nic.excluded)) for nic in host.excluded]
    for device in host.devices:
        if device.port is None:
            found.append(_nic(device.nic, fabric, str(device.problem)))
        else:
            use, is_used = _USES[distances[device.nic]], device.nic in fabric
            found.append(
                _nic(device.nic, fabric, use, is_used=is_used) | _device(device, device.port)
            )
    return sorted(found, key=lambda each: natural_order(each["name"]))
