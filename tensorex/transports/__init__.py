"""The transports, which move bytes, and the order in which they are tried.

`base` has the interface for reading a value, and `wire` the one for carrying a session's frames.
"""

from __future__ import annotations

from collections.abc import Iterable

from tensorex.errors import InvalidArgumentError
from tensorex.transports.base import Transport
from tensorex.transports.cma import CmaTransport
from tensorex.transports.cuda_ipc import CudaIpcTransport
from tensorex.transports.inline import GrpcTransport
from tensorex.transports.rdma import RdmaTransport
from tensorex.transports.shm import ShmTransport
from tensorex.transports.tcp import TcpTransport
from tensorex.v1.worker_pb2 import MEMORY_GPU, MEMORY_HOST, MEMORY_POOL

TRANSPORTS: dict[str, type[Transport]] = {
    kind.name: kind
    for kind in (
        CudaIpcTransport,
        ShmTransport,
        CmaTransport,
        RdmaTransport,
        TcpTransport,
        GrpcTransport,
    )
}

# By where the bytes lie. Outside the pool, shm costs a second copy and cma does not.
_PREFERENCE: dict[int, tuple[str, ...]] = {
    MEMORY_POOL: ("shm", "cma", "rdma", "tcp", "grpc"),
    MEMORY_HOST: ("cma", "shm", "rdma", "tcp", "grpc"),
    MEMORY_GPU: ("shm", "cma", "rdma", "tcp", "grpc"),
}
WIRES = ("shm", "cma", "rdma", "tcp")  # the transports that have a wire, best first

# The engine names no transport. These are the parts that some of them play for it.
HANDOVER_TRANSPORT = ShmTransport.name  # lets a receiver keep the holder's memory
GPU_TRANSPORT = CudaIpcTransport.name  # lets a daemon keep its client's values on their GPU
CONTROL_TRANSPORT = GrpcTransport.name  # carries a session until it has a wire
UNARY_TRANSPORT = TcpTransport.name  # needs no session to set up
# These move a chunk whole in less time than it takes to compare two versions of it.
FAST_TRANSPORTS = (ShmTransport.name, CmaTransport.name, RdmaTransport.name)
FABRIC_TRANSPORT = RdmaTransport.name  # needs a device of its own, and TLS cannot cover it
SLOW_TRANSPORTS = (TcpTransport.name, GrpcTransport.name)  # than that one


def preference(source: int, *, to_gpu: bool) -> tuple[str, ...]:
    """The transports for bytes that lie in one kind of memory, best first."""
    return (("cuda_ipc",) if to_gpu and source == MEMORY_GPU else ()) + _PREFERENCE[source]


def parse_transports(what: str, names: object) -> tuple[str, ...]:
    """A list, or text with commas."""
    listed = [name.strip() for name in names.split(",")] if isinstance(names, str) else names
    chosen = tuple(listed) if isinstance(listed, Iterable) else ()
    if not chosen or not all(isinstance(name, str) and name in TRANSPORTS for name in chosen):
        raise InvalidArgumentError(
            f"{what} must list some of {', '.join(TRANSPORTS)}, not {names!r}"
        )
    return tuple(dict.fromkeys(chosen))
