"""The values that this worker has sent and still holds, within its memory."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from tensorex.concurrency import Budget, Turns, run_all
from tensorex.errors import AbortedError, ResourceExhaustedError, TensorexError
from tensorex.keys import Key, Step, slot_of, step_to_wire
from tensorex.memory.regions import total_size
from tensorex.memory.space import SMALL_BYTES
from tensorex.names import WorkerName
from tensorex.quantities import KIB, format_size
from tensorex.rendezvous import Entry, Table
from tensorex.v1 import worker_pb2 as pb
from tensorex.values import Payload

log = logging.getLogger("tensorex")

MAX_VALUES = 65_536
FREE_MANIFEST_BYTES = 4 * KIB  # so that a tensor of exactly `memory` bytes fits
MAX_DROPS_LOGGED = 20


class Footprint(NamedTuple):
    """Bytes on the host and on GPUs, named after the settings that limit them."""

    memory: int = 0
    device_memory: int = 0


@dataclass(frozen=True, slots=True)
class Held:
    """What the table keeps for one receiver."""

    key: Key
    payload: Payload
    since: float


@dataclass(eq=False)
class Consignment:
    """A parcel's way to one receiver."""

    key: Key
    entry: Entry[Held]
    outcome: asyncio.Future[TensorexError | None]


@dataclass(eq=False)
class Parcel:
    """One send: one buffered copy, however many receive it."""

    sender: Hashable
    step: Step
    cost: Footprint
    consignments: list[Consignment] = field(default_factory=list)
    timer: asyncio.TimerHandle | None = None


def cost_of(manifest: bytes, nbytes: int, on_gpus: int) -> Footprint:
    return Footprint(nbytes - on_gpus + max(0, len(manifest) - FREE_MANIFEST_BYTES), on_gpus)


class Outbox:
    def __init__(
        self, limits: Footprint, attend: Callable[[WorkerName], AbstractContextManager[None]]
    ) -> None:
        self.table: Table[Held] = Table()
        self._attend = attend
        self.limits = limits
        self._memory, self._device_memory = map(Budget, limits)
        self._slots = Budget(MAX_VALUES)
        self._order = Turns()
        self._parcels: dict[Parcel, None] = {}

    async def post(
        self,
        sender: Hashable,
        keys: Sequence[Key],
        step: Step,
        ttl: float | None,
        cost: Footprint,
        fetch: Callable[[], Awaitable[Payload]],
    ) -> Parcel:
        """Wait for room, `fetch` the value, and hold it. Sends on one name keep their order."""
        for setting, needed, limit in zip(Footprint._fields, cost, self.limits, strict=True):
            if needed > limit:
                raise ResourceExhaustedError(
                    f"the value takes {format_size(needed)}, but the worker's `{setting}` is "
                    f"{format_size(limit)}: raise it, or send the value in parts"
                )
        turn, is_small = (sender, step, keys[0].name), sum(cost) <= SMALL_BYTES
        with ExitStack() as undo, ExitStack() as watching:

            def watch_receivers() -> None:
                for key in keys:  # room that a dead receiver takes up will never come free
                    watching.enter_context(self._attend(key.dst.worker))

            if self._order.users(turn):
                watch_receivers()
            async with self._order.take(turn):
                for budget, amount in self._charges(cost):
                    # A small value may be the word that a receiver needs before it makes room.
                    if not budget.try_take(amount, overtake=is_small):
                        watch_receivers()
                        await budget.take(amount)
                    undo.callback(budget.give, amount)
                watching.close()
                payload = await fetch()
                undo.pop_all()
                return self._hold(Parcel(sender, step, cost), keys, payload, ttl)

    def _charges(self, cost: Footprint) -> list[tuple[Budget, int]]:
        return list(zip((self._slots, self._memory, self._device_memory), (1, *cost), strict=True))

    def _hold(
        self, parcel: Parcel, keys: Sequence[Key], payload: Payload, ttl: float | None
    ) -> Parcel:
        loop = asyncio.get_running_loop()
        payload = payload if len(keys) == 1 else replace(payload, exclusive=False)
        self._parcels[parcel] = None
        for key in keys:
            outcome: asyncio.Future[TensorexError | None] = loop.create_future()
            held, on_end = Held(key, payload, time.monotonic()), partial(self._end, parcel, outcome)
            entry = self.table.put(slot_of(key, parcel.step), held, on_end)
            parcel.consignments.append(Consignment(key, entry, outcome))
        if ttl is not None:
            parcel.timer = loop.call_later(ttl, self._expire, parcel)
        return parcel

    def _end(
        self,
        parcel: Parcel,
        outcome: asyncio.Future[TensorexError | None],
        error: TensorexError | None,
    ) -> None:
        outcome.set_result(error)
        if all(consignment.outcome.done() for consignment in parcel.consignments):
            del self._parcels[parcel]
            for budget, amount in self._charges(parcel.cost):
                budget.give(amount)
            if parcel.timer is not None:
                parcel.timer.cancel()

    def _expire(self, parcel: Parcel) -> None:
        for consignment in parcel.consignments:
            self.table.expire(consignment.entry)

    def withdraw(self, parcel: Parcel) -> bool:
        """Take a send back, and say whether some receiver may have it all the same."""
        for consignment in parcel.consignments:
            self.table.withdraw(consignment.entry, AbortedError("its send was withdrawn"))
        return any(consignment.entry.claimed for consignment in parcel.consignments)

    def pending(self, sender: Hashable, step: Step) -> list[Parcel]:
        return [p for p in self._parcels if p.sender == sender and step in (None, p.step)]

    async def received(self, parcels: Iterable[Parcel]) -> None:
        """Wait until each has been received. Raises if one is dropped, or its receiver is lost."""
        by_receiver: dict[WorkerName, list[Consignment]] = defaultdict(list)
        for parcel in parcels:
            for consignment in parcel.consignments:
                by_receiver[consignment.key.dst.worker].append(consignment)

        async def follow(receiver: WorkerName) -> None:
            with self._attend(receiver):
                for each in by_receiver[receiver]:
                    if error := await asyncio.shield(each.outcome):
                        raise error.reworded(f"{each.key.name!r} was dropped: {error}")

        await run_all(map(follow, by_receiver))

    async def emptied(self, ignore: WorkerName | None) -> None:
        """Wait until nothing is held, but for one receiver's values. Receivers may come and go."""
        while outcomes := [
            each.outcome
            for parcel in self._parcels
            for each in parcel.consignments
            if not each.outcome.done() and each.key.dst.worker != ignore
        ]:
            await asyncio.wait(outcomes)

    def close(self) -> None:
        dropped = [(entry.value, entry.slot[0]) for entry in self.table if entry.value]
        for held, step in dropped[:MAX_DROPS_LOGGED]:
            size = format_size(total_size(held.payload.regions))
            name, receiver = held.key.name, held.key.dst.worker
            log.warning("dropping %r for %s (step %r, %s), undelivered", name, receiver, step, size)
        if len(dropped) > MAX_DROPS_LOGGED:
            log.warning("dropping %d more undelivered values", len(dropped) - MAX_DROPS_LOGGED)
        for parcel in list(self._parcels):
            self.withdraw(parcel)

    def describe(self, stats: pb.Stats) -> None:
        stats.buffered_bytes = self._memory.used
        stats.buffered_device_bytes = self._device_memory.used
        stats.leases += self.table.leases
        for entry in self.table:
            if held := entry.value:
                stats.values.add(
                    key=str(held.key),
                    step=step_to_wire(entry.slot[0]),
                    nbytes=total_size(held.payload.regions),
                    age=time.monotonic() - held.since,
                    leased=entry.lease is not None,
                )
