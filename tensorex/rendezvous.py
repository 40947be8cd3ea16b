"""The table in which sends meet receives. It does no I/O and knows no clock.

A value stays in the table until it is acknowledged. Only the oldest on a key is ever leased, so
a transfer that fails cannot be overtaken by the next value.
"""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeAlias, TypeVar

from tensorex.errors import LeaseLostError, NotFoundError, TensorexError
from tensorex.keys import Slot, Step

V = TypeVar("V")
MAX_NOTICES = 65_536


@dataclass(eq=False)
class Entry(Generic[V]):
    slot: Slot
    sequence: int  # rises along a key, and is never used twice in a table
    value: V | None  # None once it has expired: the entry stays, to tell its receiver
    on_end: Callable[[TensorexError | None], None] | None  # told once: None if it was received
    lease: Lease[V] | None = None
    overdue: bool = False
    claimed: bool = False  # some receiver got all of it, and may have returned it


@dataclass(eq=False)
class Lease(Generic[V]):
    entry: Entry[V]
    lost: TensorexError | None = None
    on_lost: Callable[[TensorexError], None] | None = None

    def claim(self) -> None:
        """Vouch that the value was held, unchanged, from the lease's start until now."""
        if self.lost is not None:
            raise self.lost.reworded()
        self.entry.claimed = True


Waiter: TypeAlias = Callable[[Lease[V]], None]


@dataclass(eq=False)
class _Queue(Generic[V]):
    entries: OrderedDict[int, Entry[V]] = field(default_factory=OrderedDict)
    waiters: OrderedDict[Waiter[V], None] = field(default_factory=OrderedDict)


class Table(Generic[V]):
    def __init__(self) -> None:
        self._queues: dict[Slot, _Queue[V]] = {}
        self._entries: dict[int, Entry[V]] = {}
        self._notices: OrderedDict[int, Entry[V]] = OrderedDict()
        self._sequences = itertools.count(1)
        self.leases = 0

    def __iter__(self) -> Iterator[Entry[V]]:
        return iter(list(self._entries.values()))

    def put(self, slot: Slot, value: V, on_end: Callable[[TensorexError | None], None]) -> Entry[V]:
        entry = Entry(slot, next(self._sequences), value, on_end)
        self._entries[entry.sequence] = entry
        self._queues.setdefault(slot, _Queue()).entries[entry.sequence] = entry
        self._match(slot)
        return entry

    def wait(self, slot: Slot, waiter: Waiter[V]) -> None:
        """Call `waiter` with a lease once it is first in line and a value is free, maybe now."""
        self._queues.setdefault(slot, _Queue()).waiters[waiter] = None
        self._match(slot)

    def stop_waiting(self, slot: Slot, waiter: Waiter[V]) -> None:
        if slot in self._queues:
            self._queues[slot].waiters.pop(waiter, None)
            self._match(slot)

    def release(self, lease: Lease[V]) -> None:
        """End a lease without consuming its value, which is offered again."""
        entry = lease.entry
        if entry.lease is lease:
            self._unlease(entry)
            if entry.overdue:
                self.expire(entry)
            self._match(entry.slot)

    def acknowledge(self, sequence: int) -> None:
        """Consume a value. It may come twice, or after its lease has ended."""
        if entry := self._entries.get(sequence):
            self._remove(entry, None, LeaseLostError("the value was already received"))

    def withdraw(self, entry: Entry[V], error: TensorexError) -> None:
        """Take a value back. A reader that has it leased waits for the next one."""
        if entry.value is not None:
            self._remove(entry, error, LeaseLostError("the sender withdrew the value"))

    def drop_step(self, step: Step, error: TensorexError) -> None:
        for entry in self:
            if entry.slot[0] == step:
                self._remove(entry, error, error)

    def expire(self, entry: Entry[V]) -> None:
        """Drop a value whose ttl ran out. One that is being read gets to finish."""
        entry.overdue = True
        if entry.lease is not None or entry.value is None:
            return
        self._end(entry, NotFoundError("its ttl ran out before it was received"))
        self._notices[entry.sequence] = entry
        if len(self._notices) > MAX_NOTICES:
            self.acknowledge(next(iter(self._notices)))

    def _remove(self, entry: Entry[V], outcome: TensorexError | None, lost: TensorexError) -> None:
        if self._entries.pop(entry.sequence, None) is None:
            return
        self._notices.pop(entry.sequence, None)
        del self._queues[entry.slot].entries[entry.sequence]
        if lease := entry.lease:
            self._unlease(entry)
            lease.lost = lost
            if lease.on_lost is not None:
                lease.on_lost(lost)
        self._end(entry, outcome)
        self._match(entry.slot)

    def _end(self, entry: Entry[V], outcome: TensorexError | None) -> None:
        on_end, entry.on_end, entry.value = entry.on_end, None, None
        if on_end is not None:
            on_end(outcome)

    def _unlease(self, entry: Entry[V]) -> None:
        entry.lease = None
        self.leases -= 1

    def _match(self, slot: Slot) -> None:
        queue = self._queues.get(slot)
        if queue is None:
            return
        oldest = next(iter(queue.entries.values()), None)
        if oldest is None and not queue.waiters:
            del self._queues[slot]
        elif oldest is not None and oldest.lease is None and queue.waiters:
            oldest.lease = Lease(oldest)
            self.leases += 1
            queue.waiters.popitem(last=False)[0](oldest.lease)
