"""Memory that a device can reach."""

from __future__ import annotations

import errno
from functools import partial

from tensorex.errors import TransportError
from tensorex.quantities import format_size
from tensorex.transports.rdma import handles, verbs
from tensorex.transports.rdma.devices import Device
from tensorex.transports.rdma.handles import Handle
from tensorex.transports.rdma.spans import Span


class Registration:
    def __init__(self, handle: Handle, origin: int, *, writable: bool) -> None:
        """`origin` is the address in this process that the device calls 0."""
        self._handle, self._origin, self.writable = handles.keep(handle), origin, writable
        # Read now, because reading them from a closed handle crashes the process.
        self._local_key: int = handle.lkey
        self._remote_key: int = handle.rkey

    def span(self, address: int, nbytes: int, *, local: bool) -> Span:
        return Span(address - self._origin, nbytes, self._local_key if local else self._remote_key)

    def close(self) -> None:
        handles.close(self._handle)


def register_host(device: Device, address: int, nbytes: int) -> Registration:
    """Peers may only read it. This end may also write it, if its pages allow that."""
    register = partial(_register, device, address, nbytes)
    try:
        handle = register(verbs.IBV_ACCESS_REMOTE_READ | verbs.IBV_ACCESS_LOCAL_WRITE)
    except TransportError as error:
        if verbs.errno_of(error) == errno.ENOMEM:
            raise
        return Registration(register(verbs.IBV_ACCESS_REMOTE_READ), 0, writable=False)
    return Registration(handle, 0, writable=True)


def expose_host(device: Device, address: int, nbytes: int) -> Registration:
    """Peers may write it, over a wire. Its key is its own, so that no offer to read gives that."""
    access = verbs.IBV_ACCESS_REMOTE_WRITE | verbs.IBV_ACCESS_LOCAL_WRITE
    return Registration(_register(device, address, nbytes, access), 0, writable=True)


def _register(device: Device, address: int, nbytes: int, access: int) -> Handle:
    with verbs.attempting(f"register {format_size(nbytes)} with {device.name}"):
        return verbs.library().MR(device.domain, nbytes, access, address=address)
