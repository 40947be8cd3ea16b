"""The values that this worker has sent and still holds, within its memory."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from functools import partial

from tensorex.concurrency import Scope, resolve
from tensorex.errors import AbortedError, ResourceExhaustedError, TensorexError
from tensorex.forms import Form
from tensorex.keys import Key, Slot, Step, step_to_wire
from tensorex.names import WorkerName
from tensorex.payloads import Payload
from tensorex.quantities import KIB, format_size
from tensorex.rendezvous import Entry, Opening, Table
from tensorex.v1 import worker_pb2 as pb
from tensorex_client.delivery import Doubt
from tensorex_client.routes import Route
from tensorex_server.room import Cost, Footprint, Room

log = logging.getLogger("tensorex")

FREE_MANIFEST_BYTES = 4 * KIB  # so that a tensor of exactly `memory` bytes fits
MAX_DROPS_LOGGED = 20
WARN_SECONDS = 10.0
RECALL_SECONDS = 0.25  # how long a withdrawal waits to hear that a pushed value was not used


def cost_of(form: Form, scalars: bytes, on_gpus: int) -> Cost:
    overhead = len(form.manifest) + len(scalars) - FREE_MANIFEST_BYTES
    return form.nbytes - on_gpus + max(0, overhead), on_gpus


def _charged(route: Route) -> Sequence[Slot]:
    """A published version is for no one receiver."""
    return route.slots if route.publication is None else ()


class Consignment(Entry):
    """A value's way to one receiver."""

    is_over = False
    outcome: TensorexError | None = None  # None if it was received
    doubts: tuple[Doubt, ...] = ()  # one for each receiver that lost it while it had the bytes

    def __init__(self, slot: Slot, key: Key, payload: Payload, parcel: Parcel | None) -> None:
        super().__init__(slot)
        self.key, self.parcel = key, parcel
        self.payload: Payload | None = payload
        self.watchers: tuple[Callable[[Consignment], None], ...] = ()

    def end(self, outcome: TensorexError | None) -> None:
        self.is_over, self.outcome, self.payload = True, outcome, None
        parcel, self.parcel = self.parcel, None
        if parcel is not None:
            parcel.outbox.room.discharge(parcel.cost, self.home)
            parcel.left -= 1
            if not parcel.left:
                parcel.outbox.unreserve(parcel.cost)
                if parcel.timer is not None:
                    parcel.timer.cancel()
        for watcher in self.watchers:
            watcher(self)


@dataclass(slots=True, eq=False)
class Parcel:
    """One send: one buffered copy, however many receive it."""

    outbox: Outbox
    sender: Hashable
    cost: Cost
    left: int
    since: float
    timer: asyncio.TimerHandle | None = None


class Outbox:
    def __init__(
        self,
        limits: Footprint,
        attend: Callable[[WorkerName], AbstractContextManager[None]],
        has_rivals: Callable[[Slot, bool], bool],
    ) -> None:
        self.table: Table[Consignment] = Table()
        self._attend = attend
        self.limits = limits
        self.room = Room(limits, self.table.is_wanted, has_rivals)
        self.kept = Footprint()  # published versions, which no receiver will free
        self._reserving: dict[Scope, Cost] = {}
        self._warned = 0.0
        self._changed = asyncio.Event()
        # Channels whose client is cut off, each with what ends it before a successor's begins.
        self.lapsing: dict[Slot, Callable[[], None]] = {}

    def check_fits(self, cost: Cost, kept: Sequence[int] = (0, 0)) -> None:
        """Raise if a value can never fit beside some published versions."""
        for setting, needed, taken, limit in zip(
            Footprint._fields, cost, kept, self.limits, strict=True
        ):
            if needed + taken > limit:
                beside = f" and the versions that are kept {format_size(taken)}" if taken else ""
                remedy = "keep fewer" if taken else "send the value in parts"
                raise ResourceExhaustedError(
                    f"the value takes {format_size(needed)}{beside}, but the worker's `{setting}` "
                    f"is {format_size(limit)}: raise it, or {remedy}"
                )

    def try_reserve(self, cost: Cost, route: Route) -> bool:
        """Take room for a value that is sent, if that needs no wait."""
        return self.room.try_take(cost, route.slots)

    async def reserve(self, cost: Cost, route: Route) -> None:
        self.check_fits(cost, self.kept)
        if not self.room.try_take(cost, _charged(route)):
            with Scope() as scope, self.watching(route) as stack:
                self._reserving[scope] = cost
                stack.callback(self._reserving.pop, scope)
                timer = asyncio.get_running_loop().call_later(WARN_SECONDS, self._warn, cost, route)
                stack.callback(timer.cancel)
                await self.room.take(cost, _charged(route))

    def _warn(self, cost: Cost, route: Route) -> None:
        """A wait with memory to spare would otherwise be a riddle."""
        if self.room.fits(cost) and time.monotonic() > self._warned + WARN_SECONDS:
            self._warned = time.monotonic()
            log.warning(
                "%s waits, since its receiver has its share of `memory` (%s of %s is in use)",
                route,
                format_size(self.room.used.memory),
                format_size(self.limits.memory),
            )

    async def changed(self) -> None:
        """Wait until room is freed, or more of it is kept for good."""
        self._changed.clear()
        await self._changed.wait()

    def reconsider(self) -> None:
        """Refuse the values that wait for room which published versions have now taken."""
        self._changed.set()
        for scope, cost in self._reserving.items():
            try:
                self.check_fits(cost, self.kept)
            except ResourceExhaustedError as error:
                scope.fail(error)

    def watching(self, route: Route) -> ExitStack:
        """For a wait on room, since what a dead receiver takes up will never come free."""
        with ExitStack() as stack:
            for key in route.keys:
                stack.enter_context(self._attend(key.dst.worker))
            return stack.pop_all()

    def unreserve(self, cost: Cost, route: Route | None = None) -> None:
        """`route` is that of a value which was never held."""
        self.room.give(cost, () if route is None else _charged(route))
        self._changed.set()

    def hold(
        self,
        sender: Hashable,
        route: Route,
        payload: Payload,
        cost: Cost,
        ttl: float | None,
    ) -> list[Consignment]:
        """Put a value, whose room has been reserved, in the table."""
        parcel, consignments = Parcel(self, sender, cost, len(route.keys), time.monotonic()), []
        for index, slot in enumerate(route.slots):
            consignments.append(
                consignment := Consignment(slot, route.keys[index], payload, parcel)
            )
            self.table.put(consignment)
        self.limit_life(consignments, ttl)
        return consignments

    def limit_life(self, consignments: list[Consignment], ttl: float | None) -> None:
        if ttl is None:
            return
        parcel = next((each.parcel for each in consignments if each.parcel is not None), None)
        if parcel is not None:
            parcel.timer = asyncio.get_running_loop().call_later(
                ttl, self._expire, consignments, time.monotonic() + ttl
            )

    def open_channel(self, slot: Slot) -> Opening:
        if end_predecessor := self.lapsing.pop(slot, None):
            end_predecessor()
        return self.table.open_channel(slot)

    def close_channel(self, slot: Slot, key: Key, opening: Opening, notice: Payload) -> None:
        self.table.close_channel(Consignment(slot, key, notice, None), opening)

    def _expire(self, consignments: list[Consignment], deadline: float) -> None:
        if (left := deadline - time.monotonic()) > 0:  # uvloop's timers count whole milliseconds
            return self.limit_life(consignments, left + 0.001)
        for consignment in consignments:
            self.table.expire(consignment)

    def withdraw(self, consignments: list[Consignment], why: TensorexError | None = None) -> None:
        for consignment in consignments:
            self.table.withdraw(consignment, why or AbortedError("its send was withdrawn"))

    async def is_in_doubt(self, withdrawn: list[Consignment]) -> bool:
        """Whether some receiver may have a value all the same."""
        doubts = [doubt for each in withdrawn for doubt in each.doubts]
        doubts += [each.is_over and each.outcome is None for each in withdrawn]
        if asked := [doubt for doubt in doubts if not isinstance(doubt, bool)]:
            await asyncio.wait(asked, timeout=RECALL_SECONDS)
        return any(d if isinstance(d, bool) else not d.done() or d.result() for d in doubts)

    def pending(self, sender: Hashable, step: Step) -> list[Consignment]:
        held = self.table if step is None else self.table.in_step(step)
        return [each for each in held if each.parcel is not None and each.parcel.sender == sender]

    async def emptied(self, ignore: WorkerName | None) -> None:
        """Wait until nothing is held, but for one receiver's values. Receivers may come and go."""
        while held := [
            each for each in self.table if not each.is_over and each.key.dst.worker != ignore
        ]:
            for consignment in held:
                if not consignment.is_over:
                    over = asyncio.get_running_loop().create_future()
                    consignment.watchers += (partial(resolve, over),)
                    await over

    def close(self) -> None:
        dropped = [each for each in self.table if not each.is_notice]
        log_drops(dropped)
        self.withdraw(dropped)

    def describe(self, stats: pb.Stats, incarnation: int) -> None:
        for each in self.table:
            if each.parcel is not None and each.payload is not None:
                stats.values.add(
                    key=str(replace(each.key, incarnation=incarnation)),
                    step=step_to_wire(each.slot[0]),
                    nbytes=each.payload.form.nbytes,
                    age=time.monotonic() - each.parcel.since,
                    leased=each.is_leased,
                )


def log_drops(dropped: Sequence[Consignment]) -> None:
    for each in dropped[:MAX_DROPS_LOGGED]:
        assert each.payload is not None
        size, step = format_size(each.payload.form.nbytes), each.slot[0]
        name, receiver = each.key.name, each.key.dst.worker
        log.warning("dropping %r for %s (step %r, %s), undelivered", name, receiver, step, size)
    if len(dropped) > MAX_DROPS_LOGGED:
        log.warning("dropping %d more undelivered values", len(dropped) - MAX_DROPS_LOGGED)
