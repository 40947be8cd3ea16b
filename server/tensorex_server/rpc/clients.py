"""What a daemon does for one client, across that client's connections."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

from tensorex.errors import (
    AbortedError,
    FailedPreconditionError,
    LeaseLostError,
    ProtocolError,
    ResourceExhaustedError,
    UnavailableError,
)
from tensorex.keys import Key, QueueId, queue_of, step_from_wire
from tensorex.limits import MAX_WORKERS_PER_CALL
from tensorex.net.session import Reply
from tensorex.protocol.routes import Publication, Route
from tensorex.protocol.table import Opening
from tensorex.quantities import check_seconds
from tensorex.transfer.connection import Connection
from tensorex.transfer.peer import Peer
from tensorex.transfer.remote_leases import Pull
from tensorex.v1 import worker_pb2 as pb
from tensorex.values.payloads import Payload, Progress, notice
from tensorex_server.exchange.core import Exchange
from tensorex_server.exchange.outbox import HeldValue, cost_of
from tensorex_server.exchange.receipts import received
from tensorex_server.exchange.relays import is_worth_overlapping
from tensorex_server.rpc.served_requests import GRACE_SECONDS

log = logging.getLogger("tensorex")
_CLIENT_LOST = notice(UnavailableError("its sender was lost: it exited, froze or was cut off"))


@dataclass
class _Send:
    """Kept until the client settles it, so that a retry buffers no second copy."""

    lend: bool
    is_published: bool = False  # which cannot be withdrawn
    buffering: asyncio.Task[None] | None = None  # until all of it is here
    consignments: list[HeldValue] = field(default_factory=list)
    # The receivers that were up when a `lend` began, which may be lost before it asks for news.
    met: dict[Peer, int] = field(default_factory=dict)


class ClientState:
    def __init__(self, exchange: Exchange, incarnation: int) -> None:
        self._exchange, self._outbox, self._incarnation = exchange, exchange.outbox, incarnation
        self._sends: dict[int, _Send] = {}
        self._channels: dict[QueueId, tuple[Key, Opening]] = {}
        self._grace: asyncio.TimerHandle | None = None
        self.link: Connection | None = None

    def attach(self, link: Connection) -> None:
        if self.link is not None:
            self.link.session.close()
        if self._grace is not None:
            self._grace.cancel()
        for slot in self._channels:
            self._outbox.lapsing.pop(slot, None)
        self.link = link
        link.session.on_close.append(self._detach)

    def _detach(self) -> None:
        self.link = None
        for request_id, send in list(self._sends.items()):
            if send.buffering is not None:
                self._withdraw(self._sends.pop(request_id))
        for slot in self._channels:
            self._outbox.lapsing[slot] = partial(self._close_channel, slot, _CLIENT_LOST)
        self._grace = asyncio.get_running_loop().call_later(GRACE_SECONDS, self._give_up)

    def _give_up(self) -> None:
        """A `lend` and a channel end with their caller, as they do in an embedded worker."""
        for send in self._sends.values():
            if send.lend:  # a client that was only frozen comes back to hear this
                why = UnavailableError("the daemon lost this client, which froze or was cut off")
                self._outbox.withdraw(send.consignments, why)
        for slot in list(self._channels):
            self._outbox.lapsing.pop(slot, None)
            self._close_channel(slot, _CLIENT_LOST)

    def _close_channel(self, slot: QueueId, end: Payload) -> None:
        self._outbox.close_channel(slot, *self._channels.pop(slot), end)

    def open_channel(self, key: Key) -> None:
        self._exchange.peers.check_step(key.dst.worker, None)
        if (slot := queue_of(key, None)) not in self._channels:
            self._channels[slot] = key, self._outbox.open_channel(slot)

    def send(self, request_id: int, request: pb.Send, pull: Pull) -> asyncio.Task[None] | None:
        if request_id in self._sends:
            return None
        assert self.link is not None
        route = self._route_of(request, pull)
        self._exchange.admit(route)
        for key in route.keys if request.on_channel else ():
            self.open_channel(key)
        ttl = check_seconds("ttl", request.ttl) if request.HasField("ttl") else None
        send = self._sends[request_id] = _Send(request.lend)
        if request.lend:
            remotes = (self._exchange.peers.other(slot[2]) for slot in route.slots)
            send.met = {each: each.incarnation for each in remotes if each and each.links}
        payload, cost = pull.payload, cost_of(pull.descriptor, pull.scalars, 0)
        if payload is not None and not payload.descriptor.manifest:
            for slot in route.slots:
                self._close_channel(slot, payload)
        elif (
            payload
            and payload.content is not None
            and not route.publication
            and self._outbox.try_reserve(cost, route)
        ):
            send.consignments = self._outbox.hold(self._incarnation, route, payload, cost, ttl)
            self.link.inbound.count(pull)
        else:
            buffering = self._buffer(self.link, route, ttl, pull, request.value.gpu, send)
            send.buffering = self.link.session.tasks.spawn(buffering)
        return send.buffering

    def _route_of(self, request: pb.Send, pull: Pull) -> Route:
        """Refuses here what no receiver could take, since only here can its sender be told."""
        if not 0 < len(request.keys) <= MAX_WORKERS_PER_CALL:
            raise ProtocolError(f"a send must have 1 to {MAX_WORKERS_PER_CALL} keys")
        route = Route("send", list(map(Key.parse, request.keys)), step_from_wire(request.step))
        if request.HasField("version"):
            route.publication = Publication(request.version, max(1, request.keep))
        if len(set(route.slots)) < len(route.slots):
            raise ProtocolError("a send names one key twice")
        if pull.descriptor.manifest:
            _ = pull.descriptor.parsed
        elif pull.payload is None or pull.descriptor.sizes or not request.on_channel:
            raise ProtocolError("a send has no manifest, and ends no channel")
        return route

    async def _buffer(
        self,
        link: Connection,
        route: Route,
        ttl: float | None,
        pull: Pull,
        uuid: bytes,
        send: _Send,
    ) -> None:
        with self._exchange.steps.guard(route.step):
            gpu = await self._exchange.relays.gpu_for(pull, uuid)
            if gpu is not None and await link.works("cuda_ipc"):
                try:
                    await self._read(route, ttl, pull, gpu, send)
                except (ResourceExhaustedError, FailedPreconditionError) as error:
                    log.info("buffering a value in host memory: %s", error)
                    await self._read(route, ttl, pull, None, send)
            else:
                await self._read(route, ttl, pull, None, send)
        link.inbound.count(pull)
        send.buffering = None

    async def _read(
        self, route: Route, ttl: float | None, pull: Pull, gpu: int | None, send: _Send
    ) -> None:
        outbox = self._outbox
        cost = cost_of(pull.descriptor, pull.scalars, 0 if gpu is None else pull.gpu_bytes)
        await self._exchange.reserve(route, cost)
        arrival = None
        try:
            regions = await pull.place(await pull.buffers_on(gpu))
            payload = Payload(pull.descriptor, pull.scalars, regions)
            payload.exclusive, payload.given = route.has_one_receiver, pull.adopted
            if is_worth_overlapping(pull) and self._will_be_copied_on(route):
                arrival = payload.arrival = Progress(pull.descriptor)
                send.consignments = outbox.hold(self._incarnation, route, payload, cost, None)
            await pull.move(regions, arrival)
            await pull.claim()
        except BaseException:
            if arrival is None:
                outbox.unreserve(cost, route)
            else:
                outbox.withdraw(send.consignments)
                arrival.end(LeaseLostError("the sender withdrew the value"))
            raise
        if arrival is None:
            send.consignments = self._exchange.hold(self._incarnation, route, payload, cost, ttl)
            send.is_published = route.publication is not None
        else:
            arrival.end()
            outbox.limit_life(send.consignments, ttl)

    def _will_be_copied_on(self, route: Route) -> bool:
        """False if it stays here, or will be handed over to a sole receiver on this host."""
        remote = self._exchange.peers.other(route.slots[0][2])
        is_near = remote is not None and any(
            "shm" in each.outbound.read_by for each in remote.links
        )
        return route.publication is None and not (is_near and route.has_one_receiver)

    def settle(self, settle: pb.Settle) -> Awaitable[Reply] | None:
        """Forget a send, or withdraw it and say whether a receiver may have it all the same."""
        send = self._sends.pop(settle.request_id, None)
        if send is None or settle.done:
            return None
        self._withdraw(send)

        async def answer() -> Reply:
            doubt = send.is_published or await self._outbox.is_in_doubt(send.consignments)
            return {"settle": pb.Settle(done=doubt)}

        return answer()

    def _withdraw(self, send: _Send) -> None:
        if send.buffering is not None:
            send.buffering.cancel()
        self._outbox.withdraw(send.consignments)

    async def flush(self, flush: pb.Flush) -> None:
        if not flush.request_id:
            return await self._exchange.flush(self._incarnation, step_from_wire(flush.step))
        send = self._sends.get(flush.request_id)
        if send is None or not send.consignments:
            raise AbortedError("the daemon no longer has this send")
        with ExitStack() as attending:
            for each in send.consignments:
                remote = self._exchange.peers.other(each.key.dst.worker)
                if remote in send.met and not (remote.links or each.is_over):
                    attending.enter_context(remote.attend(send.met[remote]))
            await received(send.consignments, self._exchange.peers)
