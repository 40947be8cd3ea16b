"""The reading side of a link: its requests, and the values that come."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Awaitable
from functools import lru_cache
from typing import TYPE_CHECKING

from tensorex.errors import ProtocolError, error_named
from tensorex.keys import Key, Step, step_to_wire
from tensorex.memory.allocator import lay_out, padded
from tensorex.names import DeviceName, WorkerName
from tensorex.net.session import Reply
from tensorex.protocol.messages import CARGO, CLAIMED, CONTENT, DESCRIPTIONS, REQUEST, VALUE, record
from tensorex.transfer.leases import Doubt, Lease
from tensorex.transfer.remote_leases import Pull, disagreement
from tensorex.transports.base import pack
from tensorex.transports.wire import EagerData
from tensorex.v1 import worker_pb2 as pb
from tensorex.v1.transport_pb2 import Accepts
from tensorex.values.checks import check_description_size, check_value_size
from tensorex.values.descriptors import Descriptor
from tensorex.values.payloads import Payload

if TYPE_CHECKING:
    from tensorex.transfer.connection import Connection
    from tensorex.transfer.worker_peer import RemoteRequest


class Inbound:
    def __init__(self, link: Connection, received: Counter[str]) -> None:
        self._link, self._session, self._received = link, link.session, received
        self._tracer, self.last_transport = link.endpoint.tracer, ""
        self.feeds: dict[int, RemoteRequest] = {}
        self.landings: set[int] = set()  # requests for one value that have got it
        self._descriptions: dict[int, tuple[Descriptor, WorkerName, int, int | None]] = {}
        link.session.record_handlers[VALUE] = self._on_value
        link.session.handlers |= {"description": self._describe, "revoked": self._on_revoked}

    def request(self, feed: RemoteRequest, key: Key, step: Step, window: int, query: bytes) -> int:
        link, request_id = self._link, next(self._link.endpoint.request_ids)
        self.feeds[request_id] = feed
        # Joined protobufs parse as one.
        body = pb.RecvTensorRequest(rendezvous_key=str(key)).SerializeToString()
        body += _rest_of_request(step, window, *link.proven) + query
        self._session.writer.post(record(REQUEST, body, request_id))
        if window:
            link.seek_wire()
        return request_id

    def forget(self, request_id: int) -> None:
        del self.feeds[request_id]
        self.landings.discard(request_id)

    def count(self, delivery: Lease) -> None:
        for name, nbytes in delivery.carried:
            if nbytes:
                self._received[name] += nbytes
                self.last_transport = name
        if self._tracer is not None:
            self._tracer.note(delivery.carried)

    def pull(
        self,
        lease: tuple[int, int],
        flags: int,
        number: int,
        reply: pb.RecvTensorResponse | None,
        content: bytes,
        cargo: EagerData | None,
    ) -> Pull:
        """The value of a VALUE or a SEND."""
        pull = Pull(self._link, lease)
        if number not in self._descriptions:
            raise ProtocolError(f"a value names description {number}, which never came")
        descriptor, pull.source, pull.incarnation, pull.destination_gpu = self._descriptions[number]
        pull.descriptor, pull.claimed = descriptor, bool(flags & CLAIMED)
        if reply is not None:
            pull.learn(reply)
        if flags & CONTENT:
            if len(content) != descriptor.nbytes:
                raise disagreement(descriptor, len(content))
            pull.payload = Payload(descriptor, pull.scalars, content)
        elif flags & CARGO:
            if cargo is None or cargo.region.nbytes < padded(descriptor.sizes):
                raise disagreement(descriptor, cargo.region.nbytes if cargo else 0)
            pull.payload = Payload(
                descriptor, pull.scalars, lay_out(cargo.region, descriptor.sizes)
            )
            pull.payload.exclusive = cargo.keepable
        elif pull.claimed and pull.payload is None:
            raise disagreement(descriptor, 0)
        else:
            return pull
        pull.carried = [(self._session.reads_by, descriptor.nbytes)]
        return pull

    def _on_value(
        self,
        flags: int,
        number: int,
        request_id: int,
        sequence: int,
        body: bytes,
        content: bytes,
        cargo: EagerData | None,
    ) -> None:
        if feed := self.feeds.get(request_id):
            reply = pb.RecvTensorResponse.FromString(body) if body else None
            feed.on_value(self.pull((request_id, sequence), flags, number, reply, content, cargo))

    def _describe(self, said: pb.Description) -> None:
        gpu = said.destination_gpu if said.HasField("destination_gpu") else None
        source = DeviceName.parse(said.source or "client").worker
        check_description_size(said.manifest, said.sizes, b"")
        check_value_size(sum(said.sizes))
        descriptor = Descriptor(said.manifest, said.sizes[:])
        self._descriptions[said.number % DESCRIPTIONS] = descriptor, source, said.incarnation, gpu

    def _on_revoked(self, said: pb.Revoked) -> Reply | Awaitable[Reply]:
        feed, error = (
            self.feeds.get(said.request_id),
            error_named(said.error.type, said.error.message),
        )
        return answer_with(feed is None or feed.on_revoked(said.sequence, error))


def answer_with(doubt: Doubt) -> Reply | Awaitable[Reply]:
    """The reply to a withdrawal."""

    async def later() -> Reply:
        assert not isinstance(doubt, bool)
        return {"settle": pb.Settle(done=await asyncio.shield(doubt))}

    return {"settle": pb.Settle(done=doubt)} if isinstance(doubt, bool) else later()


@lru_cache(maxsize=256, typed=True)
def _rest_of_request(step: Step, window: int, *transports: str) -> bytes:
    options = pack(Accepts(transports=transports))
    return pb.RecvTensorRequest(
        step=step_to_wire(step), dma_ok=True, transport_options=options, window=window
    ).SerializeToString()
