"""Serves the requests of peers and clients.

The worker makes the same request on the asker's behalf, to its own table or to another worker,
and forwards each lease that it gets. So a sender and a relaying daemon run the same code.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from tensorex.concurrency import resolve
from tensorex.errors import LeaseLostError, RecalledError, SessionLostError, TensorexError
from tensorex.names import WorkerName
from tensorex.net.session import Reply, Session, error_body
from tensorex.protocol.messages import LeaseId
from tensorex.protocol.states import LOST, MAY_BE_USED, RELEASE, SOLE_COPY
from tensorex.quantities import MIB
from tensorex.transfer.connection import Connection
from tensorex.transfer.leases import Doubt, Lease, lasting_doubt
from tensorex.transfer.peer import REDIAL_SECONDS
from tensorex.transfer.requests import (
    ABANDONS,
    LEAVES,
    ONCE,
    RETURNS,
    Listener,
    ReleaseReason,
    Request,
)
from tensorex.v1 import worker_pb2 as pb
from tensorex.values.payloads import Payload
from tensorex_server.exchange.core import Exchange
from tensorex_server.exchange.headroom import LEAST_PATIENCE
from tensorex_server.exchange.local_requests import QueryRequest

# A value that its receiver may have used stays leased for this long after its connection, for
# the receiver to redial and ack it.
GRACE_SECONDS = 1.5 * REDIAL_SECONDS
# One for any task stays longer, since the next task, unlike the same one, cannot tell a repeat.
ANY_TASK_GRACE_SECONDS = 3.0
PUSHED_BYTES = 8 * MIB  # to one request, and not yet acked


class Origin(NamedTuple):
    source: WorkerName
    incarnation: int


class _Relaying(NamedTuple):
    task: asyncio.Task[None]
    reply: asyncio.Future[Reply]


def refuse(session: Session, request_id: int, error: TensorexError) -> None:
    session.tell(revoked={"request_id": request_id} | error_body(error))


class ServedRequest(Listener):
    # These are made when they are first needed, as most requests get one small value.
    _held_back: deque[Lease] | None = None
    _relaying: dict[int, _Relaying] | None = None
    _withdrawn: dict[int, Origin] | None = None  # values whose ack may yet come
    _pushed_bytes = 0
    _is_closing = False
    patience = LEAST_PATIENCE
    is_overdue = False  # a lease has outlived its ttl
    on_settled: Callable[[], None] | None = None  # once its asker has gone, at any change

    def __init__(
        self, exchange: Exchange, connection: Connection, request_id: int, request: Request
    ) -> None:
        self._exchange, self.connection, self._id = exchange, connection, request_id
        self.request, request.listener = request, self
        self._sent: dict[int, int] = {}  # by sequence number, the bytes that were pushed

    def on_lease(self, lease: Lease) -> None:
        if self.on_settled is not None:
            self.on_settled()
        elif self.connection.session.closed:
            pass
        elif self._held_back or self._pushed_bytes >= PUSHED_BYTES:
            self._held_back = self._held_back or deque()
            self._held_back.append(lease)
        else:
            self._send(lease)

    def _send(self, lease: Lease) -> None:
        pushed = self.connection.outbound.send_value(self._id, lease, self.request.window == ONCE)
        self._sent[lease.sequence] = pushed
        self._pushed_bytes += pushed

    def _send_held_back(self) -> None:
        while self._held_back and self._pushed_bytes < PUSHED_BYTES:
            if not (lease := self._held_back.popleft()).has_ended:
                self._send(lease)

    def on_change(self) -> None:
        if self.on_settled is not None:
            self.on_settled()
        elif not self.connection.session.closed:
            if self.request.error is not None:
                refuse(self.connection.session, self._id, self.request.error)
            self._send_held_back()

    def on_lost(self, lease: Lease, was_forwarded: bool) -> Doubt:
        sequence, session = lease.sequence, self.connection.session
        if not self._end_lease(sequence) or session.closed or self._is_closing:
            return lasting_doubt() if was_forwarded else None
        assert lease.error is not None
        revoked = {"request_id": self._id, "sequence": sequence} | error_body(lease.error)
        if not was_forwarded:
            session.tell(revoked=revoked)
            return None
        doubt: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        withdrawn = self._withdrawn = self._withdrawn or {}
        origin = withdrawn[sequence] = Origin(lease.source, lease.incarnation)

        def on_reply(reply: pb.Message | None) -> None:
            if withdrawn.get(sequence) is origin:  # else it was offered and lost again meanwhile
                del withdrawn[sequence]
            resolve(doubt, reply is None or reply.settle.done)

        session.ask(on_reply, revoked=revoked)
        return doubt

    def on_recall(self, sequence: int) -> bool:
        self.is_overdue = True
        recalled = error_body(RecalledError("its ttl ran out"))
        self.connection.session.tell(
            revoked={"request_id": self._id, "sequence": sequence} | recalled
        )
        return True

    def fetch(self, sequence: int, gpu: bytes) -> asyncio.Future[Reply]:
        """Read a value that was deferred, and keep it for as long as it is leased."""
        if sequence not in self._sent or sequence not in self.request.leases:
            raise LeaseLostError("the lease has ended")
        relaying = self._relaying = self._relaying or {}
        if sequence not in relaying:
            reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
            work = self._relay(self.request.leases[sequence], gpu, reply)
            relaying[sequence] = _Relaying(self._exchange.endpoint.tasks.spawn(work), reply)
        return asyncio.shield(relaying[sequence].reply)

    async def _relay(self, lease: Lease, gpu: bytes, reply: asyncio.Future[Reply]) -> None:
        outbound = self.connection.outbound

        async def serve(payload: Payload) -> None:
            offer = outbound.offer(LeaseId(self._id, lease.sequence), payload, lease)
            resolve(reply, {"value": await offer.reply_with_bytes(outbound.proven)})
            await asyncio.Future()  # until `_end_lease` cancels this task

        try:
            await self._exchange.relays.hold(lease, gpu, serve)
        except (LeaseLostError, SessionLostError):
            if lease.state is not LOST:
                self.request.renew()
        except Exception as error:
            self.request.fail(
                error if isinstance(error, TensorexError) else TensorexError(repr(error))
            )
            raise

    @property
    def holds_headroom(self) -> bool:
        if isinstance(self.request, QueryRequest):
            lease = self.request.oldest
            return bool(lease and lease.payload and lease.descriptor.nbytes)
        return any(not each.task.done() for each in (self._relaying or {}).values())

    @property
    def stages(self) -> bool:
        offers = (self.connection.outbound.offers.get(LeaseId(self._id, n)) for n in self._sent)
        return any(offer and offer.staged_windows for offer in offers)

    def give_way(self) -> None:
        """Free what is held for a transfer that has stalled. It starts again when it can."""
        self.patience *= 2  # or a party that stalls again and again might never finish
        request, outbound = self.request, self.connection.outbound
        if isinstance(request, QueryRequest):
            for sequence in self._sent:
                outbound.end(self._id, sequence)
            return request.let_go()
        was_read = [n for n in self._relaying or () if request.leases[n].state in MAY_BE_USED]
        for sequence in was_read:  # only its ack is missing
            assert self._relaying is not None
            outbound.end(self._id, sequence)
            self._relaying[sequence].task.cancel()
        if not was_read:
            request.renew()

    def _end_lease(self, sequence: int) -> bool:
        """Returns whether the asker had been told of it."""
        if (pushed := self._sent.pop(sequence, None)) is None:
            return False
        self._pushed_bytes -= pushed
        self.connection.outbound.end(self._id, sequence)
        if self._relaying and (relaying := self._relaying.pop(sequence, None)):
            relaying.task.cancel()
            relaying.reply.cancel()  # its asker hears that the lease has ended
        return True

    def acknowledge(self, sequence: int, origin: Origin | None) -> None:
        self._end_lease(sequence)
        self.patience = LEAST_PATIENCE
        if (lease := self.request.leases.get(sequence)) is not None:
            if self.connection.session.peer_is_worker:
                self._exchange.bytes_sent += lease.descriptor.nbytes
            self.request.consume(lease, False)
        elif origin := origin or (self._withdrawn or {}).get(sequence):
            self._exchange.acknowledge(*origin, sequence)
        if self._held_back:
            self._send_held_back()

    def close(self, reason: ReleaseReason) -> None:
        self._is_closing, self.on_settled = True, None
        for sequence in list(self._sent):
            self._end_lease(sequence)
        if reason != ABANDONS:
            for lease in self.forwarded():
                lease.advance(RELEASE)
        elif not self.forwarded():
            reason = RETURNS  # or the source would count as used a handover that got no further
        self.request.close(reason)

    def forwarded(self) -> list[Lease]:
        """The leases whose values a user may have, until their receiver says."""
        return [lease for lease in self.request.leases.values() if lease.state in MAY_BE_USED]


class ServedRequests:
    """They outlive their connection for a while, since an ack may come on the next one."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        # By the asker's incarnation and its id for the request.
        self.open: dict[tuple[int, int], ServedRequest] = {}

    def acknowledge(self, name: tuple[int, int], sequence: int, origin: Origin | None) -> None:
        """An ack with no origin is only a header, which is valid only while its request is."""
        if (served := self.open.get(name)) is None:
            return None if origin is None else self._exchange.acknowledge(*origin, sequence)
        served.acknowledge(sequence, origin)
        if served.request.window == ONCE:
            self.open.pop(name, None)
            if not served.request.is_closed:
                served.close(LEAVES)

    def release(self, name: tuple[int, int], reason: ReleaseReason) -> None:
        if (served := self.open.get(name)) is None:
            return
        if reason == ABANDONS and any(each.is_for_any_task for each in served.forwarded()):
            served.on_settled = lambda: self._end_grace(name)
            asyncio.get_running_loop().call_later(ANY_TASK_GRACE_SECONDS, self._end_grace, name)
        else:
            self.open.pop(name).close(reason)

    def on_connection_lost(self, connection: Connection) -> None:
        for name in [name for name, each in self.open.items() if each.connection is connection]:
            forwarded = self.open[name].forwarded() if name in self.open else []
            if forwarded and not any(lease.is_for_any_task for lease in forwarded):
                asyncio.get_running_loop().call_later(GRACE_SECONDS, self._end_grace, name)
            else:
                self.release(name, ABANDONS)

    def _end_grace(self, name: tuple[int, int]) -> None:
        if (served := self.open.get(name)) is None:
            return
        # Only its receiver knows whether it used the only copy. So wait for it to say, until a
        # successor asks or the ttl runs out.
        is_handed_on = any(lease.state in SOLE_COPY for lease in served.request.leases.values())
        if is_handed_on and not (served.request.is_contested or served.is_overdue):
            asyncio.get_running_loop().call_later(GRACE_SECONDS, self._end_grace, name)
        else:
            self.open.pop(name).close(ABANDONS)
