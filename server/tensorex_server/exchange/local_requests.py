"""A request to this worker's own table, with no RPC."""

from __future__ import annotations

from tensorex.errors import LeaseLostError, NotFoundError, TensorexError
from tensorex.keys import Key, QueueId, Step
from tensorex.names import WorkerName
from tensorex.net.endpoint import Endpoint
from tensorex.protocol.table import Table
from tensorex.transfer.leases import Doubt, Lease
from tensorex.transfer.requests import Request
from tensorex.v1 import worker_pb2 as pb
from tensorex.values.payloads import Payload, notice
from tensorex_server.exchange.outbox import HeldValue

_RELEASED = LeaseLostError("the lease has ended")


def _expired(holder: WorkerName) -> Payload:
    return notice(NotFoundError(f"the value expired at {holder}: its ttl ran out before this call"))


class LocalDelivery(Lease):
    def __init__(self, entry: HeldValue, endpoint: Endpoint) -> None:
        payload = self.payload = entry.payload or _expired(endpoint.worker)
        self.entry, self.sequence, self.descriptor = entry, entry.sequence, payload.descriptor
        self.scalars, self.destination_gpu = payload.scalars, entry.key.dst.gpu
        self.allocator, self.incarnation = endpoint.allocator, endpoint.incarnation
        self.source, self.is_work = endpoint.worker, entry.slot is not entry.home
        if payload.arrival is not None:
            self.claimed = payload.arrival.is_complete

    def expose(self, *, adopted: bool) -> None:
        self.exposed, self.kept = True, adopted

    def lose(self, error: TensorexError) -> Doubt:
        doubt = super().lose(error)
        if doubt is not False:
            self.entry.doubts += (doubt,)
        return doubt


class LocalRequest(Request):
    def __init__(
        self,
        table: Table[HeldValue],
        endpoint: Endpoint,
        key: Key,
        step: Step,
        slot: QueueId,
        window: int,
    ) -> None:
        super().__init__(key, step, slot, window)
        self._table, self._endpoint = table, endpoint
        self.standing, self.room = bool(window), window or 1

    def start(self) -> None:
        self._table.join(self.slot, self)
        if self.is_optional and not self.arrived:
            self.fail(NotFoundError("no value is there"))

    def grant(self, entry: HeldValue) -> None:
        self._arrive(LocalDelivery(entry, self._endpoint))

    def revoke(self, entry: HeldValue, error: TensorexError) -> None:
        if entry.sequence in self.arrived:
            self._revoke(entry.sequence, error)

    def consume(self, delivery: Lease) -> None:
        assert isinstance(delivery, LocalDelivery)
        del self.arrived[delivery.sequence]
        delivery.payload = delivery.on_lost = None
        if not self.standing:
            self.room = 0
        self._table.consume(delivery.entry)
        if not self.standing:
            self.close()

    def renew(self) -> None:
        if not self.closed:
            self._stop(pb.PARTING_RETURNS)
            self.start()

    @property
    def is_contested(self) -> bool:
        return self._table.waiters(self.slot) > 1

    def _stop(self, parting: pb.Parting) -> None:
        if self.arrived:
            self._void(_RELEASED)
        self._table.leave(self.slot, self, for_good=parting == pb.PARTING_LEAVES)
