"""Registered memory, spans of it, and the READs or WRITEs between spans."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from tensorex.errors import TransportError
from tensorex.transports.rdma.device import verbs
from tensorex.transports.rdma.device.verbs import Handle, RdmaOp
from tensorex.v1.rdma_pb2 import RdmaOptions

_ADDRESSES = 1 << 64
WRONG_BYTES = "the offer does not hold the bytes that were asked for"


class Span(NamedTuple):
    """Registered bytes, as a work request names them."""

    address: int
    nbytes: int
    key: int


class Registration:
    """Memory that a device can reach."""

    def __init__(self, handle: Handle, origin: int, access: int) -> None:
        """`origin` is the address in this process that the device calls 0."""
        self.handle, self.origin = verbs.keep(handle), origin
        self.writable = bool(access & verbs.IBV_ACCESS_LOCAL_WRITE)  # by this end's device
        self.offered = bool(access & verbs.IBV_ACCESS_REMOTE_READ)
        # Read now, because reading them from a closed handle crashes the process.
        self.local_key: int = handle.lkey
        self.remote_key: int = handle.rkey

    def span(self, address: int, nbytes: int, *, local: bool) -> Span:
        return Span(address - self.origin, nbytes, self.local_key if local else self.remote_key)

    def close(self) -> None:
        verbs.close(self.handle)


def access_for(*, local: bool) -> int:
    """Peers may read only memory that is offered. `local` memory is for this end's requests.

    Relaxed ordering doubles the rate on some hosts. It is safe, as no byte is looked at before its
    completion, and a device that lacks it ignores the flag.
    """
    own = verbs.IBV_ACCESS_LOCAL_WRITE | verbs.IBV_ACCESS_RELAXED_ORDERING
    return own if local else own | verbs.IBV_ACCESS_REMOTE_READ


def append_span(spans: list[Span], span: Span) -> None:
    """Join it to the last one if it can be, which saves a work request."""
    last = spans[-1] if spans else None
    if last and last.key == span.key and last.address + last.nbytes == span.address:
        spans[-1] = last._replace(nbytes=last.nbytes + span.nbytes)
    else:
        spans.append(span)


def to_options(device: int, spans: Sequence[Span]) -> RdmaOptions:
    addresses, sizes, keys = zip(*spans, strict=True)
    return RdmaOptions(device=device, addresses=addresses, sizes=sizes, keys=keys)


def from_options(options: RdmaOptions) -> list[Span]:
    check_lengths(options)
    return list(map(remote_span, options.addresses, options.sizes, options.keys))


def check_lengths(options: RdmaOptions) -> None:
    if not len(options.addresses) == len(options.sizes) == len(options.keys):
        raise TransportError("the peer named unequal numbers of addresses, sizes and keys")


def remote_span(address: int, nbytes: int, key: int) -> Span:
    """A span that a peer has named, once its bounds are checked."""
    if not 0 < nbytes < _ADDRESSES - address:
        raise TransportError(f"the peer named {nbytes} bytes at {address:#x}, which cannot be")
    return Span(address, nbytes, key)


def size_of(spans: Sequence[Span]) -> int:
    return sum(span.nbytes for span in spans)


def subrange(spans: Sequence[Span], offset: int, nbytes: int) -> list[Span]:
    """Some bytes of spans that are laid back to back."""
    parts = []
    for address, size, key in spans:
        start, end = max(offset, 0), min(offset + nbytes, size)
        if start < end:
            parts.append(Span(address + start, end - start, key))
        offset -= size
    return parts


def pair_up(local: Sequence[Span], remote: Sequence[Span]) -> deque[RdmaOp]:
    """The operations that copy between two lists of spans, however differently they are cut."""
    if size_of(local) != size_of(remote):
        raise TransportError(WRONG_BYTES)
    ops: deque[RdmaOp] = deque()
    others = iter(remote)
    there = available = remote_key = 0
    for here, wanted, local_key in local:
        while wanted:
            while not available:
                there, available, remote_key = next(others)
            nbytes = min(wanted, available)
            ops.append(RdmaOp(here, local_key, there, remote_key, nbytes))
            here, there = here + nbytes, there + nbytes
            wanted, available = wanted - nbytes, available - nbytes
    return ops
