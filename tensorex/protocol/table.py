"""The rendezvous table, in which a worker's values meet the requests for them.

A value stays in the table until it is acked. Only the first request on a queue holds leases, and
those are on the oldest values, so a transfer that fails cannot be overtaken.

A value for any task of a job waits in a shared queue. It moves to the queue of the task that has
waited longest, and moves back if that task releases it.
"""

from __future__ import annotations

import itertools
import secrets
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable, Iterator
from enum import Enum, auto
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from tensorex.errors import LeaseLostError, NotFoundError, TensorexError
from tensorex.keys import Key, QueueId, Step, shared_queue
from tensorex.names import ANY_TASK
from tensorex.protocol.states import (
    ACK,
    DROP,
    EXPIRE,
    EXPIRED,
    LEASE,
    LEASED,
    OVERDUE,
    QUEUED,
    RELEASE,
    Event,
    Record,
)

P = TypeVar("P")  # the payload, into which the table never looks
MAX_TOMBSTONES = 65_536


class Tombstone(Enum):
    """Stands in a queue like a value, and makes the `recv` that gets it raise."""

    EXPIRY = auto()  # in the place of a value whose ttl ran out
    END_OF_CHANNEL = auto()  # which only a channel's receiver gets


class Epoch:
    """One sender's use of a queue as a channel, from its opening to its end."""

    was_read = False
    is_deserted = False  # its receiver has come and gone, so nobody is to hear of its end


class HeldValue(Record, Generic[P]):
    """The sender's record of a value for one receiver."""

    sequence: int  # rises along a queue, and no other value of any table has it
    queue: _Queue[P]  # where it is now, which for a shared value may not be its home
    tombstone: Tombstone | None = None
    epoch: Epoch | None = None
    error: TensorexError | None = None  # why it ended unreceived
    # One for each lease that was lost after it was forwarded: whether a user got the value.
    doubts: tuple[Awaitable[bool], ...] = ()

    def __init__(
        self,
        home: QueueId,
        key: Key,
        payload: P | None,
        sender: Hashable = None,
        since: float = 0.0,
        watchers: tuple[Callable[[HeldValue[P]], None], ...] = (),
    ) -> None:
        self.state = QUEUED
        self.home, self.key, self.payload = home, key, payload
        self.sender, self.since = sender, since
        self.watchers = watchers  # each is called once, when the value leaves the table

    @property
    def is_leased(self) -> bool:
        return self.state in (LEASED, OVERDUE)

    def end(self, error: TensorexError | None) -> None:
        self.error, self.payload = error, None
        watchers, self.watchers = self.watchers, ()
        for watcher in watchers:
            watcher(self)


class Requester(Protocol[P]):
    """A request, as the table sees it. It keeps its place until it leaves, and may call back."""

    is_subscription: bool  # a channel's request, which stands for many values
    capacity: int  # how many leases it may hold

    def grant(self, held: HeldValue[P]) -> None: ...

    def revoke(self, held: HeldValue[P], error: TensorexError) -> None: ...

    def recall(self, sequence: int) -> None:
        """A leased value's ttl has run out. Only its receiver knows whether a call has it."""


class _Queue(Generic[P]):
    # Most values are leased as they come, so most queues never need this one of their own.
    waiting: OrderedDict[int, HeldValue[P]] = OrderedDict()  # noqa: RUF012
    epochs: tuple[Epoch, ...] = ()  # those that have not ended
    last_read: Epoch | None = None  # by the present receiver

    def __init__(self, name: QueueId) -> None:
        self.name = name
        self.leased: dict[int, HeldValue[P]] = {}
        self.requests: list[Requester[P]] = []

    def append(self, held: HeldValue[P]) -> None:
        if self.waiting is _Queue.waiting:  # type: ignore[misc]
            self.waiting = OrderedDict()
        held.queue, self.waiting[held.sequence] = self, held


class Table(Generic[P]):
    def __init__(self) -> None:
        self._queues: dict[QueueId, _Queue[P]] = {}
        self._held: dict[int, HeldValue[P]] = {}
        self._steps: dict[Step, dict[int, HeldValue[P]]] = {}  # but for step None
        self._tombstones: OrderedDict[int, None] = OrderedDict()
        self._sequences = itertools.count(secrets.randbits(62) | 1 << 32)
        # From the first shared value on: for each shared queue, the queues that wait, in order.
        self._takers: dict[QueueId, OrderedDict[QueueId, None]] | None = None
        self._observers: dict[QueueId, dict[Callable[[], object], QueueId]] = {}
        self.leases = 0

    def __iter__(self) -> Iterator[HeldValue[P]]:
        return iter(list(self._held.values()))

    @property
    def values(self) -> int:
        return len(self._held) - len(self._tombstones)

    def oldest_value(self) -> HeldValue[P] | None:
        """It passes over at most MAX_TOMBSTONES."""
        return next((each for each in self._held.values() if not each.tombstone), None)

    def in_step(self, step: Step) -> list[HeldValue[P]]:
        if step is None:
            return [each for each in self._held.values() if each.home.step is None]
        return list(self._steps.get(step, {}).values())

    def has_step(self, step: Step) -> bool:
        return step in self._steps

    def requests(self, name: QueueId) -> int:
        return len(self._queues[name].requests) if name in self._queues else 0

    def senders(self, name: QueueId) -> int:
        """How many have a queue open as a channel."""
        return len(self._queues[name].epochs) if name in self._queues else 0

    def is_wanted(self, name: QueueId) -> bool:
        """Whether a receiver waits here, with no value to go on with."""
        self._expect(name)
        queue = self._queues.get(name)
        if queue is not None and (queue.waiting or queue.leased):
            return False
        is_watched = name in self._observers or name in (self._takers or ())
        return is_watched or bool(queue and queue.requests)

    def has_waiting(self, name: QueueId) -> bool:
        """Whether a new request would get a value."""
        own, shared = self._queues.get(name), self._queues.get(shared_queue(name))
        return not (own and own.requests) and any(each and each.waiting for each in (own, shared))

    def oldest_queues(self, count: int) -> set[QueueId]:
        """Those of the oldest values."""
        return {
            each.home for each in itertools.islice(self._held.values(), count) if not each.tombstone
        }

    def can_lease(self, name: QueueId) -> bool:
        """Whether a request here has room for another lease."""
        queue = self._queues.get(name)
        return bool(queue and queue.requests and len(queue.leased) < queue.requests[0].capacity)

    def put(self, held: HeldValue[P]) -> None:
        sequence = held.sequence = next(self._sequences)
        name = held.home
        queue = self._queues.get(name) or self._queue(name)
        self._held[sequence] = held
        if name.step is not None:
            self._steps.setdefault(name.step, {})[sequence] = held
        if queue.epochs and held.epoch is None:
            held.epoch = queue.epochs[-1]
        requests = queue.requests
        is_next = not (queue.waiting or held.tombstone or self._takers)
        if is_next and requests and len(queue.leased) < requests[0].capacity:
            return self._lease(queue, held)
        queue.append(held)
        if held.tombstone:
            self._tombstones[sequence] = None
        self._expect(name)
        self._match(queue)
        self._bound_tombstones()

    def _expect(self, name: QueueId) -> None:
        """Takers are listed only once there is a shared value, since most programs have none."""
        if self._takers is None and name.receiver.task == ANY_TASK:
            self._takers = {}
            for other in [each for each in self._queues.values() if each.requests]:
                self._match(other)

    def join(self, name: QueueId, request: Requester[P]) -> None:
        """Grant a request leases once it is first in line, which may be now."""
        queue = self._queues.get(name) or self._queue(name)
        queue.requests.append(request)
        for epoch in queue.epochs:
            epoch.is_deserted &= epoch.was_read
        if queue.waiting or self._takers is not None:
            self._match(queue)

    def leave(self, name: QueueId, request: Requester[P], *, for_good: bool) -> None:
        """Release a request's leases, so that their values are offered again."""
        queue = self._queues[name]
        requests = queue.requests
        if requests[0] is not request:
            # Many that fail together leave from the back.
            del requests[-1 if requests[-1] is request else requests.index(request)]
            return None
        del requests[0]
        if for_good and queue.last_read is not None:
            queue.last_read.is_deserted, queue.last_read = True, None
        elif for_good and request.is_subscription and not requests:
            for epoch in queue.epochs:
                epoch.is_deserted = True
        if not queue.leased:
            return self._match(queue)
        released = list(queue.leased.values())
        self.leases -= len(released)
        queue.leased.clear()
        for held in reversed(released):
            held.advance(RELEASE)
            self._requeue(held)
            if held.state is EXPIRED:
                self._bury(held)
        self._match(queue)
        if (home := released[0].home) != name and home in self._queues:
            self._match(self._queues[home])
        self._bound_tombstones()

    def acknowledge(self, sequence: int) -> None:
        """Consume a value. The ack may come twice, or after its lease has ended."""
        if held := self._held.get(sequence):
            self._remove(held, ACK, None, _ALREADY_RECEIVED)

    def consume(self, held: HeldValue[P]) -> None:
        """Acknowledge a value for the request that holds its lease."""
        self._remove(held, ACK, None, None)

    def withdraw(self, held: HeldValue[P], error: TensorexError) -> None:
        """Take a value back. A request that has it leased waits for the next one."""
        if not held.tombstone:
            self._remove(held, DROP, error, _WITHDRAWN)

    def drop_step(self, step: Step, error: TensorexError) -> None:
        for held in reversed(self.in_step(step)):  # so that no lease is granted on the way
            self._remove(held, DROP, error, error)

    def expire(self, held: HeldValue[P]) -> None:
        """Drop a value whose ttl ran out. One that is being read gets to finish."""
        if held.state is QUEUED:
            held.advance(EXPIRE)
            self._bury(held)
            self._bound_tombstones()
        elif held.state is LEASED:
            held.advance(EXPIRE)
            held.queue.requests[0].recall(held.sequence)

    def open_channel(self, name: QueueId) -> Epoch:
        queue = self._queue(name)
        queue.epochs += (Epoch(),)
        return queue.epochs[-1]

    def close_channel(self, end: HeldValue[P], epoch: Epoch) -> None:
        queue = self._queues[end.home]
        queue.epochs = tuple(each for each in queue.epochs if each is not epoch)
        end.tombstone, end.epoch = Tombstone.END_OF_CHANNEL, epoch
        self.put(end)

    def observe(self, name: QueueId, hear: Callable[[], object]) -> Callable[[], None]:
        """Call `hear` once, when a new request would get a value. Returns what cancels it."""
        for each in (name, shared_queue(name)):
            self._observers.setdefault(each, {})[hear] = name
        self._tell_observers(name)
        return partial(self._stop_observing, name, hear)

    def _tell_observers(self, changed: QueueId) -> None:
        for hear, name in list(self._observers[changed].items()):
            if self.has_waiting(name):
                self._stop_observing(name, hear)
                hear()

    def _stop_observing(self, name: QueueId, hear: Callable[[], object]) -> None:
        for each in (name, shared_queue(name)):
            if self._observers.get(each, {}).pop(hear, None) and not self._observers[each]:
                del self._observers[each]

    def _queue(self, name: QueueId) -> _Queue[P]:
        return self._queues.setdefault(name, _Queue(name))

    def _lease(self, queue: _Queue[P], held: HeldValue[P]) -> None:
        held.advance(LEASE)
        held.queue, queue.leased[held.sequence] = queue, held
        self.leases += 1
        queue.requests[0].grant(held)

    def _requeue(self, held: HeldValue[P]) -> None:
        """Put a value back in its place. Only a shared queue can have older ones waiting."""
        home = self._queue(held.home)
        older = list(itertools.takewhile(held.sequence.__gt__, home.waiting))
        home.append(held)
        for sequence in (held.sequence, *reversed(older)):
            home.waiting.move_to_end(sequence, last=False)

    def _bury(self, expired: HeldValue[P]) -> None:
        """Put a tombstone in the place of a value, under its sequence number."""
        tombstone: HeldValue[Any] = HeldValue(expired.home, expired.key, None)
        tombstone.tombstone, tombstone.epoch = Tombstone.EXPIRY, expired.epoch
        sequence = tombstone.sequence = expired.sequence
        expired.queue.append(tombstone)
        self._held[sequence], self._tombstones[sequence] = tombstone, None
        if (step := tombstone.home.step) is not None:
            self._steps[step][sequence] = tombstone
        expired.end(NotFoundError("its ttl ran out before it was received"))

    def _bound_tombstones(self) -> None:
        while len(self._tombstones) > MAX_TOMBSTONES:
            self.acknowledge(next(iter(self._tombstones)))

    def _remove(
        self,
        held: HeldValue[P],
        event: Event,
        error: TensorexError | None,
        revocation: TensorexError | None,
    ) -> None:
        """`revocation` is what a request that holds the lease is told, unless it knows."""
        if self._held.get(held.sequence) is not held:
            return
        queue, was_leased = held.queue, held.state is not QUEUED
        self._forget(held, event)
        if (epoch := held.epoch) is not None and error is None:
            epoch.was_read, epoch.is_deserted, queue.last_read = True, False, epoch
        if was_leased and revocation is not None:
            queue.requests[0].revoke(held, revocation)
        held.end(error)
        if queue.waiting or not queue.requests or self._takers is not None:
            self._match(queue)

    def _forget(self, held: HeldValue[P], event: Event) -> None:
        sequence, step = held.sequence, held.home.step
        del self._held[sequence]
        if step is not None:
            del self._steps[step][sequence]
            if not self._steps[step]:
                del self._steps[step]
        if held.tombstone:
            del self._tombstones[sequence]
        if held.state is QUEUED:
            del held.queue.waiting[sequence]
        else:
            del held.queue.leased[sequence]
            self.leases -= 1
        held.advance(event)

    def _match(self, queue: _Queue[P]) -> None:
        """Lease what can be leased, and forget a queue that nobody uses."""
        requests, name = queue.requests, queue.name
        while queue.waiting:
            held = next(iter(queue.waiting.values()))
            if held.tombstone and _goes_unheard(held, queue):
                self._forget(held, ACK)
                held.end(None)
            elif requests and len(queue.leased) < requests[0].capacity:
                self._lease(queue, queue.waiting.pop(held.sequence))
            else:
                break
        if self._takers is not None:
            self._share(queue, self._takers)
        if self._observers and name in self._observers:
            self._tell_observers(name)
        if not (requests or queue.waiting or queue.epochs) and self._queues.get(name) is queue:
            del self._queues[name]

    def _share(self, queue: _Queue[P], takers: dict[QueueId, OrderedDict[QueueId, None]]) -> None:
        """Note whether a queue waits for a shared value, and deal out those that can be dealt."""
        home, first = shared_queue(queue.name), next(iter(queue.requests), None)
        # A channel's receiver takes none, since it would hoard a window of them.
        if first is not None and first.capacity and not (first.is_subscription or queue.leased):
            takers.setdefault(home, OrderedDict())[queue.name] = None
        elif home in takers:
            takers[home].pop(queue.name, None)
        while takers.get(home) and (shared := self._queues.get(home)) and shared.waiting:
            taker = self._queues[takers[home].popitem(last=False)[0]]
            taker.append(shared.waiting.popitem(False)[1])
            if not shared.waiting:
                del self._queues[home]
            self._match(taker)
        if not takers.get(home):
            takers.pop(home, None)


def _goes_unheard(end: HeldValue[P], queue: _Queue[P]) -> bool:
    """A channel's end is dropped once it is next, if its receiver left or a plain `recv` asks."""
    if end.tombstone is not Tombstone.END_OF_CHANNEL or queue.leased:
        return False
    assert end.epoch is not None
    return end.epoch.is_deserted or any(not each.is_subscription for each in queue.requests[:1])


_ALREADY_RECEIVED = LeaseLostError("the value was already received")
_WITHDRAWN = LeaseLostError("the sender withdrew the value")
