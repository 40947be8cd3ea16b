"""The table in which sends meet receives. It does no I/O and knows no clock.

A value stays in the table until it is acknowledged. Only the first waiter on a key holds leases,
and those are of the oldest values, so a transfer that fails cannot be overtaken.

A value for any task of a job waits in a shared queue. It moves to the queue of the task that has
waited longest, and back if that one lets go of it.
"""

from __future__ import annotations

import itertools
import secrets
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Generic, Protocol, TypeVar

from tensorex.errors import LeaseLostError, NotFoundError, TensorexError
from tensorex.keys import QueueId, Step, shared_queue
from tensorex.names import ANY_TASK

MAX_NOTICES = 65_536


class Opening:
    """One sender's use of a key as a channel."""

    was_read = False
    deserted = False  # its receiver has been and gone, so nobody is to hear of its end


class Entry:
    def __init__(self, slot: QueueId) -> None:
        self.slot = self.home = slot
        self.sequence = 0  # rises along a key, and is never used twice in a table
        self.is_leased = self.overdue = False
        self.is_notice = False  # it holds no value, and only has something to tell its receiver
        self.ends_channel = False  # a notice that only a channel's receiver hears
        self.opening: Opening | None = None

    def end(self, outcome: TensorexError | None) -> None:
        """The value has left the table: None if it was received. It is told once."""


E = TypeVar("E", bound=Entry)
E_contra = TypeVar("E_contra", bound=Entry, contravariant=True)


class Waiter(Protocol[E_contra]):
    """It keeps its place until it leaves. Its methods may call the table."""

    standing: bool  # a channel's receiver
    room: int  # how many leases it may hold

    def grant(self, entry: E_contra) -> None: ...

    def revoke(self, entry: E_contra, error: TensorexError) -> None: ...

    def recall(self, sequence: int) -> None:
        """A standing waiter is to give its leases back, as one's ttl has run out."""


class _Queue(Generic[E]):
    __slots__ = ("free", "leased", "openings", "read_from", "waiters")

    def __init__(self) -> None:
        self.leased: dict[int, E] = {}
        self.free: OrderedDict[int, E] = OrderedDict()
        self.waiters: OrderedDict[Waiter[E], None] = OrderedDict()
        self.openings: tuple[Opening, ...] = ()  # those that are not closed
        self.read_from: Opening | None = None  # by the present receiver, last


class Table(Generic[E]):
    def __init__(self) -> None:
        self._queues: dict[QueueId, _Queue[E]] = {}
        self._entries: dict[int, E] = {}
        self._steps: dict[Step, dict[int, E]] = {}
        self._notices: OrderedDict[int, None] = OrderedDict()
        self._sequences = itertools.count(
            secrets.randbits(62) | 1 << 32
        )  # unlike any other table's
        # Kept from the first shared value on: for each shared slot, the slots that wait, in order.
        self._takers: dict[QueueId, OrderedDict[QueueId, None]] | None = None
        self._observers: dict[QueueId, dict[Callable[[], object], QueueId]] = {}
        self.leases = 0

    def __iter__(self) -> Iterator[E]:
        return iter(list(self._entries.values()))

    @property
    def values(self) -> int:
        return len(self._entries) - len(self._notices)

    def oldest_value(self) -> E | None:
        """It passes over at most MAX_NOTICES entries."""
        return next((each for each in self._entries.values() if not each.is_notice), None)

    def in_step(self, step: Step) -> list[E]:
        return list(self._steps.get(step, {}).values())

    def waiters(self, slot: QueueId) -> int:
        return len(self._queues[slot].waiters) if slot in self._queues else 0

    def is_wanted(self, slot: QueueId) -> bool:
        """Whether a receiver waits here, with no value to go on with."""
        queue = self._queues.get(slot)
        if queue is not None and (queue.free or queue.leased):
            return False
        return (
            bool(queue and queue.waiters) or slot in self._observers or slot in (self._takers or ())
        )

    def put(self, entry: E) -> None:
        sequence = entry.sequence = next(self._sequences)
        slot = entry.slot
        queue = self._queue(slot)
        self._entries[sequence] = queue.free[sequence] = entry
        self._steps.setdefault(slot[0], {})[sequence] = entry
        if entry.is_notice:
            self._note(entry)
        elif queue.openings:
            entry.opening = queue.openings[-1]
        if self._takers is None and slot[2].task == ANY_TASK:
            self._takers = {}
            for other, its in list(self._queues.items()):
                if its.waiters:
                    self._match(other, its)
        self._match(slot, queue)

    def join(self, slot: QueueId, waiter: Waiter[E]) -> None:
        """Grant the waiter leases once it is first in line, maybe now."""
        queue = self._queue(slot)
        queue.waiters[waiter] = None
        for opening in queue.openings:
            opening.deserted &= opening.was_read
        self._match(slot, queue)

    def leave(self, slot: QueueId, waiter: Waiter[E], *, for_good: bool) -> None:
        """End a waiter's leases without consuming their values, which are offered again."""
        queue = self._queues[slot]
        was_first = next(iter(queue.waiters)) is waiter
        released = list(queue.leased.values()) if was_first else []
        del queue.waiters[waiter]
        if for_good and was_first:
            if queue.read_from is not None:
                queue.read_from.deserted, queue.read_from = True, None
            elif waiter.standing and not queue.waiters:
                for opening in queue.openings:
                    opening.deserted = True
        for entry in reversed(released):
            self._unlease(queue, entry)
            entry.slot = entry.home
            free = self._queue(entry.slot).free
            older = list(itertools.takewhile(entry.sequence.__gt__, free))  # only in a shared queue
            free[entry.sequence] = entry
            for sequence in (entry.sequence, *reversed(older)):
                free.move_to_end(sequence, last=False)
        for entry in released:
            if entry.overdue:
                self.expire(entry)
        self._match(slot, queue)
        if released and (home := released[0].home) != slot and home in self._queues:
            self._match(home, self._queues[home])

    def observe(self, slot: QueueId, hear: Callable[[], object]) -> Callable[[], None]:
        """Call `hear` once, when a new waiter would get a value. Returns what cancels it."""
        for each in (slot, shared_queue(slot)):
            self._observers.setdefault(each, {})[hear] = slot
        self._tell_observers(slot)
        return partial(self._stop_observing, slot, hear)

    def _tell_observers(self, changed: QueueId) -> None:
        for hear, slot in list(self._observers[changed].items()):
            own, shared = self._queues.get(slot), self._queues.get(shared_queue(slot))
            if not (own and own.waiters) and ((own and own.free) or (shared and shared.free)):
                self._stop_observing(slot, hear)
                hear()

    def _stop_observing(self, slot: QueueId, hear: Callable[[], object]) -> None:
        for each in (slot, shared_queue(slot)):
            if self._observers.get(each, {}).pop(hear, None) and not self._observers[each]:
                del self._observers[each]

    def open_channel(self, slot: QueueId) -> Opening:
        queue = self._queue(slot)
        queue.openings += (Opening(),)
        return queue.openings[-1]

    def close_channel(self, end: E, opening: Opening) -> None:
        """Put the notice of a channel's end."""
        queue = self._queues[end.slot]
        queue.openings = tuple(each for each in queue.openings if each is not opening)
        end.is_notice, end.ends_channel, end.opening = True, True, opening
        self.put(end)

    def acknowledge(self, sequence: int) -> None:
        """Consume a value. It may come twice, or after its lease has ended."""
        if entry := self._entries.get(sequence):
            self._remove(entry, None, _ALREADY_RECEIVED)

    def consume(self, entry: E) -> None:
        """Acknowledge a value for the waiter that holds its lease."""
        self._remove(entry, None, None)

    def withdraw(self, entry: E, error: TensorexError) -> None:
        """Take a value back. A reader that has it leased waits for the next one."""
        if not entry.is_notice:
            self._remove(entry, error, _WITHDRAWN)

    def drop_step(self, step: Step, error: TensorexError) -> None:
        for entry in reversed(self.in_step(step)):  # so that no lease is granted on the way
            self._remove(entry, error, error)

    def expire(self, entry: E) -> None:
        """Drop a value whose ttl ran out. One that is being read gets to finish."""
        entry.overdue = True
        if entry.is_notice or entry.sequence not in self._entries:
            return
        if not entry.is_leased:
            entry.is_notice = True
            entry.end(NotFoundError("its ttl ran out before it was received"))
            self._note(entry)
        elif (waiter := next(iter(self._queues[entry.slot].waiters))).standing:
            waiter.recall(entry.sequence)  # only its receiver knows whether a call has it

    def _note(self, notice: E) -> None:
        self._notices[notice.sequence] = None
        if len(self._notices) > MAX_NOTICES:
            self.acknowledge(next(iter(self._notices)))

    def _queue(self, slot: QueueId) -> _Queue[E]:
        return self._queues.get(slot) or self._queues.setdefault(slot, _Queue())

    def _remove(self, entry: E, outcome: TensorexError | None, lost: TensorexError | None) -> None:
        if entry.sequence not in self._entries:
            return
        queue, was_leased = self._queues[entry.slot], entry.is_leased
        self._forget(queue, entry)
        if (opening := entry.opening) is not None and outcome is None:
            opening.was_read, opening.deserted, queue.read_from = True, False, opening
        if was_leased and lost is not None:
            next(iter(queue.waiters)).revoke(entry, lost)
        if entry.ends_channel or not entry.is_notice:
            entry.end(outcome)
        self._match(entry.slot, queue)

    def _forget(self, queue: _Queue[E], entry: E) -> None:
        sequence, step = entry.sequence, self._steps[entry.slot[0]]
        del self._entries[sequence], step[sequence]
        if not step:
            del self._steps[entry.slot[0]]
        if entry.is_notice:
            del self._notices[sequence]
        if entry.is_leased:
            self._unlease(queue, entry)
        else:
            del queue.free[sequence]

    def _unlease(self, queue: _Queue[E], entry: E) -> None:
        del queue.leased[entry.sequence]
        entry.is_leased = False
        self.leases -= 1

    def _match(self, slot: QueueId, queue: _Queue[E]) -> None:
        free, leased, waiters = queue.free, queue.leased, queue.waiters
        while free:
            entry, waiter = next(iter(free.values())), next(iter(waiters), None)
            if entry.ends_channel and _goes_unheard(entry, waiter, is_next=not leased):
                self._forget(queue, entry)
                entry.end(None)
            elif waiter is None or len(leased) >= waiter.room:
                break
            else:
                leased[entry.sequence] = free.pop(entry.sequence)
                entry.is_leased = True
                self.leases += 1
                waiter.grant(entry)
        if self._takers is not None:
            self._share(slot, queue, self._takers)
        if self._observers and slot in self._observers:
            self._tell_observers(slot)
        if not (waiters or free or queue.openings) and self._queues.get(slot) is queue:
            del self._queues[slot]

    def _share(
        self, slot: QueueId, queue: _Queue[E], takers: dict[QueueId, OrderedDict[QueueId, None]]
    ) -> None:
        """Note whether a slot waits for a shared value, and deal out those that can be dealt."""
        home = shared_queue(slot)
        first = next(iter(queue.waiters), None)
        # A channel's receiver takes none: it would hoard a window of them.
        if first is not None and first.room and not (first.standing or queue.leased):
            takers.setdefault(home, OrderedDict())[slot] = None
        elif home in takers:
            takers[home].pop(slot, None)
        while takers.get(home) and (shared := self._queues.get(home)) and shared.free:
            taker, (sequence, entry) = (
                takers[home].popitem(last=False)[0],
                shared.free.popitem(False),
            )
            if not shared.free:
                del self._queues[home]
            entry.slot, self._queues[taker].free[sequence] = taker, entry
            self._match(taker, self._queues[taker])
        if not takers.get(home):
            takers.pop(home, None)


def _goes_unheard(end: Entry, waiter: Waiter[E] | None, *, is_next: bool) -> bool:
    assert end.opening is not None
    return is_next and (end.opening.deserted or (waiter is not None and not waiter.standing))


_ALREADY_RECEIVED = LeaseLostError("the value was already received")
_WITHDRAWN = LeaseLostError("the sender withdrew the value")
