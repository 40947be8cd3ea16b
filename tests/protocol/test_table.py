"""The rendezvous table, with no I/O."""

from tensorex.errors import AbortedError, LeaseLostError, NotFoundError
from tensorex.keys import QueueId
from tensorex.names import WorkerName
from tensorex.protocol import table as module
from tensorex.protocol.table import HeldValue, Table, Tombstone

A = WorkerName("a", 0, "0")
QUEUE = QueueId(1, A, WorkerName("b", 0, "0"), "x", 0, 0)


class Value(HeldValue):
    def __init__(self, table, queue=QUEUE):
        super().__init__(QueueId(*queue), None, None, watchers=(self._on_end,))
        self.ends = []
        table.put(self)

    def _on_end(self, _):
        self.ends.append(self.error and type(self.error))


class Reader:
    def __init__(self, table, window=0, queue=QUEUE):
        self.is_subscription, self.capacity = bool(window), window or 1
        self.leased, self.lost = [], []
        table.join(queue, self)

    def grant(self, entry):
        self.leased.append(entry)

    def revoke(self, entry, error):
        self.lost.append((entry, type(error)))

    def recall(self, sequence):
        pass


def test_a_released_value_is_not_overtaken():
    table = Table()
    first, second = Value(table), Value(table)
    one, two, three = (Reader(table) for _ in range(3))
    assert (one.leased, two.leased, table.leases) == ([first], [], 1)
    table.leave(QUEUE, one, for_good=True)
    assert two.leased == [first]
    two.capacity = 0
    table.consume(first)
    table.leave(QUEUE, two, for_good=True)
    assert (three.leased, first.ends, second.ends) == ([second], [None], [])


def test_a_window_of_leases_slides_and_goes_back_in_order():
    table = Table()
    values = [Value(table) for _ in range(5)]
    reader, successor = Reader(table, window=3), Reader(table, window=9)
    assert (reader.leased, successor.leased) == (values[:3], [])
    table.consume(values[0])
    table.withdraw(values[2], AbortedError("why"))
    assert (reader.leased, reader.lost) == (values, [(values[2], LeaseLostError)])
    table.leave(QUEUE, reader, for_good=False)
    assert successor.leased == [values[1], *values[3:]]


def test_an_acknowledgement_may_come_late_and_twice():
    table = Table()
    value = Value(table)
    table.leave(QUEUE, Reader(table), for_good=False)
    second = Reader(table)
    table.acknowledge(value.sequence)
    table.acknowledge(value.sequence)
    assert second.lost == [(value, LeaseLostError)]
    assert (value.ends, table.leases, list(table)) == ([None], 0, [])


def test_a_value_that_is_being_read_expires_only_if_the_read_fails():
    table = Table()
    value, reader = Value(table), Reader(table)
    table.expire(value)
    assert (value.ends, reader.lost) == ([], [])
    table.leave(QUEUE, reader, for_good=True)
    assert value.ends == [NotFoundError]
    assert Reader(table).leased[0].tombstone is Tombstone.EXPIRY


def test_dropping_a_step_spares_the_others():
    table = Table()
    doomed, behind, spared = Value(table), Value(table), Value(table, (2, *QUEUE[1:]))
    reader = Reader(table)
    table.drop_step(1, AbortedError("why"))
    assert (reader.leased, reader.lost) == ([doomed], [(doomed, AbortedError)])
    assert (behind.ends, list(table)) == ([AbortedError], [spared])


def test_tombstones_of_expiry_are_bounded(monkeypatch):
    monkeypatch.setattr(module, "MAX_TOMBSTONES", 3)
    table = Table()
    for index in range(10):
        table.expire(Value(table, (index, *QUEUE[1:])))
    assert [entry.home.step for entry in table] == [7, 8, 9]


def test_shared_values_that_are_given_back_keep_their_order():
    table, job = Table(), WorkerName("b", 0, "*")
    values = [Value(table, (1, A, job, "x", 0, 0)) for _ in range(3)]
    queues = [QueueId(1, A, job._replace(task=task), "x", 0, 0) for task in "12"]
    for queue, reader in [(queue, Reader(table, queue=queue)) for queue in queues]:
        table.leave(queue, reader, for_good=True)
    assert [Reader(table, queue=queue).leased for queue in [*queues, QUEUE]] == [
        [v] for v in values
    ]


def channel(table, count):
    epoch = table.open_channel(QUEUE)
    return [Value(table) for _ in range(count)], lambda: close(table, epoch)


def close(table, epoch):
    table.close_channel(end := HeldValue(QUEUE, None, None), epoch)
    return end


def test_a_channels_end_waits_for_a_receiver_unless_one_has_been_and_gone():
    for for_good in (False, True):
        table = Table()
        (value,), end_it = channel(table, 1)
        reader = Reader(table, window=2)
        table.consume(value)
        table.leave(QUEUE, reader, for_good=for_good)
        successor, end = Reader(table, window=2), end_it()
        assert successor.leased == ([] if for_good else [end])


def test_a_receiver_deserts_only_the_channel_that_it_read():
    table = Table()
    (value,), end_first = channel(table, 1)
    end_first()
    end_of_second = channel(table, 0)[1]()
    reader = Reader(table, window=1)
    table.consume(value)
    table.leave(QUEUE, reader, for_good=True)
    assert Reader(table, window=9).leased == [end_of_second]


def test_a_plain_receive_passes_over_a_channels_end():
    table = Table()
    channel(table, 0)[1]()
    value = Value(table)
    assert Reader(table).leased == list(table) == [value]
