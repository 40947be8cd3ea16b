"""Shares a worker's `memory` among the receivers of its values, so that none can take it all."""

from __future__ import annotations

import asyncio
import operator
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from tensorex.keys import QueueId, shared_queue
from tensorex.memory.allocator import SMALL_BYTES
from tensorex.names import WorkerName
from tensorex.protocol.table import HeldValue
from tensorex.quantities import KIB
from tensorex.values.descriptors import Descriptor
from tensorex_server.exchange.headroom import Headroom

MAX_VALUES = 65_536
SHARE = 3  # a receiver may hold this many times what stays free: three quarters, if it is first
FEW_NAMES = 8  # up to this many, a receiver's names may be for consumers that stall apart
LOOK_AHEAD = 2 * FEW_NAMES  # in a line of sends, so that a long one costs no more than a short one
FREE_MANIFEST_BYTES = 4 * KIB  # so that a tensor of exactly `memory` bytes fits


class Footprint(NamedTuple):
    """Bytes on the host and on GPUs, named after the settings that limit them."""

    memory: int = 0
    device_memory: int = 0

    def less(self, others: Iterable[Footprint]) -> Footprint:
        memory, device_memory = self
        for other in others:
            memory, device_memory = memory - other.memory, device_memory - other.device_memory
        return Footprint(memory, device_memory)


Amounts = tuple[int, int, int]  # values, and their bytes on the host and on GPUs
NO_BYTES = Footprint()
_footprint = lru_cache(1024)(Footprint)  # spares most sends an object


def footprint_of(descriptor: Descriptor, scalars: bytes, gpu_bytes: int = 0) -> Footprint:
    overhead = len(descriptor.manifest) + len(scalars) - FREE_MANIFEST_BYTES
    return _footprint(descriptor.nbytes - gpu_bytes + (overhead if overhead > 0 else 0), gpu_bytes)


class Reservation:
    """The budget that one send has taken. It is one copy, however many queues it waits in."""

    def __init__(self, budget: Budget, size: Footprint, queues: Collection[QueueId]) -> None:
        self._budget, self.size, self.queues = budget, size, queues

    def __call__(self, ended: HeldValue[Any]) -> None:
        """One receiver is done with the value."""
        if len(self.queues) < 2:
            return self._budget.release(self)
        if not isinstance(self.queues, set):
            self.queues = set(self.queues)
        self.queues.remove(ended.home)
        self._budget.discharge(self.size, [ended.home])


class _Share:
    """What is held for one receiver."""

    def __init__(self) -> None:
        self.values = self.memory = self.device_memory = 0
        self.names: Counter[str] = Counter()

    def excess(self, most: Amounts) -> Amounts:
        values, memory, device_memory = most
        return (
            max(0, self.values - values),
            max(0, self.memory - memory),
            max(0, self.device_memory - device_memory),
        )


class Budget:
    def __init__(
        self,
        limits: Footprint,
        is_wanted: Callable[[QueueId], bool],
        has_rival: Callable[[WorkerName], bool],
    ) -> None:
        self.limits, self._is_wanted, self._has_rival = limits, is_wanted, has_rival
        self.memory = self.device_memory = 0  # in use
        self.headroom = Headroom(
            limits.memory, lambda: self.memory - limits.memory, self.reconsider
        )
        self.device_headroom = Headroom(
            limits.device_memory, lambda: self.device_memory - limits.device_memory, self.reconsider
        )
        self.set_aside = 0  # the part of `memory` that clients' credit has yet to use
        self._reservations: dict[Reservation, None] = {}
        # Below these no receiver can be over its share, so shares are not even counted.
        self._easy_values = MAX_VALUES * SHARE // (SHARE + 1)
        self._easy_memory = limits.memory * SHARE // (SHARE + 1)
        self._shares: dict[WorkerName, _Share] | None = None
        easy_device_memory = limits.device_memory * SHARE // (SHARE + 1)
        self._whole_share = self._easy_values, self._easy_memory, easy_device_memory
        self._excesses: dict[WorkerName, Amounts] = {}  # of the few that hold more than that
        # The sends that wait, in a line for each set of receivers.
        self._lines: dict[tuple[WorkerName, ...], OrderedDict[Reservation, asyncio.Future[None]]]
        self._lines = {}
        self.waiting: dict[QueueId, set[Reservation]] = {}  # the same sends, by queue
        # In each line, those that a `recv` may be waiting for.
        self._awaited: dict[tuple[WorkerName, ...], dict[Reservation, None]] = {}
        self._is_short = False  # a send waits for memory, and not just for its own receiver
        self._will_grant = False
        self._freed: asyncio.Event | None = None

    def fits(self, size: Footprint, queues: Collection[QueueId] = ()) -> bool:
        _, memory, device_memory = self._free_for(queues)
        return size.memory <= memory and size.device_memory <= device_memory

    def _free_for(self, queues: Collection[QueueId]) -> Amounts:
        """What another receiver holds beyond a whole share counts against the headroom instead."""
        used = len(self._reservations), self.memory, self.device_memory
        if self._shares is None and any(map(operator.gt, used, self._whole_share)):
            self._count_shares()
        own = _receivers(queues)
        others = [excess for name, excess in self._excesses.items() if name not in own]
        values, memory, device_memory = map(max, zip((0, 0, 0), *others, strict=True))
        return (
            MAX_VALUES - len(self._reservations) + values,
            self.limits.memory - self.memory + memory,
            self.limits.device_memory - self.device_memory + device_memory,
        )

    def spare(self) -> int:
        """How much of the whole budget the pool may fill with idle memory."""
        free = 2 * self.limits.memory - self.memory - sum(self.headroom.taken.values())
        return max(0, min(self.limits.memory, free))

    def try_reserve(self, size: Footprint, queues: Collection[QueueId]) -> Reservation | None:
        if (
            self._lines
            or size.device_memory
            or self.memory + size.memory > self._easy_memory
            or len(self._reservations) >= self._easy_values
        ):
            is_behind = self._is_short or _receivers(queues) in self._lines
            may_go = self._may_go(size, queues, is_behind) and self._has_room(size, queues)
            if not (may_go or (self._is_awaited(queues) and self._has_headroom(size, queues))):
                return None
        return self.charge(Reservation(self, size, queues))

    async def reserve(self, size: Footprint, queues: Collection[QueueId]) -> Reservation:
        """Wait in line, after `try_reserve` has failed."""
        reservation = Reservation(self, size, queues)
        line = self._lines.setdefault(_receivers(queues), OrderedDict())
        granted = line[reservation] = asyncio.get_running_loop().create_future()
        for queue in queues:
            self.waiting.setdefault(queue, set()).add(reservation)
        self._awaited.setdefault(_receivers(queues), {})[reservation] = None
        self.reconsider()
        try:
            await granted
        except asyncio.CancelledError:
            if reservation in line:
                self._leave_line(reservation)
            else:
                self.release(reservation)
            self.reconsider()
            raise
        return reservation

    def _leave_line(self, reservation: Reservation) -> asyncio.Future[None]:
        line = self._lines[receivers := _receivers(reservation.queues)]
        self._awaited[receivers].pop(reservation, None)
        if len(line) == 1:
            del self._lines[receivers], self._awaited[receivers]
        for queue in reservation.queues:
            self.waiting[queue].discard(reservation)
            if not self.waiting[queue]:
                del self.waiting[queue]
        return line.pop(reservation)

    def try_set_aside(self, nbytes: int) -> bool:
        """Only while memory is plentiful, when no send need wait and shares do not matter."""
        is_easy = len(self._reservations) < self._easy_values and not self._lines
        if not is_easy or self.memory + nbytes > self._easy_memory:
            return False
        self.memory += nbytes
        self.set_aside += nbytes
        return True

    def put_back(self, nbytes: int) -> None:
        self.memory -= nbytes
        self.set_aside -= nbytes
        if self._lines or self._freed is not None:
            self.reconsider()
            self.wake()

    def charge(self, reservation: Reservation) -> Reservation:
        """Count a reservation, whether or not it fits."""
        self._reservations[reservation] = None
        self.memory += reservation.size.memory
        self.device_memory += reservation.size.device_memory
        if self._shares is not None:
            self._count(reservation.size, reservation.queues, 1)
        if self.memory > self.limits.memory:
            self.headroom.make_room(0)
        return reservation

    def release(self, reservation: Reservation) -> None:
        del self._reservations[reservation]
        if self.headroom.waiters:
            self.headroom.wake()
        self.memory -= reservation.size.memory
        self.device_memory -= reservation.size.device_memory
        if self._shares is not None or self._lines:
            self.discharge(reservation.size, reservation.queues)
        if self._freed is not None:
            self.wake()

    def discharge(self, size: Footprint, queues: Iterable[QueueId]) -> None:
        """Take a value off some receivers' shares."""
        if not self._reservations:
            self._shares = None
            self._excesses.clear()
        elif self._shares is not None:
            self._count(size, queues, -1)
        self.reconsider(queues)

    async def until_freed(self) -> None:
        """Wait for a release, or for `wake`."""
        self._freed = self._freed or asyncio.Event()
        await self._freed.wait()

    def wake(self) -> None:
        freed, self._freed = self._freed, None
        if freed is not None:
            freed.set()

    def reconsider(self, queues: Iterable[QueueId] = ()) -> None:
        """Something has changed that may let a waiting send go, perhaps on certain queues."""
        if not self._lines:
            self._is_short = self.headroom.holds_up_a_send = False
            return
        for queue in queues:
            for each in (queue, shared_queue(queue)):
                for reservation in self.waiting.get(each, ()):
                    self._awaited[_receivers(reservation.queues)][reservation] = None
        if not self._will_grant:
            self._will_grant = True
            asyncio.get_running_loop().call_soon(self._grant)

    def _grant(self) -> None:
        self._will_grant = self._is_short = self.headroom.holds_up_a_send = False
        for awaited in list(self._awaited.values()):
            self._grant_awaited(awaited)
        for receivers, line in list(self._lines.items()):
            served, passed = [], 0
            for reservation, granted in line.items():
                if granted.cancelled():
                    continue
                if self._may_go(reservation.size, reservation.queues, self._is_short or passed > 0):
                    if self._has_room(reservation.size, reservation.queues):
                        served.append(self.charge(reservation))
                        continue
                    self._is_short = True
                if (passed := passed + 1) == LOOK_AHEAD:
                    break
            for reservation in served:
                self._leave_line(reservation).set_result(None)
            if served and line:
                self._lines[receivers] = self._lines.pop(receivers)  # lines take turns

    def _grant_awaited(self, awaited: dict[Reservation, None]) -> None:
        """These pass every other send, wherever they stand in their line."""
        done, passed = {}, 0
        for reservation in awaited:
            size, queues = reservation.size, reservation.queues
            granted = self._lines[_receivers(queues)][reservation]
            if granted.cancelled() or not self._is_awaited(queues):
                done[reservation] = False
            elif self._has_headroom(size, queues):
                done[self.charge(reservation)] = True
            elif (passed := passed + 1) == LOOK_AHEAD:
                break
        for reservation, is_served in done.items():
            del awaited[reservation]
            if is_served:
                self._leave_line(reservation).set_result(None)

    def _is_awaited(self, queues: Collection[QueueId]) -> bool:
        return bool(queues) and all(map(self._is_wanted, queues))

    def _has_headroom(self, size: Footprint, queues: Collection[QueueId]) -> bool:
        """Whether a value fits, within its shares, in a budget that includes the headroom."""
        if self._has_room(size, queues):
            return True
        free = (
            2 * MAX_VALUES - len(self._reservations),
            2 * self.limits.memory - self.memory,
            2 * self.limits.device_memory - self.device_memory,
        )
        if free[0] <= 0:
            return False
        is_within_shares = all(self._is_within_share(size, queue, free) for queue in queues)
        return is_within_shares and self._may_overflow(size)

    def _has_room(self, size: Footprint, queues: Collection[QueueId]) -> bool:
        fits = all(map(operator.le, (1, *size), self._free_for(queues)))
        return fits and self._may_overflow(size)

    def _may_overflow(self, size: Footprint) -> bool:
        """Whether the headroom has room for what a value would take beyond the limits."""
        rooms, used = (self.headroom, self.device_headroom), (self.memory, self.device_memory)
        for room, nbytes, in_use in zip(rooms, size, used, strict=True):
            beyond = nbytes - max(0, room.limit - in_use)
            if nbytes > room.limit or (beyond > 0 and not room.make_room_for_send(beyond)):
                return False
        return True

    def _count_shares(self) -> dict[WorkerName, _Share]:
        if self._shares is None:
            self._shares = {}
            for each in self._reservations:
                self._count(each.size, each.queues, 1)
        return self._shares

    def _count(self, size: Footprint, queues: Iterable[QueueId], sign: int) -> None:
        shares = self._count_shares()
        for queue in queues:
            share = shares.get(queue.receiver) or shares.setdefault(queue.receiver, _Share())
            share.values += sign
            share.memory += sign * size.memory
            share.device_memory += sign * size.device_memory
            share.names[queue.name] += sign
            if not share.values:
                del shares[queue.receiver]
            elif not share.names[queue.name]:
                del share.names[queue.name]
            if any(excess := share.excess(self._whole_share)):
                self._excesses[queue.receiver] = excess
            else:
                self._excesses.pop(queue.receiver, None)

    def _may_go(self, size: Footprint, queues: Collection[QueueId], is_behind: bool) -> bool:
        """Whether a value may have what memory is free, if it `is_behind` others that wait."""
        if queues and all(self._is_first(size, queue) for queue in queues):
            return True
        may_pass = not is_behind or sum(size) <= SMALL_BYTES
        free = self._free_for(queues)
        return may_pass and all(
            self._is_within_share(size, queue, free) or not self._has_rival(queue.receiver)
            for queue in queues
        )

    def _is_first(self, size: Footprint, queue: QueueId) -> bool:
        """Whether its consumer has nothing to go on with, and so is not the one that stalls."""
        share = self._count_shares().get(queue.receiver)
        if share is None:
            return True
        if queue.name in share.names or len(share.names) >= FEW_NAMES:
            return False
        return sum(size) <= SMALL_BYTES or self.fits(Footprint(*(2 * n for n in size)), [queue])

    def _is_within_share(self, size: Footprint, queue: QueueId, free: Amounts) -> bool:
        share = self._count_shares().get(queue.receiver)
        if share is None:
            return True
        holds = share.values, share.memory, share.device_memory
        amounts = zip((1, *size), holds, free, strict=True)
        return all(not (n and held) or held + n <= SHARE * (left - n) for n, held, left in amounts)


def _receivers(queues: Iterable[QueueId]) -> tuple[WorkerName, ...]:
    return tuple([queue.receiver for queue in queues])
