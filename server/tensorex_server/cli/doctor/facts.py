"""What bears on each transport, as JSON values. None of it decides whether one works."""

from __future__ import annotations

import os
import resource
import sys
from logging import LogRecord
from pathlib import Path
from typing import Any

from tensorex.memory.gpu.cuda import Cuda
from tensorex.quantities import format_size
from tensorex.transports.base import Transport
from tensorex.transports.rdma import RdmaTransport
from tensorex.transports.rdma.device.devices import Device
from tensorex.transports.rdma.device.limits import describe_limit, effective_limit

Facts = dict[str, Any]
PTRACE_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")


def machine_facts(transport: str) -> Facts:
    """Those that hold even if the transport does not start. The children inherit them."""
    if transport == "cma":
        return {"ptrace_scope": _ptrace_scope()}
    if transport == "rdma":
        limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        return {
            "memlock_bytes": None if limit == resource.RLIM_INFINITY else limit,
            "memlock_applies": effective_limit() is not None,
            "variables": _variables("RDMA_"),
        }
    return {"variables": _variables("CUDA_VISIBLE_DEVICES")} if transport == "cuda_ipc" else {}


def transport_facts(transport: Transport) -> Facts:
    """What a transport chose as it started."""
    if not isinstance(transport, RdmaTransport):
        return {}
    facts: Facts = {"devices": [_device(each.device) for each in transport.registries]}
    if effective_limit() is not None and transport.wire_context is not None:
        largest = format_size(transport.wire_context.quota_bytes)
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


def _device(device: Device) -> Facts:
    port, gid = device.port, device.port.gid
    return {
        "name": device.name,
        "port": port.number,
        "link": "InfiniBand" if port.infiniband else "RoCE v2" if gid.roce_v2 else "RoCE v1",
        "gid_index": gid.table_index,
        "gid": str(gid.address.ipv4_mapped or gid.address),
        "mtu": port.mtu,
    }
