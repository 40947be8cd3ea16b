"""The receiver's side of a transfer: picks transports, falls back, and claims the value."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tensorex.errors import (
    FailedPreconditionError,
    ProtocolError,
    TensorexError,
    TransportError,
    UnavailableError,
)
from tensorex.memory.regions import Region, Segment, batches, select
from tensorex.protocol.messages import LeaseId
from tensorex.transfer.leases import Lease
from tensorex.transfer.reader import Reader
from tensorex.transports import preference
from tensorex.transports.base import unpack
from tensorex.v1 import worker_pb2 as pb
from tensorex.v1.transport_pb2 import GrpcOptions
from tensorex.values.descriptors import Descriptor
from tensorex.values.payloads import SLICE_BYTES, SLICES, Payload, Progress

if TYPE_CHECKING:
    from tensorex.transfer.connection import Connection

log = logging.getLogger("tensorex")
ATTEMPTS = 2  # the second meets a mended connection
_MEMORIES = frozenset(pb.Memory.values())


def disagreement(descriptor: Descriptor, nbytes: int) -> ProtocolError:
    return ProtocolError(
        f"a value came with {nbytes} bytes, but its description has {descriptor.nbytes}"
    )


class Pull(Lease):
    """A value that another process holds. Its bytes are at hand only if they were pushed."""

    _reply: pb.RecvTensorResponse

    def __init__(self, link: Connection, lease: LeaseId) -> None:
        self._link, self._lease, self.sequence, self.allocator = (
            link,
            lease,
            lease[1],
            link.allocator,
        )

    def learn(self, reply: pb.RecvTensorResponse) -> None:
        self._reply, self.scalars = reply, reply.scalars
        if reply.claimed:
            content = unpack(reply.transport_options, GrpcOptions).content
            if len(content) != self.descriptor.nbytes:
                raise disagreement(self.descriptor, len(content))
            self.payload, self.claimed = Payload(self.descriptor, self.scalars, content), True
            self.carried = [(self._link.session.reads_by, len(content))]

    @property
    def memories(self) -> Sequence[int]:
        if self.payload is not None:
            return super().memories
        memories = self._reply.memories[:]
        if len(memories) != len(self.descriptor.sizes) or not _MEMORIES.issuperset(memories):
            raise ProtocolError("a reply does not say where each part of its value lies")
        return memories

    async def open(self, gpu: bytes) -> None:
        if self.payload is None and not hasattr(self, "_reply"):
            self.is_relayed = True
            fetch = pb.Fetch(request_id=self._lease[0], sequence=self.sequence, gpu=gpu)
            self.learn((await self._link.session.call(fetch=fetch)).value)

    async def place(self, targets: Sequence[Region | None]) -> list[Region]:
        if self.payload is not None or self.lost is not None:
            return await super().place(targets)
        sizes, memories = self.descriptor.sizes, self.memories
        self.carried, self.adopted = [], False
        self._unread = [index for index, size in enumerate(sizes) if size]
        spare = [i for i in self._unread if targets[i] is None and memories[i] == pb.MEMORY_POOL]
        adopted = await self._adopt(spare) if spare and self._reply.exclusive else {}
        self._unread = [index for index in self._unread if index not in adopted]
        return await self.allocator.complete(
            sizes, [adopted.get(i, t) for i, t in enumerate(targets)]
        )

    async def move(self, regions: Sequence[Region], arrival: Progress | None = None) -> None:
        if self.payload is not None or self.lost is not None:
            return await super().move(regions)
        sizes, memories = self.descriptor.sizes, self.memories
        groups: dict[tuple[bool, bool], list[int]] = defaultdict(list)
        for index in self._unread:
            groups[memories[index] == pb.MEMORY_GPU, regions[index].gpu is not None].append(index)
        for (from_gpu, to_gpu), parts in groups.items():
            # What reaches any host memory reaches the pool too.
            names = preference(min(memories[index] for index in parts), to_gpu=to_gpu)
            slices = [[(index, 0, sizes[index]) for index in parts]]
            if arrival is not None or self._reply.arriving:
                slice_bytes = max(SLICE_BYTES, -(-self.descriptor.nbytes // SLICES))
                slices = list(batches(((index, sizes[index]) for index in parts), slice_bytes))
            for pieces in slices:
                await self._read(names, pieces, select(regions, pieces), from_gpu or to_gpu)
                if arrival is not None:
                    arrival.advance(pieces)

    async def _adopt(self, parts: list[int]) -> dict[int, Region]:
        name = preference(pb.MEMORY_POOL, to_gpu=False)[0]
        if not await self._link.works(name) or not self._link.manager(name).can_adopt:
            return {}
        pieces = [(index, 0, self.descriptor.sizes[index]) for index in parts]
        try:
            regions = await self._reader(name, pieces, fresh=False).adopt(pieces)
        except (TransportError, OSError) as error:
            await self._note_failure(name, error)
            return {}
        self.adopted = True
        self._note_carried(name, pieces)
        return dict(zip(parts, regions, strict=True))

    async def _read(
        self, names: Sequence[str], pieces: list[Segment], targets: list[Region], with_gpu: bool
    ) -> None:
        link, failures = self._link, {}
        for name in names:
            if not await link.works(name):
                continue
            for attempt in range(ATTEMPTS):
                try:
                    reader = self._reader(name, pieces, fresh=attempt > 0)
                    await reader.read(pieces, targets, with_gpu=with_gpu)
                except (TransportError, OSError) as error:
                    await self._note_failure(name, error)
                    failures[name] = str(error)
                else:
                    return self._note_carried(name, pieces)
            link.refuse(name, failures[name], logging.WARNING)
        wanted = link.endpoint.demanded or names
        known = link.endpoint.unavailable | link.refused
        reasons = {name: known[name] for name in names if name in known and name in wanted}
        link.forget_refusals(names)
        detail = "; ".join(f"{name}: {why}" for name, why in (reasons | failures).items())
        raise (UnavailableError if failures else FailedPreconditionError)(
            f"no transport can read from {link.label} ({detail or 'none suits this memory'})"
        )

    def _reader(self, name: str, pieces: list[Segment], *, fresh: bool) -> Reader:
        whole = sum(size for _, _, size in pieces) == self.descriptor.nbytes
        offered = whole and not fresh and name == self._reply.transport
        first = self._reply.transport_options if offered else None
        return Reader(self._link, self._lease, name, first)

    def _note_carried(self, name: str, pieces: list[Segment]) -> None:
        self.carried = [*self.carried, (name, sum(size for _, _, size in pieces))]

    async def _note_failure(self, name: str, error: Exception) -> None:
        """Blame the transport only if the holder is still there."""
        if isinstance(error, TensorexError) and not isinstance(error, TransportError):
            raise error
        await self._link.session.call(ping=pb.Nothing())
        log.info("a transfer from %s by %s failed: %s", self._link.label, name, error)

    async def claim(self, *, kept: bool = True) -> None:
        if not self.claimed:
            adopted = kept and self.adopted
            claim = pb.Claim(request_id=self._lease[0], sequence=self.sequence, adopted=adopted)
            await self._link.session.call(claim=claim)
            self.kept = adopted
        if self.lost is not None:
            raise self.lost.reworded()
