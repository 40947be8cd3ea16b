"""Every state that a value can be in, and every legal move between them.

A value has one record at each end. Its sender has a `HeldValue` in the rendezvous table, and its
receiver has a `Lease`. A worker that serves a request for another process holds a `Lease` on that
process's behalf and forwards it, which is also how a daemon relays a value to its client.

After its first, a record's state changes only through `Record.advance`. A move that the table
lacks is a bug, and raises.
"""

from __future__ import annotations

from enum import StrEnum, auto


class HeldState(StrEnum):
    """At the sender."""

    QUEUED = auto()  # it waits for a request
    LEASED = auto()  # one request has it, and no other can
    OVERDUE = auto()  # its ttl ran out while it was leased, so it gets no second lease
    RECEIVED = auto()
    EXPIRED = auto()  # a tombstone, which is a new QUEUED record, takes its place and its number
    DROPPED = auto()  # it was withdrawn, or its step was aborted


class LeaseState(StrEnum):
    """At the receiver, and at each worker on the way there."""

    DEFERRED = auto()  # its holder has announced it, and says where it is only when asked
    OFFERED = auto()  # it can be read, but what is read counts only after a claim
    BORROWED = auto()  # this end has the holder's own memory on loan, and has yet to claim it
    READY = auto()  # the bytes are in this process, and are known to be right
    ADOPTED = auto()  # the borrowed memory was claimed, so the holder counts it as this end's
    FORWARDED = auto()  # the next process can return it to a user without asking again
    HANDED_ON = auto()  # the next process adopted the only copy: unless it releases it, it has it
    CONSUMED = auto()
    LOST = auto()  # it was withdrawn, released, or its connection broke


class Event(StrEnum):
    LEASE = auto()  # a request is first in line, and has room in its window
    RELEASE = auto()  # its receiver gives it back unused
    EXPIRE = auto()
    ACK = auto()  # a `recv` has returned it
    DROP = auto()
    FETCH = auto()  # the holder says where a deferred value is
    BORROW = auto()
    CLAIM = auto()  # the holder confirms that it never took the memory back
    ADOPT = auto()  # a claim that keeps the borrowed memory
    FORWARD = auto()  # it was pushed to the next process, or claimed by it
    HAND_ON = auto()  # the next process adopted it


# Python 3.11 looks up an enum's member several times more slowly than a module's name.
QUEUED, LEASED, OVERDUE, RECEIVED, EXPIRED, DROPPED = HeldState
DEFERRED, OFFERED, BORROWED, READY, ADOPTED, FORWARDED, HANDED_ON, CONSUMED, LOST = LeaseState
LEASE, RELEASE, EXPIRE, ACK, DROP, FETCH, BORROW, CLAIM, ADOPT, FORWARD, HAND_ON = Event

State = HeldState | LeaseState
_LEAVES_TABLE: dict[Event, State] = {ACK: RECEIVED, DROP: DROPPED}
_LEASE_ENDS: dict[Event, State] = {ACK: CONSUMED, DROP: LOST}
_PASSED_ON: dict[Event, State] = {FORWARD: FORWARDED, HAND_ON: HANDED_ON}

TRANSITIONS: dict[State, dict[Event, State]] = {
    # An ack may come after its lease has ended, so a queued value can be received too.
    QUEUED: {LEASE: LEASED, EXPIRE: EXPIRED, **_LEAVES_TABLE},
    LEASED: {RELEASE: QUEUED, EXPIRE: OVERDUE, **_LEAVES_TABLE},
    OVERDUE: {RELEASE: EXPIRED, **_LEAVES_TABLE},
    RECEIVED: {},
    EXPIRED: {},
    DROPPED: {},
    # A value that cannot be parsed is acked in any state, so that it blocks no later one.
    DEFERRED: {FETCH: OFFERED, **_LEASE_ENDS},
    OFFERED: {BORROW: BORROWED, CLAIM: READY, **_LEASE_ENDS},
    BORROWED: {CLAIM: READY, ADOPT: ADOPTED, **_LEASE_ENDS},
    READY: {**_PASSED_ON, **_LEASE_ENDS},
    ADOPTED: {**_PASSED_ON, **_LEASE_ENDS},
    # A receiver whose call failed may read and claim the same lease again.
    FORWARDED: {RELEASE: READY, **_PASSED_ON, **_LEASE_ENDS},
    HANDED_ON: {RELEASE: READY, **_PASSED_ON, **_LEASE_ENDS},
    CONSUMED: {},
    LOST: {},
}

UNCLAIMED = frozenset({DEFERRED, OFFERED, BORROWED})
MAY_BE_USED = frozenset({FORWARDED, HANDED_ON})  # by a user in another process
SOLE_COPY = frozenset({ADOPTED, HANDED_ON})  # the holder has given up its memory


class Record:
    state: State

    def advance(self, event: Event) -> None:
        try:
            self.state = TRANSITIONS[self.state][event]
        except KeyError:
            raise AssertionError(f"{event.name} cannot befall a {self.state.name} value") from None

    @property
    def has_ended(self) -> bool:
        return not TRANSITIONS[self.state]
