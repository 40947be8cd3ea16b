"""A value as workers hold it and pass it on."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable

import numpy as np
from google.protobuf.message import DecodeError

from tensorex.errors import ProtocolError, TensorexError, error_named
from tensorex.memory.layouts import region_of
from tensorex.memory.regions import Region, Segment, carve
from tensorex.quantities import MIB
from tensorex.v1.worker_pb2 import Status
from tensorex.values.descriptors import Descriptor

NOTICE = Descriptor(b"", ())
SLICE_BYTES = 32 * MIB  # the least that is read at a time of a value that is being passed on
SLICES = 4  # each ends with idle threads and a round trip, so there are few


class Progress:
    """How far a daemon has read a value that it already offers, so that the two hops overlap."""

    def __init__(self, descriptor: Descriptor) -> None:
        self._filled = [0] * len(descriptor.sizes)
        self._changed = asyncio.Event()
        self._error: TensorexError | None = None
        self.is_complete = False

    def advance(self, pieces: Iterable[Segment]) -> None:
        for part, offset, size in pieces:
            self._filled[part] = offset + size
        self._changed.set()

    def end(self, error: TensorexError | None = None) -> None:
        self._error, self.is_complete = error, error is None
        self._changed.set()

    async def until(self, pieces: Iterable[Segment] | None = None) -> None:
        """Wait for some pieces, or for the whole value and its source's word that it is right."""
        wanted = None if pieces is None else list(pieces)
        while not self.is_complete:
            if self._error is not None:
                raise self._error.reworded()
            if wanted is not None and all(at + n <= self._filled[part] for part, at, n in wanted):
                return
            self._changed.clear()
            await self._changed.wait()


class Payload:
    """A small one is `content`: its parts back to back. Any other is a region for each part."""

    exclusive = False  # nobody else wants the memory, so a receiver may keep it
    given = False  # and its sender counts on that
    lent = False  # its sender may take the memory back
    arrival: Progress | None = None
    content: bytes | None = None
    _regions: list[Region] | None = None

    def __init__(self, descriptor: Descriptor, scalars: bytes, parts: bytes | list[Region]) -> None:
        self.descriptor, self.scalars = descriptor, scalars
        if isinstance(parts, bytes):
            self.content = parts
        else:
            self._regions = parts

    @property
    def regions(self) -> list[Region]:
        if self._regions is None:
            whole = region_of(np.frombuffer(self.content or b"", np.uint8))
            self._regions = carve(whole, self.descriptor.sizes)
        return self._regions


def notice(error: TensorexError) -> Payload:
    """Stands in the queue like a value, and makes its `recv` raise."""
    status = Status(type=type(error).__name__, message=str(error))
    return Payload(NOTICE, status.SerializeToString(), b"")


def error_in(payload: Payload) -> TensorexError:
    try:
        status = Status.FromString(payload.scalars)
    except DecodeError as error:
        return ProtocolError(f"a notice is malformed: {error}")
    return error_named(status.type, status.message)
