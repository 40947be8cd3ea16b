"""Memory that a device can reach."""

from __future__ import annotations

import errno

from tensorex.errors import TransportError
from tensorex.quantities import format_size
from tensorex.transports.rdma.device import verbs
from tensorex.transports.rdma.device.devices import Device
from tensorex.transports.rdma.device.spans import Span
from tensorex.transports.rdma.device.verbs import Handle


class Registration:
    def __init__(self, handle: Handle, origin: int, access: int) -> None:
        """`origin` is the address in this process that the device calls 0."""
        self.handle, self._origin = verbs.keep(handle), origin
        self.writable = bool(access & verbs.IBV_ACCESS_LOCAL_WRITE)  # by this end's device
        self.offered = bool(access & verbs.IBV_ACCESS_REMOTE_READ)
        # Read now, because reading them from a closed handle crashes the process.
        self.local_key: int = handle.lkey
        self._remote_key: int = handle.rkey

    def span(self, address: int, nbytes: int, *, local: bool) -> Span:
        return Span(address - self._origin, nbytes, self.local_key if local else self._remote_key)

    def close(self) -> None:
        verbs.close(self.handle)


def access_for(*, local: bool) -> int:
    """Peers may read only memory that is offered. `local` memory is for this end's requests."""
    return verbs.IBV_ACCESS_LOCAL_WRITE | (0 if local else verbs.IBV_ACCESS_REMOTE_READ)


def register_host(device: Device, address: int, nbytes: int, access: int) -> Registration:
    """The registration is read-only if the pages are."""
    try:
        return _register(device, address, nbytes, access)
    except TransportError as error:
        if verbs.errno_of(error) == errno.ENOMEM:
            raise
        return _register(device, address, nbytes, access & ~verbs.IBV_ACCESS_LOCAL_WRITE)


def expose_host(device: Device, address: int, nbytes: int, access: int) -> Registration:
    """Register memory so that wires can bind memory windows to it."""
    return _register(device, address, nbytes, access | verbs.IBV_ACCESS_MW_BIND)


def _register(device: Device, address: int, nbytes: int, access: int) -> Registration:
    with verbs.attempting(f"register {format_size(nbytes)} with {device.name}"):
        handle = verbs.library().MR(device.domain, nbytes, access, address=address)
    return Registration(handle, 0, access)
