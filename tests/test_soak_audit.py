"""The soak's auditor passes a clean history, and catches each kind of fault in one."""

import random
from types import SimpleNamespace

import pytest

from tests.soak import resources, values
from tests.soak.audit import Audit
from tests.soak.faults import Fault, dropped_in
from tests.soak.plan import HANG_SECONDS, Stream

STREAM = Stream("keyed", "x", ("a",), ("b",))


def record(event, member, at, **details):
    return SimpleNamespace(event=event, stream="x", member=member, at=at, **details)


def sent(serial, at, outcome="sent", mode="copy", **options):
    details = {"checksum": serial, "nbytes": 8, "to": ["b"], "mode": mode} | options
    return [
        record("offer", "a", at, serial=serial, **details),
        record("outcome", "a", at + 0.01, serial=serial, outcome=outcome),
    ]


def got(serial, at, checksum=None, **learnt):
    return [
        record("got", "b", at, serial=serial, **learnt),
        record("checked", "b", at, serial=serial, checksum=checksum or serial),
    ]


def failed(kind, at):
    return [record("error", "b", at, kind=kind, has_out=False, message="")]


def death(member, at, kind="kill", role="worker", dropped=0):
    return Fault(kind, member, role, at, at + 0.1, at + 1, dropped)


def verdict(history, *faults, stream=STREAM):
    """The kinds of violation in a history that ends with a value that arrives."""
    audit = Audit([*history, *sent(99, 100), *got(99, 101)], faults, [stream], calm=90)
    return [violation.partition(":")[0] for violation in audit.violations]


TWO = sent(1, 1) + sent(2, 2)


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        (TWO + got(1, 3) + got(2, 4), []),
        (TWO + got(1, 3) + got(2, 4, checksum=7), ["wrong"]),
        (TWO + got(1, 3) + got(2, 4) + got(3, 5), ["wrong"]),
        (sent(1, 1) + got(1, 3, source="c"), ["wrong"]),
        (sent(1, 1, "withdrawn") + got(1, 3), ["wrong"]),
        (sent(1, 1, "in doubt") + sent(2, 2, "in doubt") + got(2, 3), []),
        ([record("changed", "b", 1)], ["wrong"]),
        (TWO + got(2, 4), ["lost"]),
        (TWO + got(1, 3) + got(2, 4) + got(2, 5), ["repeated"]),
        (TWO + got(2, 3) + got(1, 4), ["out of order"]),
        (failed("UnavailableError", 1), ["call failed"]),
        (sent(1, -HANG_SECONDS) + got(1, -HANG_SECONDS), ["hang"]),
    ],
)
def test_without_faults_nothing_is_excused(history, expected):
    assert verdict(history) == expected


def test_a_stream_must_flow_again_after_the_faults():
    (violation,) = Audit(sent(1, 1) + got(1, 11), [], [STREAM], calm=10).violations
    assert violation.startswith("hang")


def test_a_kill_excuses_only_what_the_worker_still_held():
    assert verdict(TWO, death("a", 5)) == []
    assert verdict(TWO + got(2, 3), death("a", 5)) == ["lost"]
    assert verdict(sent(1, 10), death("a", 5)) == ["lost"]
    assert verdict(sent(1, 1), death("a", 5, role="client")) == ["lost"]
    assert verdict(sent(1, 1, mode="lend"), death("a", 5)) == ["lost"]
    assert verdict(sent(1, 1), death("c", 5), death("a", 5, "long freeze")) == ["lost"]


def test_a_clean_exit_excuses_only_as_many_as_it_logged():
    log = "dropping 'x' for b (step None, 8 B), undelivered\ndropping 2 more undelivered values"
    assert dropped_in(log) == 3
    assert verdict(TWO, death("a", 5, "sigterm", dropped=2)) == []
    assert verdict(TWO, death("a", 5, "sigterm", dropped=1)) == ["lost"]


def test_a_receivers_kill_excuses_one_loss_and_the_repeat_of_what_it_had_just_got():
    assert verdict(TWO + got(2, 7), death("b", 5)) == []
    assert verdict(TWO, death("b", 5)) == ["lost"]
    assert verdict(TWO + got(2, 3), death("b", 5)) == ["lost"]
    assert verdict(sent(1, 1) + got(1, 4.9) + got(1, 7), death("b", 5)) == []
    assert verdict(sent(1, 1) + got(1, 2) + got(1, 7), death("b", 5)) == ["repeated"]
    assert verdict(sent(1, 1) + got(1, 4.9) + got(1, 7), death("b", 5, "data cut")) == ["repeated"]


def test_each_expired_value_needs_a_notice_of_its_own():
    stream, short = Stream("ttl", "x", ("a",), ("b",)), sent(1, 1, ttl=1) + sent(2, 1.1, ttl=1)
    told = failed("NotFoundError", 3)
    assert verdict(short + told + failed("NotFoundError", 4), stream=stream) == []
    assert verdict(short + told, stream=stream) == ["lost"]
    assert verdict(sent(1, 1, ttl=5) + told, stream=stream) == ["lost"]


def test_an_abort_excuses_only_its_own_step():
    abort = record("abort", "a", 3, step=1)
    assert verdict([*sent(1, 1, step=1), *sent(2, 2, step=2), abort]) == ["lost"]


@pytest.mark.parametrize("name", resources.ALLOWANCES)
def test_steady_growth_is_a_leak_and_warming_up_and_spikes_are_not(name):
    level, allowance = dict.fromkeys(resources.ALLOWANCES, 50), resources.ALLOWANCES[name]
    spiky = [level | {name: 0 if at < 20 else 5000 if at % 9 == 0 else 500} for at in range(100)]
    growing = [level | {name: 50 + at * allowance / 40} for at in range(100)]
    (leak,) = resources.leaks({"spiky": spiky, "growing": growing})
    assert f"{name} of growing" in leak


def test_the_checksum_sees_one_wrong_byte_in_any_kind_of_value():
    for serial in range(1, 150, values.RUN):
        value = values.blank("x", serial)
        values.fill(value, serial, random.Random(serial))
        assert values.serial_of(value) == serial
        before, last = values.checksum(value), values.tensors(value)[-1]
        if last.size:
            last.reshape(-1).view("u1")[-1] ^= 1
            assert values.checksum(value) != before


def test_work_may_reach_two_tasks_only_if_one_froze_with_it():
    def repeats(*faults):
        history = [*sent(1, 1, to=["b:*"]), *got(1, 8), *got(1, 12)]
        for each in history[2:]:
            each.member = "b:1" if each.at == 8 else "b:2"
        audit = Audit(history, faults, [Stream("work", "x", ("a",), ("b:1", "b:2"))], calm=0)
        return [violation.partition(":")[0] for violation in audit.violations]

    assert repeats(Fault("long freeze", "b:2", "worker", 1, ended=11)) == []
    assert repeats(Fault("short freeze", "b:2", "worker", 7, ended=9)) == ["repeated"]
    assert repeats(Fault("long freeze", "b:3", "worker", 1, ended=11)) == ["repeated"]


def test_only_a_fault_at_one_of_its_ends_explains_a_silence():
    early = sent(1, -HANG_SECONDS) + got(1, -HANG_SECONDS)
    assert verdict(early, Fault("long freeze", "b", "worker", -100, ended=50)) == []
    assert verdict(early, Fault("long freeze", "c", "worker", -100, ended=50)) == ["hang"]
