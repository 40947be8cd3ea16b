"""What a program holds: results, leaves and exceptions that it keeps, and the bytes of them all."""

import asyncio
import math
import time
from collections import defaultdict, deque
from contextlib import contextmanager
from dataclasses import dataclass

from tests.soak import values

TICK_SECONDS = 0.25
RECENT_BYTES = 2 * values.MIB  # larger ones are seldom kept, so that the soak's memory is steady
MOST_BYTES = 64 * values.MIB  # beyond this, nothing more is kept for a while
VALUE_SECONDS, LEAF_SECONDS, ERROR_SECONDS = 15, 60, 30  # the longest that each is kept


@dataclass
class _Kept:
    stream: str
    thing: object
    nbytes: int
    checksum: int | None = None  # an exception has none
    until: float = 0.0

    @property
    def has_changed(self):
        return self.checksum is not None and values.checksum(self.thing) != self.checksum


class Keeper:
    """It counts by itself, so that nothing passes for held because tensorex still refers to it."""

    def __init__(self, journal, program):
        self._journal, self._program = journal, program
        self._recent, self._timed = defaultdict(deque), []
        self._held = self._dropped = 0

    @contextmanager
    def holding(self, nbytes):
        self._held += nbytes
        try:
            yield
        finally:
            self._let_go(nbytes)

    def keep(self, stream, value, dice):
        """A result, or the `out` of a call that has ended, is ours to write and nobody else's."""
        values.scribble(value)
        nbytes = values.nbytes(value)
        if nbytes <= RECENT_BYTES:
            recent = self._recent[stream]
            recent.append(_Kept(stream, value, nbytes, values.checksum(value)))
            self._held += nbytes
            if len(recent) > 2:
                self._drop(recent.popleft())
        if dice.random() < (0.02 if nbytes <= RECENT_BYTES else 0.2):
            kept = _Kept(stream, value, nbytes, values.checksum(value))
            self._keep_for(dice.uniform(0, VALUE_SECONDS), kept)
        elif isinstance(value, dict) and dice.random() < 0.5:
            label = values.tensors(value)[-1 - value.get("serial", 0) % 2]  # or a leaf beside it
            kept = _Kept(stream, label, label.nbytes, values.checksum(label))
            self._keep_for(dice.uniform(0, LEAF_SECONDS), kept)

    def keep_error(self, stream, error, nbytes, dice):
        """Its traceback rightly holds the `nbytes` that the call was passed, and nothing more."""
        if dice.random() < 0.1:
            self._keep_for(dice.uniform(0, ERROR_SECONDS), _Kept(stream, error, nbytes))

    def _keep_for(self, seconds, kept):
        if sum(each.nbytes for each in self._timed) + kept.nbytes <= MOST_BYTES:
            kept.until = time.monotonic() + seconds
            self._timed.append(kept)
            self._held += kept.nbytes

    async def run(self):
        while True:
            self.tick(time.monotonic())
            await asyncio.sleep(TICK_SECONDS)

    def tick(self, now):
        """Drop what is due, and journal how much is held, and was dropped since the last tick."""
        due = [kept for kept in self._timed if kept.until <= now]
        self._timed = [kept for kept in self._timed if kept.until > now]
        for kept in due:
            self._drop(kept)
        errors = sum(kept.checksum is None for kept in due)
        counts = {"results": len(due) - errors, "errors": errors}
        self._journal.note("held", self._program, held=self._held, dropped=self._dropped, **counts)
        self._dropped = 0

    def drop_all(self):
        while self._recent:
            for kept in self._recent.popitem()[1]:
                self._drop(kept)
        self.tick(math.inf)

    def check(self, **details):
        for kept in self._results():
            self._check(kept, **details)

    def scribble(self):
        for kept in self._results():
            values.scribble(kept.thing, 0x55)

    def _results(self):
        recent = [kept for each in self._recent.values() for kept in each]
        return [kept for kept in recent + self._timed if kept.checksum is not None]

    def _check(self, kept, **details):
        if kept.has_changed:
            self._journal.note("changed", kept.stream, nbytes=kept.nbytes, **details)

    def _drop(self, kept):
        self._check(kept)
        self._let_go(kept.nbytes)

    def _let_go(self, nbytes):
        self._held -= nbytes
        self._dropped += nbytes
