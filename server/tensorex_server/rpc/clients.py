"""A daemon's side of one client's sends, across that client's connections."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable
from contextlib import ExitStack
from typing import NamedTuple

from google.protobuf.message import DecodeError

from tensorex.errors import (
    AbortedError,
    FailedPreconditionError,
    LeaseLostError,
    ProtocolError,
    ResourceExhaustedError,
    UnavailableError,
)
from tensorex.keys import Key, step_from_wire
from tensorex.limits import MAX_WORKERS_PER_CALL
from tensorex.net.session import Reply
from tensorex.protocol.groups import group_from_wire
from tensorex.protocol.messages import CREDIT_BYTES, CREDIT_SECONDS
from tensorex.protocol.routes import Publication, Route, RouteCache
from tensorex.protocol.states import BORROWED
from tensorex.quantities import check_seconds
from tensorex.transfer.connection import Connection
from tensorex.transfer.inbound import RemoteLease
from tensorex.transfer.peer import Peer
from tensorex.transports import GPU_TRANSPORT, HANDOVER_TRANSPORT
from tensorex.v1 import worker_pb2 as pb
from tensorex.values.payloads import TOMBSTONE, Payload, Progress, tombstone
from tensorex_server.exchange.budget import Reservation, footprint_of
from tensorex_server.exchange.core import Exchange
from tensorex_server.exchange.outbox import Held
from tensorex_server.exchange.producers import Producer
from tensorex_server.exchange.relays import is_worth_overlapping
from tensorex_server.rpc.served_requests import GRACE_SECONDS
from tensorex_server.versions.lends import Lend

log = logging.getLogger("tensorex")
_CLIENT_LOST = tombstone(UnavailableError("its sender was lost: it exited, froze or was cut off"))


class AskedSend(NamedTuple):
    route: Route
    ttl: float | None
    is_lent: bool
    reply: pb.RecvTensorResponse | None


def _parse_send(body: bytes) -> AskedSend:
    try:
        send = pb.Send.FromString(body)
    except DecodeError:
        raise ProtocolError("a send is malformed") from None
    if not 0 < len(send.keys) <= MAX_WORKERS_PER_CALL:
        raise ProtocolError(f"a send must have 1 to {MAX_WORKERS_PER_CALL} keys")
    publication = None
    if send.HasField("version"):
        keep, group = max(1, send.keep), group_from_wire(send)
        publication = Publication(send.version, keep, group, send.lend, send.readers or None)
    keys, step = list(map(Key.parse, send.keys)), step_from_wire(send.step)
    if send.on_channel and (publication or step is not None):
        raise ProtocolError("a send on a channel has a step or a version")
    route = Route("send", keys, step, send.on_channel, publication)
    if len(set(route.queues)) < len(route.queues):
        raise ProtocolError("a send names one key twice")
    ttl = check_seconds("ttl", send.ttl) if send.HasField("ttl") else None
    return AskedSend(route, ttl, send.lend, send.value if send.HasField("value") else None)


def _has_only_names(asked: AskedSend) -> bool:
    others = asked.route.step, asked.route.publication, asked.ttl, asked.reply
    return all(each is None for each in others)


SENDS = RouteCache(_parse_send, _has_only_names)


class _Send:
    """It is kept until the client settles it, so that a retry buffers no second copy."""

    intake: asyncio.Task[None] | None = None  # until all of the value is here
    is_published = False  # and so cannot be withdrawn
    # For a `lend`: the receivers that were up as it began, which may be lost before it asks.
    lent_to: dict[Peer, int] | None = None
    lend: Lend | None = None  # of a version

    def __init__(self) -> None:
        self.values: list[Held] = []


class ClientState:
    def __init__(self, exchange: Exchange, closing: asyncio.Event) -> None:
        self._exchange, self._outbox, self._closing = exchange, exchange.outbox, closing
        self.producer = Producer(exchange)
        self._sends: dict[int, _Send] = {}
        self._cut_short: list[Lend] = []  # by a broken connection, before their versions had come
        self._grace: asyncio.TimerHandle | None = None
        self.connection: Connection | None = None
        self._credit = 0  # bytes
        self._credit_timer: asyncio.TimerHandle | None = None
        self._last_on_credit = 0  # its request id, by which a repeat is known

    def attach(self, connection: Connection) -> None:
        self._read_pending()
        if self.connection is not None:
            self.connection.session.close()
        if self._grace is not None:
            self._grace.cancel()
        self._cut_short.clear()
        self.producer.resume_channels()
        self.connection = connection
        connection.session.on_close.append(self._detach)

    def _detach(self) -> None:
        self.connection = None
        for request_id, send in list(self._sends.items()):
            if send.intake is not None:
                if send.lend is not None:  # it ends only if the client does not send it again
                    self._cut_short.append(send.lend)
                    send.lend = None
                self._withdraw(self._sends.pop(request_id))
        self.producer.suspend_channels(_CLIENT_LOST)
        self._grace = asyncio.get_running_loop().call_later(GRACE_SECONDS, self._give_up)

    def _give_up(self) -> None:
        """A `lend` and a channel end with their caller, as they do in an embedded worker."""
        why = UnavailableError("the daemon lost this client, which froze or was cut off")
        for send in self._sends.values():
            if send.lent_to is not None:  # a client that was only frozen comes back to hear this
                self._outbox.withdraw(send.values, why)
            if send.lend is not None:
                send.lend.end(why)
        while self._cut_short:
            self._cut_short.pop().end()
        self.producer.close_channels(_CLIENT_LOST)

    def send(
        self, request_id: int, asked: AskedSend, lease: RemoteLease
    ) -> asyncio.Task[None] | None:
        """Returns the task that reads and buffers the value, unless that is already done."""
        if self._closing.is_set():
            raise UnavailableError(f"the daemon {self._exchange.name} is shutting down")
        if request_id in self._sends:
            return None
        connection, route, payload = self.connection, asked.route, lease.payload
        assert connection is not None
        if lease.descriptor is not TOMBSTONE:
            _ = lease.descriptor.parsed  # only here can its sender be told that it is malformed
        elif payload is None or payload.error is None or not route.on_channel:
            raise ProtocolError("a send has no manifest, and ends no channel")
        self.producer.check(route)
        send = self._sends[request_id] = _Send()
        if route.lends_version:
            send.lend = self._exchange.versions.begin_lend(route)
        elif asked.is_lent:
            peers = (self._exchange.peers.other(queue.receiver) for queue in route.queues)
            send.lent_to = {peer: peer.incarnation for peer in peers if peer and peer.connections}
        if payload is not None and payload.error is not None:
            self.producer.close_channel(route, payload)
            return None
        is_inline = payload is not None and payload.inline is not None
        if payload and is_inline and (values := self.producer.send_now(route, payload, asked.ttl)):
            send.values = values
            connection.inbound.count(lease)
            return None
        send.intake = connection.session.tasks.spawn(self._take_in(connection, asked, lease, send))
        return send.intake

    def grant_credit(self, nbytes: int) -> int:
        """Replace what is left of the client's credit, if the budget has plenty to spare.

        The order of two clients' sends on one channel could not be told if both had credit.
        """
        channels, on_credit = self.producer.channels, self._exchange.on_credit
        is_alone = all(self._outbox.table.senders(queue) == 1 for queue in channels)
        if not (nbytes and is_alone) or self._closing.is_set():
            return 0
        nbytes = min(nbytes, CREDIT_BYTES)
        if not self._outbox.budget.try_set_aside(nbytes - self._credit):
            return 0
        self._credit = nbytes
        on_credit |= dict.fromkeys(channels, (self.producer, self._read_pending))
        if self._credit_timer is not None:
            self._credit_timer.cancel()
        loop = asyncio.get_running_loop()
        self._credit_timer = loop.call_later(2 * CREDIT_SECONDS, self._end_credit)
        return nbytes

    def _read_pending(self) -> None:
        if self.connection is not None:
            self.connection.session.read_pending()

    def _end_credit(self) -> None:
        timer, on_credit = self._credit_timer, self._exchange.on_credit
        self._read_pending()  # this loop may have been too busy to
        if self._credit_timer is timer:
            self._outbox.budget.put_back(self._credit)
            self._credit, self._credit_timer = 0, None
            for queue in [
                each for each, (holder, _) in on_credit.items() if holder is self.producer
            ]:
                del on_credit[queue]

    def send_on_credit(self, request_id: int, asked: AskedSend, lease: RemoteLease) -> None:
        """Hold a value whose `send` has already returned."""
        route, payload, budget = asked.route, lease.payload, self._outbox.budget
        if payload is None or payload.inline is None or payload.error or not route.on_channel:
            raise ProtocolError("only a small value on a channel can be sent on credit")
        if request_id > self._last_on_credit:
            _ = lease.descriptor.parsed
            self.producer.check(route)
            size = footprint_of(payload.descriptor, payload.scalars)
            used = min(size.memory, self._credit)
            self._credit -= used
            budget.put_back(used)
            reservation = budget.charge(Reservation(budget, size, route.queues))
            self._outbox.hold(self.producer, route, payload, reservation, None)
            self._last_on_credit = request_id
            assert self.connection is not None
            self.connection.inbound.count(lease)

    async def _take_in(
        self, connection: Connection, asked: AskedSend, lease: RemoteLease, send: _Send
    ) -> None:
        async with self.producer.turn(asked.route):
            gpu = await self._exchange.relays.gpu_for(
                lease, asked.reply.gpu if asked.reply else b""
            )
            if gpu is not None and await connection.inbound.reader.works(GPU_TRANSPORT):
                try:
                    await self._read(asked, lease, gpu, send)
                except (ResourceExhaustedError, FailedPreconditionError) as error:
                    log.info("buffering a value in host memory: %s", error)
                    await self._read(asked, lease, None, send)
            else:
                await self._read(asked, lease, None, send)
        connection.inbound.count(lease)
        send.intake, send.is_published = None, asked.route.publication is not None

    async def _read(
        self, asked: AskedSend, lease: RemoteLease, gpu: int | None, send: _Send
    ) -> None:
        """A large value is held while it is still being read, so that the next hop can begin."""
        route, partial = asked.route, list[Payload]()

        async def fill() -> Payload:
            regions = await lease.place(await lease.buffers_on(gpu))
            payload = Payload(lease.descriptor, lease.scalars, regions)
            if route.has_one_receiver:
                payload.allow_handover(given=lease.state is BORROWED)
            if is_worth_overlapping(lease, regions) and self._will_be_copied_on(route):
                payload.progress = Progress(lease.descriptor)
                partial.append(payload)
            else:
                await lease.move(regions)
                await lease.claim()
            return payload

        size = footprint_of(lease.descriptor, lease.scalars, 0 if gpu is None else lease.gpu_bytes)
        send.values = await self.producer.send(route, size, fill, None, send.lend)
        for payload in partial:
            assert payload.progress is not None
            try:
                await lease.move(payload.regions, payload.progress)
                await lease.claim()
            except BaseException:
                self._outbox.withdraw(send.values)
                payload.progress.end(LeaseLostError("the sender withdrew the value"))
                raise
            payload.progress.end()
        if asked.ttl is not None:
            self._outbox.expire_after(send.values, asked.ttl)

    def _will_be_copied_on(self, route: Route) -> bool:
        """False if it stays here, or will be handed over to a sole receiver on this host."""
        if not route.has_one_receiver:
            return route.publication is None
        peer = self._exchange.peers.other(route.queues[0].receiver)
        connections = () if peer is None else peer.connections
        return not any(HANDOVER_TRANSPORT in each.outbound.proven for each in connections)

    def settle(self, settle: pb.Settle) -> Awaitable[Reply] | None:
        """Forget a send, or withdraw it and say whether a receiver may have it all the same."""
        send = self._sends.pop(settle.request_id, None)
        if send is None and settle.lend and (route := SENDS[settle.lend].route).lends_version:
            self._exchange.versions.begin_lend(route).end()
        if send is None or settle.done:
            return None
        self._withdraw(send)

        async def answer() -> Reply:
            doubt = send.is_published or await self._outbox.is_in_doubt(send.values)
            return {"settle": pb.Settle(done=doubt)}

        return answer()

    def _withdraw(self, send: _Send) -> None:
        if send.intake is not None:
            send.intake.cancel()
        if send.lend is not None:
            send.lend.end()
        self._outbox.withdraw(send.values)

    async def until_received(self, request_id: int) -> None:
        send = self._sends.get(request_id)
        if send is not None and send.lend is not None:
            return await send.lend.until_ended()
        if send is None or not send.values:
            raise AbortedError("the daemon no longer has this send")
        with ExitStack() as watching:
            for held in send.values:
                peer = self._exchange.peers.other(held.home.receiver)
                was_up = peer is not None and peer in (send.lent_to or ())
                if peer and send.lent_to and was_up and not (peer.connections or held.has_ended):
                    watching.enter_context(peer.watching(send.lent_to[peer]))
            await self._outbox.until_received(send.values)
