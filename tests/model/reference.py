"""The reference queue: what the receivers of one key may see, given what its sender was told."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(eq=False)
class Sent:
    """A value, or with no size the end of a channel."""

    number: int
    nbytes: int | None
    expires: float = math.inf  # at the earliest
    expired: float = math.inf  # for certain
    returned: float | None = None  # when its `send` did
    is_withdrawn: bool = False  # its `send` failed, and left no doubt
    is_optional: bool = False  # it may never come: its holder died, or its `send` was cancelled
    is_adrift: bool = False  # a death caught it on its way to a daemon, so it has no place
    was_received: bool = False

    def array(self):
        return np.arange(self.nbytes // 4, dtype=np.int32) + 1000 * self.number


class Queue:
    """Some outcomes cannot be known, so it follows every place at which the reader may be.

    It replays what was seen, as a `send` may be told of its failure only after later receipts.
    """

    def __init__(self):
        self.sent = []
        self._seen = []

    def saw_value(self, sent, now):
        self._note(
            f"value {sent.number}",
            lambda each: each is sent and not each.is_withdrawn and now < each.expired,
            unless=sent,
        )

    def saw_expiry(self, now):
        self._note("an expiry", lambda each: each.expires <= now)

    def saw_end(self):
        self._note("a channel's end", lambda each: each.nbytes is None)

    def acknowledgements_arrived(self):
        self._seen.append(("acknowledged", None, None))

    def receiver_died(self, *, may_take_one):
        """Its successor may get again what it had not acknowledged."""
        self._seen.append(("a death", None, None))
        if may_take_one:
            self._seen.append(("a handover", None, None))

    def _note(self, what, matches, unless=None):
        self._seen.append((what, matches, unless))

    def places(self):
        places, floor = {0}, 0
        for count, (what, matches, sent) in enumerate(self._seen, 1):
            if what == "acknowledged":
                floor = min(places)
            elif what == "a death":
                places = set(range(floor, max(places) + 1))
            elif what == "a handover":
                places |= {i + 1 for at in places for i in self._next(at)}
            elif sent is None or not sent.is_adrift:
                after = {i + 1 for at in places for i in self._next(at) if matches(self.sent[i])}
                is_adrift = sent is None and any(s.is_adrift and matches(s) for s in self.sent)
                places = after | places if is_adrift else after
            assert places, f"{what} is out of turn in {[s[0] for s in self._seen[:count]]}: {self}"
        return places

    def is_drained(self):
        return any(all(map(_may_be_skipped, self.sent[at:])) for at in self.places())

    def _next(self, at):
        for index in range(at, len(self.sent)):
            yield index
            if not _may_be_skipped(self.sent[index]):
                return

    def __str__(self):
        return "".join(f"\n  {each}" for each in self.sent)


def _may_be_skipped(sent):
    return sent.is_optional or sent.is_withdrawn or sent.is_adrift
