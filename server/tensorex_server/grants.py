"""Serves RecvTensor on a stream: one task lives from each request to its settlement."""

from __future__ import annotations

import asyncio

from tensorex.concurrency import reject, resolve
from tensorex.errors import LeaseLostError, TensorexError
from tensorex.keys import Key, Step, slot_of, step_from_wire
from tensorex.v1 import worker_pb2 as pb
from tensorex.v1.transport_pb2 import Accepts
from tensorex_client.delivery import Delivery
from tensorex_client.export import Export
from tensorex_client.link import Link
from tensorex_client.remote import REDIAL_SECONDS
from tensorex_client.session import Reply, error_body
from tensorex_server.exchange import Exchange

# A claimed lease outlives its connection by this much, for its receiver to redial and settle it.
GRACE_SECONDS = 1.5 * REDIAL_SECONDS


def parse_request(request: pb.RecvTensorRequest) -> tuple[Key, Step]:
    step = step_from_wire(request.step) if request.HasField("step") else request.step_id
    return Key.parse(request.rendezvous_key), step


class Grant:
    def __init__(self, exchange: Exchange, link: Link, request: pb.RecvTensorRequest) -> None:
        self._exchange, self.link, self._lease = exchange, link, request.request_id
        self._accepts = Accepts()
        request.transport_options.Unpack(self._accepts)
        loop = asyncio.get_running_loop()
        self.reply: asyncio.Future[Reply] = loop.create_future()
        self._consumed: asyncio.Future[bool] = loop.create_future()
        self._export: Export | None = None
        self._exposed = False  # the receiver may come to keep the only copy
        key, step = parse_request(request)
        self._slot = slot_of(key, step)
        self.task = exchange.endpoint.tasks.spawn(self._run(key, step))

    async def _run(self, key: Key, step: Step) -> None:
        try:
            await self._exchange.receive(key, step, self._pass_on, self._accepts.gpu)
        except Exception as error:
            reject(self.reply, error)
            if not isinstance(error, TensorexError):
                raise
            self._revoke(error)
        finally:
            self._revoke(LeaseLostError("the lease has ended"))

    async def _pass_on(self, delivery: Delivery) -> None:
        accepts = self._accepts
        async with self._exchange.hold(delivery, accepts.gpu) as payload:
            export = self._export = Export(self.link, payload, delivery.claim)
            self.link.exports[self._lease] = export
            self._exposed = delivery.adopted
            delivery.on_lost(self._on_lost)
            try:
                reply = await export.describe(accepts.transports, to_gpu=bool(accepts.gpu))
            except BaseException:
                export.revoke(LeaseLostError("the lease has ended"))
                raise
            reply.receipt.CopyFrom(delivery.receipt)
            if delivery.destination_gpu is not None:
                reply.destination_gpu = delivery.destination_gpu
            resolve(self.reply, {"value": reply})
            try:
                await asyncio.shield(self._consumed)
            finally:
                # Memory that was handed over may have been written to since, so without word
                # from its receiver it can never be offered again.
                resolve(self._consumed, self._handed_over)
                delivery.consumed = self._consumed.result()

    @property
    def _handed_over(self) -> bool:
        return self._exposed and self._export is not None and self._export.adopted

    def _on_lost(self, error: TensorexError) -> None:
        self.link.session.tell(revoked=pb.Revoked(lease=self._lease, **error_body(error)))
        self._revoke(error)

    def _revoke(self, error: TensorexError) -> None:
        """The export stays, to tell the reader why, until the reader settles."""
        if self._export is not None:
            self._export.revoke(error)
        if self.reply.done():
            resolve(self._consumed, False)

    def settle(self, consumed: bool) -> bool:
        """The receiver's last word. False if it came too late to count."""
        in_time = not self._consumed.done()
        resolve(self._consumed, consumed)
        if not consumed:
            self.task.cancel()
        return in_time

    def orphan(self) -> None:
        """The connection is gone."""
        if self._export is not None and self._export.claimed:
            asyncio.get_running_loop().call_later(GRACE_SECONDS, self._end_grace)
        else:
            self.task.cancel()

    def _end_grace(self) -> None:
        # Only its receiver knows whether it took what was handed over. So wait for its word,
        # until a successor asks.
        if self._handed_over and not self.task.done() and self._exchange.demand(self._slot) == 1:
            self.orphan()
        else:
            self.task.cancel()


class Grants:
    """By the receiver's incarnation and request, since a settlement may come on a later link."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._grants: dict[tuple[int, int], Grant] = {}

    def request(self, link: Link, request: pb.RecvTensorRequest) -> asyncio.Future[Reply]:
        name = (link.session.peer.incarnation, request.request_id)
        grant = self._grants[name] = Grant(self._exchange, link, request)
        grant.task.add_done_callback(lambda _: self._grants.pop(name, None))
        return grant.reply

    def settle(self, link: Link, settle: pb.Settle) -> None:
        if settle.request_id:
            link.exports.pop(settle.request_id, None)
        grant = self._grants.get((link.session.peer.incarnation, settle.request_id))
        in_time = grant is not None and grant.settle(settle.done)
        if settle.HasField("receipt") and not in_time:
            self._exchange.acknowledge(settle.receipt)

    def orphan(self, link: Link) -> None:
        for grant in self._grants.values():
            if grant.link is link:
                grant.orphan()
