"""The receiver's half of a connection: its requests, and leases on values at the other end."""

from __future__ import annotations

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol

from tensorex.errors import ProtocolError, TensorexError, error_named
from tensorex.keys import Key, Step, step_to_wire
from tensorex.memory.allocator import SMALL_LEAF_BYTES, lay_out, padded
from tensorex.memory.regions import Region, Segment, batches, select
from tensorex.names import DeviceName, WorkerName
from tensorex.net.managers import Managers
from tensorex.net.session import Reply
from tensorex.protocol import messages
from tensorex.protocol.messages import CLAIMED, DESCRIPTIONS, EAGER, INLINE, LeaseId, record
from tensorex.protocol.routes import CACHED_ROUTES, MAX_CACHED_LENGTH
from tensorex.protocol.states import (
    ADOPT,
    BORROW,
    BORROWED,
    CLAIM,
    DEFERRED,
    FETCH,
    OFFERED,
    READY,
    SOLE_COPY,
    UNCLAIMED,
)
from tensorex.transfer.leases import Doubt, Lease, lasting_doubt
from tensorex.transfer.reader import Read, Reader
from tensorex.transports import HANDOVER_TRANSPORT, preference
from tensorex.transports.base import pack, unpack
from tensorex.transports.wire import EagerData
from tensorex.v1 import worker_pb2 as pb
from tensorex.v1.transport_pb2 import Accepts, GrpcOptions
from tensorex.values.checks import check_description_size, check_value_size
from tensorex.values.descriptors import Descriptor
from tensorex.values.payloads import (
    SLICE_BYTES,
    SLICES,
    TOMBSTONE,
    Ownership,
    Payload,
    Progress,
    parse_tombstone,
)

_MEMORIES = frozenset(pb.Memory.values())
_EMPTY_REPLY = pb.RecvTensorResponse()


class Description(NamedTuple):
    """What the values that name one number have in common."""

    descriptor: Descriptor
    source: WorkerName
    incarnation: int
    destination_gpu: int | None


class RemoteLease(Lease):
    """Another process holds its value, whose bytes are here only if they were pushed."""

    payload: Payload | None = None
    scalars = b""
    _reply = _EMPTY_REPLY

    def __init__(
        self, inbound: Inbound, request_id: int, sequence: int, description: Description
    ) -> None:
        self._inbound, self._request_id, self.sequence = inbound, request_id, sequence
        self.descriptor, self.source, self.incarnation, self.destination_gpu = description
        self.allocator = inbound.allocator

    def learn(self, reply: pb.RecvTensorResponse) -> None:
        self._reply, self.scalars = reply, reply.scalars
        if reply.claimed:
            self.take_inline(unpack(reply.transport_options, GrpcOptions).content)

    def take_inline(self, inline: bytes) -> None:
        descriptor = self.descriptor
        if len(inline) != descriptor.nbytes:
            raise _wrong_size(descriptor, len(inline))
        if descriptor is TOMBSTONE:
            self.payload = parse_tombstone(self.scalars)
        else:
            self.payload = Payload(descriptor, self.scalars, inline)

    def take_eager(self, eager: EagerData | None) -> None:
        sizes = self.descriptor.sizes
        if eager is None or eager.region.nbytes < padded(sizes):
            raise _wrong_size(self.descriptor, eager.region.nbytes if eager else 0)
        self.payload = Payload(self.descriptor, self.scalars, lay_out(eager.region, sizes))
        # The parts share one block, so a part that is kept pins all the others.
        if eager.keepable and sum(sizes) - max(sizes, default=0) < SMALL_LEAF_BYTES:
            self.payload.ownership = Ownership.EXCLUSIVE

    @property
    def memories(self) -> Sequence[int]:
        if self.payload is not None:
            return super().memories
        memories = self._reply.memories[:]
        if len(memories) != len(self.descriptor.sizes) or not _MEMORIES.issuperset(memories):
            raise ProtocolError("a reply does not say where each part of its value lies")
        return memories

    async def open(self, gpu: bytes) -> None:
        if self.state is DEFERRED:
            fetch = pb.Fetch(request_id=self._request_id, sequence=self.sequence, gpu=gpu)
            reply = await self._inbound.session.call(fetch=fetch)
            self._check_not_lost()
            self.learn(reply.value)
            self.advance(FETCH)
            if self.payload is not None:
                self.advance(CLAIM)

    async def place(self, targets: Sequence[Region | None]) -> list[Region]:
        self._check_not_lost()
        if self.payload is not None:
            return await super().place(targets)
        sizes, memories = self.descriptor.sizes, self.memories
        filled = [index for index, size in enumerate(sizes) if size]
        spare = [i for i in filled if targets[i] is None and memories[i] == pb.MEMORY_POOL]
        self.read_by = ()
        borrowed = await self._borrow(spare) if spare and self._reply.exclusive else {}
        self._unread = [index for index in filled if index not in borrowed]
        targets = [borrowed.get(index, target) for index, target in enumerate(targets)]
        return await self.allocator.complete(sizes, targets)

    async def _borrow(self, parts: list[int]) -> dict[int, Region]:
        read = self._read_of([(index, 0, self.descriptor.sizes[index]) for index in parts])
        regions = await self._inbound.reader.borrow(read)
        self._check_not_lost()
        if regions is None:
            return {}
        if self.state is OFFERED:
            self.advance(BORROW)
        self._count(HANDOVER_TRANSPORT, read)
        return dict(zip(parts, regions, strict=True))

    async def move(self, regions: Sequence[Region], progress: Progress | None = None) -> None:
        self._check_not_lost()
        if self.payload is not None:
            return await super().move(regions)
        sizes, memories, reader = self.descriptor.sizes, self.memories, self._inbound.reader
        groups: dict[tuple[bool, bool], list[int]] = defaultdict(list)
        for index in self._unread:
            groups[memories[index] == pb.MEMORY_GPU, regions[index].gpu is not None].append(index)
        for (from_gpu, to_gpu), parts in groups.items():
            # What reaches any host memory reaches the pool too.
            memory = min(memories[index] for index in parts)
            names = preference(
                memory if self.may_map or from_gpu else pb.MEMORY_HOST, to_gpu=to_gpu
            )
            slices = [[(index, 0, sizes[index]) for index in parts]]
            if progress is not None or self._reply.arriving:
                slice_bytes = max(SLICE_BYTES, -(-self.descriptor.nbytes // SLICES))
                slices = list(batches(((index, sizes[index]) for index in parts), slice_bytes))
            for segments in slices:
                read, targets = self._read_of(segments), select(regions, segments)
                name = await reader.read(names, read, targets, with_gpu=from_gpu or to_gpu)
                self._count(name, read)
                if progress is not None:
                    progress.advance(segments)

    def _read_of(self, segments: list[Segment]) -> Read:
        is_whole = sum(size for _, _, size in segments) == self.descriptor.nbytes
        lease = LeaseId(self._request_id, self.sequence)
        return Read(lease, segments, self._reply if is_whole else None, self._reply.gpu)

    def _count(self, transport: str, read: Read) -> None:
        self.read_by += ((transport, sum(size for _, _, size in read.segments)),)

    async def claim(self, *, adopt: bool = True) -> None:
        if self.state in UNCLAIMED:
            adopt &= self.state is BORROWED
            claim = pb.Claim(request_id=self._request_id, sequence=self.sequence, adopted=adopt)
            await self._inbound.session.call(claim=claim)
            if self.state in UNCLAIMED:
                self.advance(ADOPT if adopt else CLAIM)
        self._check_not_lost()

    def forward(self, *, adopted: bool) -> None:
        """The next process may keep this daemon's copy, which leaves the holder's intact."""
        super().forward(adopted=adopted and self.state in SOLE_COPY)

    def _check_not_lost(self) -> None:
        if self.error is not None:
            raise self.error.reworded()


class RequestOnConnection(Protocol):
    """A request, as its connection sees it."""

    def on_lease(self, lease: RemoteLease) -> None: ...

    def on_revoked(self, sequence: int, error: TensorexError) -> Doubt: ...

    def on_connection_lost(self) -> None: ...


class Inbound:
    def __init__(self, managers: Managers, received: Counter[str]) -> None:
        """`received` counts payload bytes by transport."""
        self.session, self._endpoint, self._received = managers.session, managers.endpoint, received
        self.allocator, self.reader = self._endpoint.allocator, Reader(managers)
        self.requests: dict[int, RequestOnConnection] = {}
        self.last_transport = ""
        self._descriptions: dict[int, Description] = {}
        self.session.route_to(self)

    def send_request(
        self, request: RequestOnConnection, key: Key, step: Step, window: int, rest: bytes
    ) -> int:
        """Send a request, and return its id. `rest` has its other fields, serialised."""
        request_id = next(self._endpoint.request_ids)
        self.requests[request_id] = request
        may_recur = step is None and len(key.name) <= MAX_CACHED_LENGTH
        body = (_cached_request if may_recur else _encode_request)(
            key.src, key.incarnation, key.dst, key.name, key.frame, key.iteration,
            step, window, self.reader.proven,
        )  # fmt: skip
        # Joined protobufs parse as one.
        self.session.writer.post(record(messages.REQUEST, body + rest, request_id))
        return request_id

    def count(self, lease: Lease) -> None:
        """Add a value that was consumed to the stats."""
        carried = lease.read_by or ((self.session.reads_by, lease.descriptor.nbytes),)
        for name, nbytes in carried:
            if nbytes:
                self._received[name] += nbytes
                self.last_transport = name
        if self._endpoint.tracer is not None:
            self._endpoint.tracer.note(carried)

    def lease_in(
        self,
        flags: int,
        number: int,
        request_id: int,
        sequence: int,
        reply: pb.RecvTensorResponse | None,
        inline: bytes,
        eager: EagerData | None,
    ) -> RemoteLease:
        """The value of a VALUE or a SEND."""
        if (description := self._descriptions.get(number)) is None:
            raise ProtocolError(f"a value names description {number}, which never came")
        lease = RemoteLease(self, request_id, sequence, description)
        if reply is not None:
            lease.learn(reply)
        if flags & INLINE:
            lease.take_inline(inline)
        elif flags & EAGER:
            lease.take_eager(eager)
        if flags & CLAIMED or (reply is not None and reply.claimed):
            if lease.payload is None:
                raise _wrong_size(lease.descriptor, 0)
            lease.state = READY
        else:
            lease.state = DEFERRED if reply is None and lease.payload is None else OFFERED
        return lease

    def on_value(
        self,
        flags: int,
        number: int,
        request_id: int,
        sequence: int,
        body: bytes,
        inline: bytes,
        eager: EagerData | None,
    ) -> None:
        if request := self.requests.get(request_id):
            reply = pb.RecvTensorResponse.FromString(body) if body else None
            lease = self.lease_in(flags, number, request_id, sequence, reply, inline, eager)
            request.on_lease(lease)

    def on_description(self, said: pb.Description) -> None:
        check_description_size(said.manifest, said.sizes, b"")
        check_value_size(sum(said.sizes))
        is_tombstone = not (said.manifest or said.sizes)
        self._descriptions[said.number % DESCRIPTIONS] = Description(
            TOMBSTONE if is_tombstone else Descriptor(said.manifest, said.sizes[:]),
            DeviceName.parse(said.source or "client").worker,
            said.incarnation,
            said.destination_gpu if said.HasField("destination_gpu") else None,
        )

    def on_revoked(self, said: pb.Revoked) -> Reply | Awaitable[Reply]:
        """The reply says whether a user may have the value all the same."""
        request = self.requests.get(said.request_id)
        error = error_named(said.error.type, said.error.message)
        doubt = lasting_doubt() if request is None else request.on_revoked(said.sequence, error)
        if doubt is None or doubt.done():
            return {"settle": pb.Settle(done=doubt is not None and doubt.result())}

        async def later() -> Reply:
            return {"settle": pb.Settle(done=await asyncio.shield(doubt))}

        return later()


def _wrong_size(descriptor: Descriptor, nbytes: int) -> ProtocolError:
    return ProtocolError(
        f"a value came with {nbytes} bytes, but its description has {descriptor.nbytes}"
    )


def _encode_request(
    src: DeviceName,
    incarnation: int,
    dst: DeviceName,
    name: str,
    frame: int,
    iteration: int,
    step: Step,
    window: int,
    transports: tuple[str, ...],
) -> bytes:
    """It takes a key's fields, which hash several times faster than the key."""
    return pb.RecvTensorRequest(
        rendezvous_key=str(Key(src, incarnation, dst, name, frame, iteration)),
        step=step_to_wire(step),
        window=window,
        dma_ok=True,
        transport_options=_accepts(transports),
    ).SerializeToString()


_cached_request = lru_cache(CACHED_ROUTES)(_encode_request)
_accepts = lru_cache(64)(lambda transports: pack(Accepts(transports=transports)))
