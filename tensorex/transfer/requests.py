"""A request for the values on a key: for one, or standing, as a channel's is."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from time import monotonic
from typing import Any

from tensorex.concurrency import Scope
from tensorex.errors import (
    InvalidArgumentError,
    LeaseLostError,
    ProtocolError,
    SessionLostError,
    TensorexError,
)
from tensorex.keys import Key, QueueId, Step
from tensorex.transfer.leases import Doubt, Lease
from tensorex.v1 import worker_pb2 as pb
from tensorex.values.destinations import Destination, RegionDestination
from tensorex.values.payloads import error_in

ONCE = 0  # the window of a request that ends with its first value


class Request(ABC):
    is_optional = False  # it is refused unless a value is there, and its failures are no one's
    on_recall: Callable[[int], None] | None = None  # passes it on to a receiver further on
    _is_landing = _is_recalled = False

    def __init__(self, key: Key, step: Step, slot: QueueId, window: int) -> None:
        self.key, self.step, self.slot, self.window = key, step, slot, window
        self.arrived: dict[int, Lease] = {}  # by sequence number, in order
        self.source = slot[1]  # of the last arrival
        self.since = monotonic()
        self.error: TensorexError | None = None
        self.closed = False
        self.listener: Callable[[Lease | None], None] | None = None  # None: any other change
        self.on_close: Callable[[Request], None] | None = None
        self._waker: asyncio.Future[None] | None = None

    @abstractmethod
    def start(self) -> None:
        """Ask. Arrivals and errors may come before this returns."""

    @abstractmethod
    def consume(self, delivery: Lease) -> None:
        """Acknowledge the oldest arrival. That closes a request for one."""

    @abstractmethod
    def renew(self) -> None:
        """Give every lease back, and ask again."""

    @abstractmethod
    def _stop(self, parting: pb.Parting) -> None: ...

    def watch(self) -> None:  # noqa: B027
        """Give a value that is about to come a moment to do so, without a turn of the loop."""

    @property
    def is_congested(self) -> bool:
        """Whether an acknowledgement could not leave at once."""
        return False

    async def turn(self) -> None:  # noqa: B027
        """Wait until one could."""

    @property
    def is_contested(self) -> bool:
        """Whether another request waits behind this one."""
        return False

    def close(self, parting: pb.Parting = pb.PARTING_LEAVES) -> None:
        """Give every lease back."""
        if self.arrived:
            self._count_handover_as_consumed()
        if not self.closed:
            self.closed, self.listener = True, None
            if self.on_close is not None:
                self.on_close(self)
            self._stop(parting)

    async def close_and_tell(self) -> None:
        """See the release out too, for a caller who may go on to block the loop."""
        self.close()

    def fail(self, error: TensorexError, parting: pb.Parting = pb.PARTING_RETURNS) -> None:
        listener = self.listener
        self._count_handover_as_consumed()
        if not self.closed:
            self.error, lost = error, LeaseLostError(str(error)) if self.is_optional else error
            self.close(pb.PARTING_ABANDONS if self._void(lost) else parting)
            self._wake()
            if listener is not None:
                listener(None)

    def recall(self, sequence: int) -> None:
        """Give every lease back, so that one can expire. A value that is being read lands first."""
        if self.on_recall is not None:
            self.on_recall(sequence)
        elif self._is_landing:
            self._is_recalled = True
        else:
            self.renew()

    def _count_handover_as_consumed(self) -> None:
        """Memory that was handed on may have been written to since, so without word from its
        receiver it can never be offered again."""
        first = next(iter(self.arrived.values()), None)
        if first is not None and first.kept and first.exposed:
            self.consume(first)

    def _arrive(self, delivery: Lease) -> None:
        self.arrived[delivery.sequence] = delivery
        if self.listener is not None:
            self.listener(delivery)
        if self._waker is not None:
            self._wake()

    def _revoke(self, sequence: int, error: TensorexError) -> Doubt:
        doubt = self.arrived.pop(sequence).lose(error)
        if self.listener is not None:
            self.listener(None)
        return doubt

    def _void(self, error: TensorexError) -> bool:
        """Lose every arrival, and say whether a user may have the oldest all the same."""
        doubt: Doubt = False
        lost = list(self.arrived.values())
        self.arrived.clear()
        for delivery in reversed(lost):  # or a receiver further on could skip to a later one
            doubt = delivery.lose(error)
        return doubt is not False

    def _wake(self) -> None:
        waker, self._waker = self._waker, None
        if waker is not None and not waker.done():
            waker.set_result(None)

    def changed(self) -> asyncio.Future[None]:
        """Raises if the request has failed, and otherwise waits for an arrival or a failure."""
        if self.error is not None:
            raise self.error.reworded()
        waker = self._waker = asyncio.get_running_loop().create_future()
        return waker

    def take_now(self, destination: Destination | RegionDestination) -> Any:
        """Receive the next value if that needs no wait, or else return None."""
        for delivery in self.arrived.values():
            if delivery.claimed and delivery.descriptor.manifest and not self.is_congested:
                assert delivery.payload is not None
                try:
                    value = destination.write_now(delivery.payload, delivery.destination_gpu)
                except InvalidArgumentError:  # the long way raises it too
                    return None
                if value is not None:
                    self.consume(delivery)
                return value
            break
        return None

    async def take_once(self, destination: Destination | RegionDestination) -> Any:
        self.start()
        try:
            return await self.take(destination)
        finally:
            self.close()

    async def take(self, destination: Destination | RegionDestination) -> Any:
        """Receive the next value, or the one after if it is withdrawn. One caller at a time."""
        gpu = await destination.prepare() if destination.needs_preparing else b""
        while True:
            if not self.arrived:
                await self.changed()
                continue
            if self.is_congested:
                await self.turn()
            if (value := self.take_now(destination)) is not None:
                return value
            if (delivery := next(iter(self.arrived.values()), None)) is None:
                continue
            if delivery.payload is not None and not delivery.descriptor.manifest:
                error = error_in(delivery.payload)
                self.consume(delivery)
                raise error
            self._is_landing = True
            try:
                value = await self._land(destination, delivery, gpu)
            except (LeaseLostError, SessionLostError):
                if delivery.lost is None:
                    self.renew()
            except ProtocolError:  # no call can ever have it, and it must not block those behind it
                if delivery.lost is None:
                    self.consume(delivery)
                raise
            except BaseException:
                if self.window != ONCE and (delivery.kept or delivery.is_relayed):
                    self.renew()
                raise
            else:
                self.consume(delivery)
                return value
            finally:
                self._is_landing = False
                if self._is_recalled:
                    self._is_recalled = False
                    self.renew()

    async def _land(
        self, destination: Destination | RegionDestination, delivery: Lease, gpu: bytes
    ) -> Any:
        with Scope() as scope:
            delivery.on_lost = scope.fail
            try:
                await delivery.open(gpu)
                value = await destination.land(delivery)
                if self.is_congested:
                    await self.turn()
                return value
            finally:
                delivery.on_lost = None
