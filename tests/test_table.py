"""The rendezvous table, with no I/O."""

import pytest

from tensorex import rendezvous
from tensorex.errors import AbortedError, LeaseLostError, NotFoundError
from tensorex.rendezvous import Table

SLOT = (1, "a", "b", "x", 0, 0)


def lease_from(table, slot=SLOT):
    leases = []
    table.wait(slot, lambda lease: leases.append(lease))
    return leases


def test_a_released_value_is_not_overtaken():
    table, ends = Table(), []
    table.put(SLOT, "first", ends.append)
    table.put(SLOT, "second", ends.append)
    one, two, three = (lease_from(table) for _ in range(3))
    assert (len(one), two, table.leases) == (1, [], 1)
    table.release(one[0])
    assert two[0].entry.value == "first"
    table.acknowledge(two[0].entry.sequence)
    assert (three[0].entry.value, ends) == ("second", [None])


def test_an_acknowledgement_may_come_late_and_twice():
    table, ends = Table(), []
    entry = table.put(SLOT, "value", ends.append)
    table.release(lease_from(table)[0])
    (second,) = lease_from(table)
    table.acknowledge(entry.sequence)
    table.acknowledge(entry.sequence)
    with pytest.raises(LeaseLostError):
        second.claim()
    assert (ends, table.leases, list(table)) == ([None], 0, [])


def test_a_value_that_is_being_read_expires_only_if_the_read_fails():
    table, ends = Table(), []
    entry = table.put(SLOT, "value", ends.append)
    (lease,) = lease_from(table)
    table.expire(entry)
    lease.claim()
    table.release(lease)
    assert [type(end) for end in ends] == [NotFoundError]
    assert lease_from(table)[0].entry.value is None


def test_dropping_a_step_spares_the_others():
    table, ends = Table(), []
    table.put(SLOT, "doomed", ends.append)
    table.put((2, *SLOT[1:]), "spared", ends.append)
    (lease,) = lease_from(table)
    table.drop_step(1, AbortedError("why"))
    with pytest.raises(AbortedError, match="why"):
        lease.claim()
    assert [entry.value for entry in table] == ["spared"]


def test_notices_of_expiry_are_bounded(monkeypatch):
    monkeypatch.setattr(rendezvous, "MAX_NOTICES", 3)
    table = Table()
    for index in range(10):
        table.expire(table.put((index, *SLOT[1:]), "value", lambda _: None))
    assert [entry.slot[0] for entry in table] == [7, 8, 9]
