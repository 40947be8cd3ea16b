"""The soak's auditor passes a clean history, and catches each kind of fault in one."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from tests.harness import Program
from tests.soak import journal, resident, resources, values
from tests.soak.audit import Audit
from tests.soak.faults import STRAINS, Fault, dropped_in
from tests.soak.keeper import Keeper
from tests.soak.plan import HANG_SECONDS, MEMBERS, Stream
from tests.soak.values import MIB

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


def spell(kind, member="a", role="worker"):
    return Fault(kind, member, role, 10, ended=15)


def refused(message, at=12, kind="ResourceExhaustedError"):
    return [record("error", "b", at, kind=kind, has_out=False, message=message)]


@pytest.mark.parametrize(
    ("kind", "cause", "other_cause"),
    [
        ("few descriptors", "Too many open files", "cannot start a thread"),
        ("no threads", "cannot start a thread", "Too many open files"),
    ],
)
def test_a_spell_excuses_only_errors_that_name_it_at_its_time_and_place(kind, cause, other_cause):
    assert verdict(refused(cause), spell(kind)) == []
    assert verdict(refused(cause), spell(kind, "b")) == []
    assert verdict(refused(cause), spell(kind, "c")) == ["call failed"]
    for error in [
        refused(other_cause),
        refused("the connection broke", kind="UnavailableError"),
        refused(cause, kind="TensorexError"),
        refused(cause, kind="DeadlineExceededError"),
        refused(cause, at=9),
        refused(cause, at=17),
    ]:
        assert verdict(error, spell(kind)) == ["call failed"]


def test_only_a_caller_that_stood_still_hears_of_a_spell_late():
    late, low = refused("cannot start a thread", at=18.5), spell("no threads")
    assert verdict(late, low, Fault("busy loop", "b", "worker", 14, ended=18)) == []
    assert verdict(late, low, Fault("busy loop", "c", "worker", 14, ended=18)) == ["call failed"]
    assert verdict(late, low, Fault("busy loop", "b", "worker", 17, ended=18)) == ["call failed"]


@pytest.mark.parametrize("kind", STRAINS)
@pytest.mark.parametrize("member", "ab")
def test_a_busy_loop_or_a_spell_excuses_no_death_loss_repeat_or_silence(kind, member):
    strain = Fault(kind, member, "worker", -100, ended=50)
    assert verdict(failed("UnavailableError", 1), strain) == ["call failed"]
    assert verdict(TWO + got(2, 4), strain) == ["lost"]
    assert verdict(sent(1, 1) + got(1, 2) + got(1, 3), strain) == ["repeated"]
    assert verdict(sent(1, 1) + got(1, 2, checksum=7), strain) == ["wrong"]
    assert verdict(sent(1, -HANG_SECONDS) + got(1, -HANG_SECONDS), strain) == ["hang"]


def test_a_spell_really_refuses_descriptors_and_threads():
    source = """
        import threading
        from tests.soak import limits

        def fails(action, *arguments):
            try:
                action(*arguments)
            except (OSError, RuntimeError):
                return True
            return False

        limits.limit_descriptors(1)
        limits.limit_threads()
        print(fails(os.dup, 0), fails(os.dup, 0), fails(threading.Thread().start))
        limits.lift()
        print(fails(os.dup, 0), fails(threading.Thread().start))
    """
    with Program(source) as program:
        assert [program.read_line(), program.read_line()] == ["False True True", "False False"]


def test_a_forked_child_must_end_well():
    assert verdict([record("forked", "b", 1, status=0)]) == []
    assert verdict([record("forked", "b", 1, status=-11)]) == ["fork"]


ALWAYS = SimpleNamespace(random=lambda: 0, uniform=lambda least, most: most)
ONLY_A_LEAF = SimpleNamespace(random=lambda: 0.3, uniform=lambda least, most: most)


@pytest.mark.parametrize(("dice", "held"), [(ALWAYS, 4 * MIB + 8), (ONLY_A_LEAF, 8)])
@pytest.mark.parametrize("is_written", [False, True])
def test_what_is_kept_is_counted_and_checked_when_it_is_dropped(tmp_path, dice, held, is_written):
    keeper = Keeper(journal.Journal(path := tmp_path / "journal", "b"), "actor")
    value = {"leaves": [np.zeros(4 * MIB, "u1"), np.zeros(8, "u1")]}
    keeper.keep("x", value, dice)
    keeper.keep_error("x", ValueError(), 100, ALWAYS)
    keeper.tick(0)
    value["leaves"][1][3] = is_written
    keeper.drop_all()
    ticks = [(tick.held, tick.dropped) for tick in journal.read(path, "held")]
    assert ticks == [(held + 100, 0), (0, held + 100)]
    assert verdict(list(journal.read(path))) == ["wrong"] * is_written


@pytest.mark.parametrize(
    ("flags", "seen_by"), [("MAP_PRIVATE", set()), ("MAP_SHARED", {"a forked child", "the parent"})]
)
def test_both_sides_of_a_fork_notice_memory_that_they_share(tmp_path, flags, seen_by):
    source = """
        import mmap, random
        from tests.soak import forks, journal, keeper

        async def main():
            kept = keeper.Keeper(journal.Journal(argv[0], "b"), "actor")
            result = np.frombuffer(mmap.mmap(-1, 4096, getattr(mmap, argv[1])), "u1")
            kept.keep("x", result, random.Random(0))
            child = asyncio.create_task(forks.fork(kept, 1))
            await asyncio.sleep(0)
            result[1] = 1
            assert await child == 0
            result[1] = 0
            kept.check(seen_by="the parent")
            print("done")

        asyncio.run(main())
    """
    with Program(source, path := tmp_path / "journal", flags) as program:
        assert program.read_line() == "done"
    assert {each.seen_by for each in journal.read(path, "changed")} == seen_by


ONE, OTHER = "left:1", "right:1"
ALLOWED = resident.allowance(MEMBERS[ONE])


def too_full(nbytes, at=20, ticks=()):
    """The groups that break the formula."""
    records = [record("held", ONE, t, held=held, dropped=dropped) for t, held, dropped in ticks]
    excesses = resident.excesses(resident.fullest([(at, nbytes)], records))
    return [each.removeprefix("memory: ").partition(" had ")[0] for each in excesses]


def test_a_result_counts_while_it_is_held_and_for_seven_seconds_more():
    ticks = [(t, 100 * (5 <= t < 20), 100 * (t == 20)) for t in range(40)]
    for at, held in [(2.5, 0), (10.5, 100), (26.5, 100), (27.5, 0)]:
        assert too_full({ONE: ALLOWED + held}, at, ticks) == []
        assert too_full({ONE: ALLOWED + held + 1}, at, ticks) == [ONE]
    assert too_full({OTHER: ALLOWED + 1}, 10.5, ticks) == [OTHER]


def test_shared_memory_must_fit_in_the_bounds_of_those_that_share_it():
    both = f"{ONE} {OTHER}"
    assert too_full({ONE: ALLOWED, OTHER: 1, both: ALLOWED - 1}) == []
    assert too_full({ONE: ALLOWED, OTHER: 1, both: ALLOWED}) == [both]


def test_the_kernels_figures_count_the_touched_pages_of_each_memfd_once():
    source = """
        from tensorex.memory.slabs import new_memfd
        print()
        input()
        os.pwrite(os.dup(new_memfd(2**30)), bytes(32 * 2**20), 0)
        private = np.ones(16 * 2**20, "u1")
        print()
        input()
    """
    with Program(source) as program:
        pids = [program.popen.pid]
        program.read_line()
        _, before = resident.measure({ONE: pids})
        program.tell()
        program.read_line()
        _, after = resident.measure({ONE: pids, OTHER: pids})
    assert after[f"{ONE} {OTHER}"] == 32 * MIB
    assert after[ONE] - before[ONE] == pytest.approx(16 * MIB, abs=4 * MIB)
