"""Histories of the bare table, against plain lists."""

import sys
from collections import defaultdict

from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from tensorex.errors import AbortedError, NotFoundError
from tensorex.keys import QueueId, shared_queue
from tensorex.names import WorkerName
from tensorex.protocol.states import DROPPED, EXPIRED, LEASED, OVERDUE, QUEUED, RECEIVED
from tensorex.protocol.table import HeldValue, Table, Tombstone
from tests.model.choices import one_of

SOURCE, FIRST, SECOND = WorkerName("a", 0, "0"), WorkerName("b", 0, "0"), WorkerName("b", 0, "1")
OWN, OTHER, LATER = [
    QueueId(step, SOURCE, to, "x") for step, to in [(1, FIRST), (1, SECOND), (2, FIRST)]
]
SHARED = shared_queue(OWN)
QUEUES = [OWN, OTHER, LATER]
NO_ERROR = type(None)
ENDS = {NO_ERROR: RECEIVED, NotFoundError: EXPIRED, AbortedError: DROPPED}
WHICH = [0, 1, 2, -1, -2]


class Value(HeldValue):
    """After it expires it also stands, in the reference, for the tombstone in its place."""

    def __init__(self, name):
        super().__init__(name, None, None, watchers=(self._on_end,))
        self.told = []
        self.expected = []
        self.is_late = self.is_end = False

    def _on_end(self, _):
        self.told.append(type(self.error))

    def __repr__(self):
        return f"<{self.sequence % 1000} for {self.home.receiver}>"


class Reader:
    def __init__(self, machine, name, window):
        self._machine, self.name = machine, name
        self.is_subscription, self.capacity = bool(window), window or 1
        self.held = []
        self.is_recalled = False

    def grant(self, held):
        assert held.state is LEASED
        self.held.append(value := self._machine.value_of(held))
        self._machine.grants.append((self, value))

    def revoke(self, held, error):
        self.held.remove(self._machine.value_of(held))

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
        self.lines = defaultdict(list)  # the readers of each name
        self.grants = []
        self.epochs = []
        self.was_left = set()  # queues that a reader has left for good
        self.observers = []

    def _add(self, name):
        self.values.append(value := Value(name))
        self.queues[name].append(value)
        return value

    def _gone(self, value, outcome):
        if value in self.queues[value.home]:
            self.queues[value.home].remove(value)
            value.expected = value.expected or [outcome]

    def value_of(self, held):
        if held.tombstone is not Tombstone.EXPIRY:
            return held
        return next(value for value in self.values if value.sequence == held.sequence)

    def _record_of(self, value):
        return next(held for held in self.table if held.sequence == value.sequence)

    def _state_of(self, value, leased):
        if value.expected:
            return ENDS[value.expected[0]]
        return QUEUED if value not in leased else OVERDUE if value.is_late else LEASED

    def _readers(self):
        return [reader for line in self.lines.values() for reader in line]

    @initialize(it=one_of(own=[0, 1, 4], shared=[0, 1, 2], window=[0, 0, 3], rival=[OWN, OTHER]))
    def begin_busy(self, it):
        for name in [OWN] * it.own + [SHARED] * it.shared:
            self.table.put(self._add(name))
        self._join(Reader(self, OWN, it.window))
        self._join(Reader(self, it.rival, 0))

    @rule(it=one_of(name=[OWN, OWN, SHARED, SHARED, OTHER, LATER], count=[1, 2, 3]))
    def put(self, it):
        for _ in range(it.count):
            self.table.put(self._add(it.name))
            self.check()

    @rule(it=one_of(name=[OWN, OWN, OTHER, LATER], window=[0, 0, 1, 3]))
    def join(self, it):
        self._join(Reader(self, it.name, it.window))

    def _join(self, reader):
        self.lines[reader.name].append(reader)
        self.table.join(reader.name, reader)
        self.check()

    @rule(it=one_of(which=WHICH, then=["leaves", "returns", "renews"]))
    def leave(self, it):
        for reader in pick(self._readers(), it.which):
            self._leave(reader, for_good=it.then == "leaves")
            if it.then == "renews":
                self._join(Reader(self, reader.name, reader.capacity * reader.is_subscription))

    def _leave(self, reader, *, for_good):
        self.lines[reader.name].remove(reader)
        if for_good:
            self.was_left.add(reader.name)
        for value in reader.held:
            if value.is_late:
                value.expected = [NotFoundError]
        self.table.leave(reader.name, reader, for_good=for_good)
        self.check()

    @rule(it=one_of(which=WHICH))
    def consume(self, it):
        for reader in pick([each for each in self._readers() if each.held], it.which):
            self._gone(value := reader.held.pop(0), NO_ERROR)
            reader.capacity *= reader.is_subscription
            self.table.consume(self._record_of(value))
            self.check()
            if not reader.is_subscription:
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
        self._gone(value, NO_ERROR)
        self.table.acknowledge(value.sequence)

    def _withdraw(self, value):
        if not (value.expected or value.is_end):
            self._gone(value, AbortedError)
        self.table.withdraw(value, AbortedError("withdrawn"))

    def _expire(self, value):
        if value.is_end:
            return
        holders = [reader for reader in self._readers() if value in reader.held]
        is_news, value.is_late = not (value.expected or value.is_late), True
        if is_news and not holders:
            value.expected = [NotFoundError]
        self.table.expire(value)
        for reader in holders:
            assert reader.is_recalled == is_news
            reader.is_recalled = False

    @rule(it=one_of(step=[2, 2, 1]))
    def abort(self, it):
        for value in self.values:
            if value.home.step == it.step:
                self._gone(value, AbortedError)
        self.table.drop_step(it.step, AbortedError("aborted"))
        self.check()

    @rule(it=one_of(name=[OWN, OWN, OTHER]))
    def open_channel(self, it):
        self.epochs.append((it.name, self.table.open_channel(it.name)))

    @rule(it=one_of(which=[0, -1]))
    def close_channel(self, it):
        for name, epoch in pick(self.epochs, it.which):
            self.epochs.remove((name, epoch))
            end = self._add(name)
            end.is_end = True
            self.table.close_channel(end, epoch)
            self.check()

    @rule(it=one_of(name=QUEUES))
    def observe(self, it):
        heard = []
        stop = self.table.observe(it.name, lambda: heard.append(True))
        self.observers.append((it.name, heard, stop))
        self.check()

    def check(self):
        self._drop_unheard_ends()
        held = [value for reader in self._readers() for value in reader.held]
        owed = [value for queue in self.queues.values() for value in queue]
        assert len(held) == len(set(held)) == self.table.leases
        assert set(held) <= set(owed) == set(map(self.value_of, self.table))
        assert all(value.told == value.expected for value in self.values)
        for value in self.values:
            assert value.state is self._state_of(value, held), (value, value.state)
        unclaimed = [value for value in self.queues[SHARED] if value not in held]
        for reader, value in self.grants:
            if value.home == SHARED:
                assert reader.name.step == 1 and not reader.is_subscription
                assert all(value.sequence < other.sequence for other in unclaimed)
            assert reader.is_subscription or not value.is_end
        self.grants.clear()
        for name in QUEUES:
            self._check_line(name, unclaimed if name.step == 1 else [])

    def _check_line(self, name, unclaimed):
        line, queue = self.lines[name], self.queues[name]
        assert not any(reader.held for reader in line[1:])
        for first in line[:1]:
            if not any(value.home == SHARED for value in first.held):
                assert first.held == queue[: first.capacity]
            assert first.held or first.is_subscription or not (first.capacity and unclaimed)
        for observer in [each for each in self.observers if each[0] == name]:
            assert len(observer[1]) <= 1
            if observer[1]:
                self.observers.remove(observer)
            else:
                assert line or not (queue or unclaimed), "an observer was not told"

    def _drop_unheard_ends(self):
        """An end may go unheard once it is next, if its receiver has left or asks by key."""
        for name in QUEUES:
            queue, line = self.queues[name], self.lines[name]
            while queue and queue[0].is_end and queue[0].told:
                assert name in self.was_left or (line and not line[0].is_subscription)
                self._gone(queue[0], NO_ERROR)

    def teardown(self):
        if sys.exception() is not None:
            return
        while self.epochs:
            name, epoch = self.epochs.pop()
            self.table.close_channel(HeldValue(name, None, None), epoch)
        for _, _, stop in self.observers:
            stop()
        for reader in self._readers():
            self.table.leave(reader.name, reader, for_good=True)
        for value in self.table:
            self.table.acknowledge(value.sequence)
        assert all(len(value.told) == 1 for value in self.values)
        assert not [
            name for name, kept in vars(self.table).items() if kept and name != "_sequences"
        ]
