"""Histories of the bare table, against plain lists."""

import sys
from collections import defaultdict

from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from tensorex.errors import AbortedError, NotFoundError
from tensorex.keys import shared_queue
from tensorex.names import WorkerName
from tensorex.protocol.table import Entry, Table
from tests.model.choices import one_of

SOURCE, FIRST, SECOND = WorkerName("a", 0, "0"), WorkerName("b", 0, "0"), WorkerName("b", 0, "1")
OWN, OTHER, LATER = [
    (step, SOURCE, to, "x", 0, 0) for step, to in [(1, FIRST), (1, SECOND), (2, FIRST)]
]
SHARED = shared_queue(OWN)
SLOTS = [OWN, OTHER, LATER]
RECEIVED = type(None)
WHICH = [0, 1, 2, -1, -2]


class Value(Entry):
    def __init__(self, slot):
        super().__init__(slot)
        self.told = []
        self.expected = []
        self.is_late = self.is_end = False

    def end(self, outcome):
        self.told.append(type(outcome))

    def __repr__(self):
        return f"<{self.sequence % 1000} for {self.home[2]}>"


class Reader:
    def __init__(self, machine, slot, window):
        self._machine, self.slot = machine, slot
        self.standing, self.room = bool(window), window or 1
        self.held = []
        self.is_recalled = False

    def grant(self, entry):
        self.held.append(entry)
        self._machine.grants.append((self, entry))

    def revoke(self, entry, error):
        self.held.remove(entry)

    def recall(self, sequence):
        self.is_recalled = True


def pick(items, which):
    return [items[which % len(items)]] if items else []


class TableMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.table = Table()
        self.values = []  # all that were ever put
        self.queues = defaultdict(list)  # those that are still owed, by where they were sent
        self.lines = defaultdict(list)  # the readers of each slot
        self.grants = []
        self.openings = []
        self.was_left = set()  # slots that a reader has left for good
        self.observers = []

    def _add(self, slot):
        self.values.append(value := Value(slot))
        self.queues[slot].append(value)
        return value

    def _gone(self, value, outcome):
        if value in self.queues[value.home]:
            self.queues[value.home].remove(value)
            value.expected = value.expected or [outcome]

    def _readers(self):
        return [reader for line in self.lines.values() for reader in line]

    @initialize(it=one_of(own=[0, 1, 4], shared=[0, 1, 2], window=[0, 0, 3], rival=[OWN, OTHER]))
    def begin_busy(self, it):
        for slot in [OWN] * it.own + [SHARED] * it.shared:
            self.table.put(self._add(slot))
        self._join(Reader(self, OWN, it.window))
        self._join(Reader(self, it.rival, 0))

    @rule(it=one_of(slot=[OWN, OWN, SHARED, SHARED, OTHER, LATER], count=[1, 2, 3]))
    def put(self, it):
        for _ in range(it.count):
            self.table.put(self._add(it.slot))
            self.check()

    @rule(it=one_of(slot=[OWN, OWN, OTHER, LATER], window=[0, 0, 1, 3]))
    def join(self, it):
        self._join(Reader(self, it.slot, it.window))

    def _join(self, reader):
        self.lines[reader.slot].append(reader)
        self.table.join(reader.slot, reader)
        self.check()

    @rule(it=one_of(which=WHICH, then=["leaves", "returns", "renews"]))
    def leave(self, it):
        for reader in pick(self._readers(), it.which):
            self._leave(reader, for_good=it.then == "leaves")
            if it.then == "renews":
                self._join(Reader(self, reader.slot, reader.room * reader.standing))

    def _leave(self, reader, *, for_good):
        self.lines[reader.slot].remove(reader)
        if for_good:
            self.was_left.add(reader.slot)
        for value in reader.held:
            if value.is_late:
                value.expected = [NotFoundError]
        self.table.leave(reader.slot, reader, for_good=for_good)
        self.check()

    @rule(it=one_of(which=WHICH))
    def consume(self, it):
        for reader in pick([each for each in self._readers() if each.held], it.which):
            self._gone(value := reader.held.pop(0), RECEIVED)
            reader.room *= reader.standing
            self.table.consume(value)
            self.check()
            if not reader.standing:
                self._leave(reader, for_good=True)

    @rule(it=one_of(which=range(-6, 3), how=["acknowledge", "withdraw", "expire"]))
    def late_or_repeated_word(self, it):
        for value in pick(self.values, it.which):
            getattr(self, f"_{it.how}")(value)
            self.check()

    @rule(it=one_of(which=WHICH, how=["acknowledge", "withdraw", "expire"], leaves=[False, True]))
    def word_of_a_leased_value(self, it):
        for reader in pick([each for each in self._readers() if each.held], it.which):
            getattr(self, f"_{it.how}")(*pick(reader.held, it.which))
            self.check()
            if it.leaves:
                self._leave(reader, for_good=False)

    def _acknowledge(self, value):
        self._gone(value, RECEIVED)
        self.table.acknowledge(value.sequence)

    def _withdraw(self, value):
        if not (value.expected or value.is_end):
            self._gone(value, AbortedError)
        self.table.withdraw(value, AbortedError("withdrawn"))

    def _expire(self, value):
        if value.is_end:
            return
        holders = [reader for reader in self._readers() if value in reader.held]
        is_news, value.is_late = not value.expected, True
        if is_news and not holders:
            value.expected = [NotFoundError]
        self.table.expire(value)
        for reader in holders:
            assert reader.is_recalled == (reader.standing and is_news)
            reader.is_recalled = False

    @rule(it=one_of(step=[2, 2, 1]))
    def abort(self, it):
        for value in self.values:
            if value.home[0] == it.step:
                self._gone(value, AbortedError)
        self.table.drop_step(it.step, AbortedError("aborted"))
        self.check()

    @rule(it=one_of(slot=[OWN, OWN, OTHER]))
    def open_channel(self, it):
        self.openings.append((it.slot, self.table.open_channel(it.slot)))

    @rule(it=one_of(which=[0, -1]))
    def close_channel(self, it):
        for slot, opening in pick(self.openings, it.which):
            self.openings.remove((slot, opening))
            end = self._add(slot)
            end.is_end = True
            self.table.close_channel(end, opening)
            self.check()

    @rule(it=one_of(slot=SLOTS))
    def observe(self, it):
        heard = []
        stop = self.table.observe(it.slot, lambda: heard.append(True))
        self.observers.append((it.slot, heard, stop))
        self.check()

    def check(self):
        self._drop_unheard_ends()
        held = [value for reader in self._readers() for value in reader.held]
        owed = [value for queue in self.queues.values() for value in queue]
        assert len(held) == len(set(held)) == self.table.leases
        assert set(held) <= set(owed) == set(self.table)
        assert all(value.told == value.expected for value in self.values)
        unclaimed = [value for value in self.queues[SHARED] if value not in held]
        for reader, value in self.grants:
            if value.home == SHARED:
                assert reader.slot[0] == 1 and not reader.standing
                assert all(value.sequence < other.sequence for other in unclaimed)
            assert reader.standing or not value.is_end
        self.grants.clear()
        for slot in SLOTS:
            self._check_line(slot, unclaimed if slot[0] == 1 else [])

    def _check_line(self, slot, unclaimed):
        line, queue = self.lines[slot], self.queues[slot]
        assert not any(reader.held for reader in line[1:])
        for first in line[:1]:
            if not any(value.home == SHARED for value in first.held):
                assert first.held == queue[: first.room]
            assert first.held or first.standing or not (first.room and unclaimed)
        for observer in [each for each in self.observers if each[0] == slot]:
            assert len(observer[1]) <= 1
            if observer[1]:
                self.observers.remove(observer)
            else:
                assert line or not (queue or unclaimed), "an observer was not told"

    def _drop_unheard_ends(self):
        """An end may go unheard once it is next, if its receiver has left or asks by key."""
        for slot in SLOTS:
            queue, line = self.queues[slot], self.lines[slot]
            while queue and queue[0].is_end and queue[0].told:
                assert slot in self.was_left or (line and not line[0].standing)
                self._gone(queue[0], RECEIVED)

    def teardown(self):
        if sys.exception() is not None:
            return
        while self.openings:
            slot, opening = self.openings.pop()
            self.table.close_channel(Entry(slot), opening)
        for _, _, stop in self.observers:
            stop()
        for reader in self._readers():
            self.table.leave(reader.slot, reader, for_good=True)
        for value in self.table:
            self.table.acknowledge(value.sequence)
        assert all(len(value.told) == 1 for value in self.values)
        assert not [
            name for name, kept in vars(self.table).items() if kept and name != "_sequences"
        ]
