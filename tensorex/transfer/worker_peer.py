"""A request to another worker, which is made again on each new connection."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from tensorex.errors import (
    AbortedError,
    LeaseLostError,
    PeerRestartedError,
    RecalledError,
    TensorexError,
    UnavailableError,
)
from tensorex.keys import Key, QueueId, Step
from tensorex.names import ANY_TASK
from tensorex.transfer.attendance import Attendant
from tensorex.transfer.connection import Connection
from tensorex.transfer.leases import Doubt, Lease
from tensorex.transfer.requests import ONCE, Request
from tensorex.v1 import worker_pb2 as pb

if TYPE_CHECKING:
    from tensorex.transfer.peer import Peer

TELL_SECONDS = 1.0


class RemoteRequest(Request, Attendant):
    def __init__(
        self,
        remote: Peer,
        key: Key,
        step: Step,
        slot: QueueId,
        window: int,
        query: pb.Query | None = None,
    ) -> None:
        Request.__init__(self, key, step, slot, window)
        self._query = (
            b"" if query is None else pb.RecvTensorRequest(query=query).SerializeToString()
        )
        if query is not None and not query.HasField("if_present"):
            self.slot = (*slot[:5], -id(self))  # it takes no value, so it waits behind no one
        self._remote = remote
        self.link: Connection | None = None  # the one that the request was made on
        self.request_id = self._source_incarnation = self._consumed = 0

    def start(self) -> None:
        remote, bound = self._remote, self.key.incarnation
        remote.enrol(self, bound if bound and remote.name == str(self.slot[1]) else 0)
        # One at a time on a key, so that a request that is made again keeps its place.
        line = remote.feeds.setdefault(self.slot, {})
        line[self] = None
        if len(line) == 1:
            self.request()
        elif self.is_optional:
            self.fail(_BROKEN)

    def request(self) -> None:
        if not self.request_id and self._remote.links:
            link = self.link = self._remote.links[0]
            key, known = self.key, self._source_incarnation
            if known and not key.incarnation and key.src.worker.task != ANY_TASK:
                key = replace(key, incarnation=known)
            self.request_id = link.inbound.request(self, key, self.step, self.window, self._query)

    def on_value(self, delivery: Lease) -> None:
        assert self.link is not None
        self.source, self._source_incarnation = delivery.source, delivery.incarnation
        if self.window == ONCE:
            self.link.inbound.landings.add(self.request_id)
        # A daemon that had to ask again passes on values whose acknowledgements are on their way.
        if delivery.sequence > self._consumed:
            self._arrive(delivery)

    def on_revoked(self, sequence: int, error: TensorexError) -> Doubt:
        if sequence == 0:
            self.refused(error)
            return True
        if isinstance(error, RecalledError):
            if sequence > self._consumed:
                self.recall(sequence)
            return True
        return sequence not in self.arrived or self._revoke(sequence, error)

    def refused(self, error: TensorexError) -> None:
        """The holder does not know of those behind this one, or it would fail them too."""
        alike = [self]
        if isinstance(error, AbortedError | UnavailableError):
            alike = list(self._remote.feeds[self.slot])
        if isinstance(error, PeerRestartedError):
            alike = [each for each in alike if each.key.incarnation == self.key.incarnation]
        for feed in reversed(alike):
            feed.fail(error)

    def on_link_lost(self) -> None:
        head = next(iter(self.arrived.values()), None)
        if head is None or not head.kept:
            self.renew()
            return
        # The holder counts it as ours and waits for our word, so let it land.
        del self.arrived[head.sequence]
        self._void(_BROKEN)
        self.arrived[head.sequence], self.link = head, None

    def consume(self, delivery: Lease) -> None:
        sequence = self._consumed = delivery.sequence
        del self.arrived[sequence]
        delivery.payload = delivery.on_lost = None
        link = self.link
        if link is not None:
            link.inbound.count(delivery)
        settlement = self.request_id, delivery.source, delivery.incarnation, sequence
        if self.window == ONCE:
            self._forget_request()
            self._remote.settlements.acknowledge(
                settlement, link, now=link is None or not link.inbound.landings
            )
            self.close()
        else:
            self._remote.settlements.acknowledge(settlement, link, now=True)
            if link is None:
                self.renew()

    def renew(self) -> None:
        if self.is_optional:
            self.fail(_BROKEN)
        elif not self.closed:
            self._release(pb.PARTING_ABANDONS if self._void(_BROKEN) else pb.PARTING_RETURNS)
            self.request()

    async def close_and_tell(self) -> None:
        link = self.link
        self.close()
        if link is not None:
            with suppress(TimeoutError):
                async with asyncio.timeout(TELL_SECONDS):
                    await link.session.drain()

    def watch(self) -> None:
        if self.link is not None and (writer := self.link.session.writer).poller is not None:
            writer.poller.watch(writer.wire, self.arrived)

    @property
    def is_congested(self) -> bool:
        if self.link is None:
            return False
        session = self.link.session
        # The other end reads no wire until it has our switch, which may still wait for gRPC.
        return session.grpc.is_busy if session.writes_by == "grpc" else bool(session.grpc.queue)

    async def turn(self) -> None:
        assert self.link is not None
        session = self.link.session
        if session.writes_by == "grpc":
            await session.grpc.turn()
        if session.writes_by != "grpc":
            await session.grpc.drain()

    @property
    def is_contested(self) -> bool:
        return len(self._remote.feeds.get(self.slot, ())) > 1

    def _stop(self, parting: pb.Parting) -> None:
        remote = self._remote
        if self.arrived:
            self._void(_CLOSED)
        self._release(parting)
        remote.dismiss(self)
        line = remote.feeds[self.slot]
        del line[self]
        if line:
            next(iter(line)).request()
        else:
            del remote.feeds[self.slot]

    def _release(self, parting: pb.Parting) -> None:
        if request_id := self.request_id:
            self._forget_request()
            self._remote.settlements.settle(pb.Settle(request_id=request_id, parting=parting))

    def _forget_request(self) -> None:
        if self.link is not None:
            self.link.inbound.forget(self.request_id)
        self.request_id, self.link = 0, None


_BROKEN = LeaseLostError("the lease ended with its connection")
_CLOSED = LeaseLostError("the request has ended")
