"""Serves RecvTensor on a session: passes a feed's values to the other end, and its word back."""

from __future__ import annotations

import asyncio
from collections import deque
from functools import partial

from tensorex.concurrency import resolve
from tensorex.errors import (
    LeaseLostError,
    ProtocolError,
    RecalledError,
    SessionLostError,
    TensorexError,
)
from tensorex.keys import Key, Step, queue_of, step_from_wire
from tensorex.names import DeviceName, WorkerName
from tensorex.net.session import Reply, error_body
from tensorex.protocol.messages import ACK, CARGO, CLAIMED, CONTENT, REQUEST, VALUE
from tensorex.quantities import MIB
from tensorex.transfer.connection import Connection
from tensorex.transfer.leases import Doubt, Lease
from tensorex.transfer.outbound import ANNOUNCEMENT
from tensorex.transfer.peer import REDIAL_SECONDS
from tensorex.transfer.requests import ONCE, Request
from tensorex.v1 import worker_pb2 as pb
from tensorex.v1.transport_pb2 import Accepts
from tensorex.values.payloads import Payload
from tensorex_server.exchange.core import Exchange

# A value that its receiver may have used stays leased for this long after its connection, for
# the receiver to redial and settle it.
GRACE_SECONDS = 1.5 * REDIAL_SECONDS
# Work stays longer, since the next task to get it, unlike the same one, cannot tell a repeat.
WORK_GRACE_SECONDS = 3.0
MAX_WINDOW = 1024
WINDOW_BYTES = 8 * MIB  # pushed to one receiver and not yet acknowledged


def parse_request(request: pb.RecvTensorRequest) -> tuple[Key, Step]:
    step = step_from_wire(request.step) if request.HasField("step") else request.step_id
    return Key.parse(request.rendezvous_key), step


class Grant:
    def __init__(
        self, exchange: Exchange, link: Connection, request_id: int, feed: Request
    ) -> None:
        self._exchange, self.link, self._request_id, self.feed = exchange, link, request_id, feed
        self._sent: dict[int, int] = {}  # by sequence number, the bytes that were pushed
        self._fetches: dict[int, tuple[asyncio.Task[None], asyncio.Future[Reply]]] = {}
        self._pushed_bytes = 0
        self._withdrawn: dict[int, tuple[WorkerName, int]] = {}  # whose acknowledgement may come
        self._held_back: deque[Lease] | None = None
        feed.listener, feed.on_recall = self._on_change, self._recall

    def _on_change(self, delivery: Lease | None) -> None:
        if delivery is None:
            if self.feed.error is not None:
                refuse(self.link, self._request_id, self.feed.error)
            self._send_held_back()
        elif self._held_back or self._pushed_bytes >= WINDOW_BYTES:
            self._held_back = self._held_back or deque()
            self._held_back.append(delivery)
        else:
            self._send(delivery)

    def _send_held_back(self) -> None:
        while self._held_back and self._pushed_bytes < WINDOW_BYTES:
            delivery = self._held_back.popleft()
            if self.feed.arrived.get(delivery.sequence) is delivery:
                self._send(delivery)

    def _send(self, delivery: Lease) -> None:
        outbound, sequence, payload = self.link.outbound, delivery.sequence, delivery.payload
        presented = ANNOUNCEMENT
        if payload is not None:
            lease = self._request_id, sequence
            presented = outbound.present(lease, payload, delivery, self.feed.window == ONCE)
        flags, reply = presented[:2]
        number = outbound.describe(
            delivery.descriptor, delivery.source, delivery.incarnation, delivery.destination_gpu
        )
        body = b"" if reply is None else reply.SerializeToString()
        outbound.post(VALUE, number, self._request_id, sequence, body, presented)
        pushed = self._sent[sequence] = (
            delivery.descriptor.nbytes if flags & (CONTENT | CARGO) else 0
        )
        self._pushed_bytes += pushed
        delivery.exposed = bool(flags & CLAIMED)
        delivery.on_lost = partial(self._on_lost, delivery)

    def fetch(self, sequence: int, gpu: bytes) -> asyncio.Future[Reply]:
        """Bring in a value that was only announced, and keep it for as long as it is leased."""
        if sequence not in self._sent:
            raise LeaseLostError("the lease has ended")
        if sequence not in self._fetches:
            reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
            relaying = self._relay(self.feed.arrived[sequence], gpu, reply)
            self._fetches[sequence] = self._exchange.endpoint.tasks.spawn(relaying), reply
        return asyncio.shield(self._fetches[sequence][1])

    async def _relay(self, delivery: Lease, gpu: bytes, reply: asyncio.Future[Reply]) -> None:
        lease = self._request_id, delivery.sequence

        async def offer(payload: Payload) -> None:
            export = self.link.outbound.export(lease, payload, delivery)
            resolve(reply, {"value": await export.describe()})
            await asyncio.Future()

        try:
            await self._exchange.relays.hold(delivery, gpu, offer)
        except (LeaseLostError, SessionLostError):
            if delivery.lost is None:
                self.feed.renew()
        except Exception as error:
            self.feed.fail(
                error if isinstance(error, TensorexError) else TensorexError(repr(error))
            )
            raise

    def _on_lost(self, delivery: Lease, error: TensorexError) -> Doubt:
        self._end_lease(delivery.sequence)
        session = self.link.session
        if session.closed:
            return delivery.exposed
        revoked = {"request_id": self._request_id, "sequence": delivery.sequence}
        if not delivery.exposed:
            session.tell(revoked=revoked | error_body(error))
            return False
        doubt: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        sequence = delivery.sequence
        self._withdrawn[sequence] = delivery.source, delivery.incarnation

        def on_reply(reply: pb.Message | None) -> None:
            self._withdrawn.pop(sequence, None)
            resolve(doubt, reply is None or reply.settle.done)

        session.ask(on_reply, revoked=revoked | error_body(error))
        return doubt

    def _recall(self, sequence: int) -> None:
        recalled = {"request_id": self._request_id, "sequence": sequence}
        self.link.session.tell(revoked=recalled | error_body(RecalledError("its ttl ran out")))

    def _end_lease(self, sequence: int) -> None:
        self._pushed_bytes -= self._sent.pop(sequence, 0)
        self.link.outbound.end((self._request_id, sequence))
        if self._fetches and (fetch := self._fetches.pop(sequence, None)):
            fetch[0].cancel()
            fetch[1].cancel()  # its asker hears that the lease has ended

    def acknowledge(self, sequence: int, origin: tuple[WorkerName, int] | None) -> None:
        feed = self.feed
        self._end_lease(sequence)
        if (delivery := feed.arrived.get(sequence)) is not None:
            if self.link.is_to_peer:
                self._exchange.endpoint.bytes_sent += delivery.descriptor.nbytes
            feed.consume(delivery)
        elif origin := origin or self._withdrawn.get(sequence):
            self._exchange.acknowledge(*origin, sequence)
        if self._held_back:
            self._send_held_back()

    def close(self, parting: pb.Parting) -> None:
        for sequence, delivery in self.feed.arrived.items():
            self._end_lease(sequence)
            delivery.exposed &= parting == pb.PARTING_ABANDONS
            delivery.on_lost = partial(_doubt_of, delivery.exposed)
        # Else the source would count a handover as used that never got past this daemon.
        is_harmless = parting == pb.PARTING_ABANDONS and not self.awaits_word
        self.feed.close(pb.PARTING_RETURNS if is_harmless else parting)

    @property
    def awaits_word(self) -> bool:
        return any(delivery.exposed for delivery in self.feed.arrived.values())

    @property
    def awaits_word_of_work(self) -> bool:
        return any(each.exposed and each.is_work for each in self.feed.arrived.values())

    @property
    def has_handed_over(self) -> bool:
        return any(delivery.kept for delivery in self.feed.arrived.values())


def _doubt_of(exposed: bool, _: TensorexError) -> bool:
    return exposed


def refuse(link: Connection, request_id: int, error: TensorexError) -> None:
    link.session.tell(revoked={"request_id": request_id} | error_body(error))


class Grants:
    """By the receiver's incarnation and request, since a settlement may come on a later link."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._grants: dict[tuple[int, int], Grant] = {}

    def serve(self, link: Connection) -> None:
        session, receiver, grants = link.session, link.session.peer.incarnation, self._grants
        accepts = b""

        def on_request(
            _: int, __: int, request_id: int, ___: int, body: bytes, *rest: object
        ) -> None:
            nonlocal accepts
            if (receiver, request_id) in grants:
                raise ProtocolError(f"request {request_id} is already open")
            request = pb.RecvTensorRequest.FromString(body)
            if (said := request.transport_options.value) != accepts:
                accepts, link.outbound.read_by = said, set(Accepts.FromString(said).transports)
            try:
                key, step = parse_request(request)
                window = min(request.window, MAX_WINDOW)
                query = request.query if request.HasField("query") else None
                feed = self._exchange.feed(key, step, queue_of(key, step), window, query)
            except TensorexError as error:
                return refuse(link, request_id, error)
            grants[receiver, request_id] = Grant(self._exchange, link, request_id, feed)
            feed.start()
            if window:
                link.seek_wire()

        def on_ack(_: int, __: int, request_id: int, sequence: int, *rest: object) -> None:
            if (receiver, request_id) in grants:  # else it came first on another link
                self._acknowledge((receiver, request_id), sequence)

        def on_fetch(fetch: pb.Fetch) -> asyncio.Future[Reply]:
            if (receiver, fetch.request_id) not in grants:
                raise LeaseLostError("the request has ended")
            return grants[receiver, fetch.request_id].fetch(fetch.sequence, fetch.gpu)

        session.record_handlers |= {REQUEST: on_request, ACK: on_ack}
        session.handlers |= {
            "fetch": on_fetch,
            "settle": partial(self.settle, link),
            "await_value": lambda request: self._exchange.await_value(*parse_request(request)),
        }
        session.on_close.append(partial(self._orphan, link))

    def _acknowledge(
        self, name: tuple[int, int], sequence: int, origin: tuple[WorkerName, int] | None = None
    ) -> None:
        grant = self._grants[name]
        grant.acknowledge(sequence, origin)
        if grant.feed.window == ONCE:
            del self._grants[name]
            grant.close(pb.PARTING_LEAVES)

    def settle(self, link: Connection, settle: pb.Settle) -> None:
        name, receipt = (link.session.peer.incarnation, settle.request_id), settle.receipt
        if not settle.done:
            grant = self._grants.get(name)
            if grant and settle.parting == pb.PARTING_ABANDONS and grant.awaits_word_of_work:
                self._keep_work(name)  # a daemon has yet to hear from its client
            elif grant:
                self._grants.pop(name).close(settle.parting)
        elif receipt.sequence:
            origin = DeviceName.parse(receipt.source).worker, receipt.incarnation
            if name in self._grants:
                self._acknowledge(name, receipt.sequence, origin)
            else:
                self._exchange.acknowledge(*origin, receipt.sequence)

    def _orphan(self, link: Connection) -> None:
        orphans = [name for name, grant in self._grants.items() if grant.link is link]
        for name in orphans:
            self._grants[name].feed.listener = None
        for name in orphans:
            if self._grants[name].awaits_word_of_work:
                self._keep_work(name)
            elif self._grants[name].awaits_word:
                asyncio.get_running_loop().call_later(GRACE_SECONDS, self._end_grace, name)
            else:
                self._grants.pop(name).close(pb.PARTING_ABANDONS)

    def _keep_work(self, name: tuple[int, int]) -> None:
        self._grants[name].feed.listener = lambda _: self._end_grace(name)  # the word has come
        asyncio.get_running_loop().call_later(WORK_GRACE_SECONDS, self._end_grace, name)

    def _end_grace(self, name: tuple[int, int]) -> None:
        grant = self._grants.get(name)
        if grant is None:
            return
        # Only its receiver knows whether it took what was handed over. So wait for its word,
        # until a successor asks.
        if grant.has_handed_over and not grant.feed.is_contested:
            asyncio.get_running_loop().call_later(GRACE_SECONDS, self._end_grace, name)
        else:
            self._grants.pop(name).close(pb.PARTING_ABANDONS)
