"""One case from start to end: a transfer, a fault in the middle of it, and the recovery.

Value 0 crosses in good health, value 1 is interrupted, and later ones follow the recovery.
"""

import asyncio
import re
import signal
import time
import traceback
from typing import NamedTuple

import tensorex as tx
from tests import harness
from tests.faults.actor import NAME
from tests.faults.cast import Cast
from tests.faults.phases import PHASES
from tests.faults.rules import bound, errors_for, times_received
from tests.faults.surroundings import (
    Bystanders,
    has_dropped_watches,
    has_value,
    has_waiter,
    start_watches,
)

# Two come only before a first value, and the third's values are too large to send one more.
COLD = ("trial", "requested", "overlapped")
# Far quicker than Python starts. A survivor can date a restart only to within one greeting, and
# gives the successor any call that may be younger than it.
START_SECONDS = 0.15


def is_settled(stats):
    return not stats.leases and NAME not in [each.key.name for each in stats.values]


class Scenario:
    def __init__(self, case, cast, cores):
        self.case, self.cast, self._cores = case, cast, cores
        self.victim, self.signal = cast.roles[case.role], signal.SIGKILL
        if case.freezes:
            self.signal = signal.SIGSTOP
        self.successor = None if case.fault == "freeze" else cast.fork(case.role)
        self.received, self.delays, self.watches = [], [], {}
        self.receiving = None  # the receive that is under way
        self.excused = None  # a thawed victim's, which carries on only if it redials in time

    def run(self):
        if self.case.phase == "connecting":
            self.interrupt_connecting()
        else:
            self.interrupt_transfer()
        self.finish()

    def interrupt_connecting(self):
        """Nobody has met the victim, so every call waits for it as for one that is not yet up."""
        cast, victim = self.cast, self.victim
        victim.do("arm", self.signal)
        openings = [cast.open(each) for each in cast.roles.values() if each is not victim]
        sending = None if cast.sender is victim else self.send(1)
        receiving = None if cast.receiver is victim else self.receive()
        opening = cast.open(victim)
        victim.strike.result()
        victim.wait_until_stopped_by(self.signal)
        if self.case.fault != "restart":
            with self._cores.lent_out():
                time.sleep(bound(self.case))  # for a call to fail in, if it is wrongly going to
        for each in [*openings, self.recover() or opening]:
            each.result()
        sending, receiving = sending or self.send(1), receiving or self.receive()
        self.received.append(receiving.result())
        sending.result()
        assert self.received == [1], f"the values came as {self.received}"

    def interrupt_transfer(self):
        case, cast = self.case, self.cast
        for opening in [cast.open(each) for each in cast.roles.values()]:
            opening.result()
        if case.phase not in COLD:
            self.transfer(0)
            for worker in (cast.a, cast.b):
                worker.do("until", is_settled)
        self.watches, bystanders = start_watches(cast), Bystanders(case, cast)
        self.strike()
        if case.fault == "restart":
            time.sleep(START_SECONDS * harness.SLOW)
            self.recover()
        bystanders.exchange("during")
        with self._cores.lent_out():
            self.check_survivors()
        bystanders.exchange("after")
        if case.fault != "restart":
            self.recover()
        self.check_delivery()

    def send(self, number):
        return self.cast.sender.start("send", number, self.case.nbytes)

    def receive(self):
        newest = max(self.received, default=None)
        return self.cast.receiver.start("receive", newest, self.case.nbytes)

    def transfer(self, number):
        sending = self.send(number)
        self.receive_up_to(number)
        sending.result()

    def receive_up_to(self, number):
        while number not in self.received:
            receiving, self.receiving = self.receiving or self.receive(), None
            if (
                receiving is not self.excused
                or type(receiving.outcome()) is not tx.UnavailableError
            ):
                self.received.append(receiving.result())

    def strike(self):
        case, cast, victim = self.case, self.cast, self.victim
        witness = cast.roles.get(PHASES[case.role][case.phase].witness, victim)
        witness.do("arm", self.signal if witness is victim else None)
        if case.phase == "requested":
            self.sending = self.send(1)
            cast.a.do("until", has_value, NAME)
            self.receiving = self.receive()
        else:
            self.receiving = self.receive()
            cast.receiver.do("until", has_waiter, NAME)
            cast.a.do("until", has_waiter, NAME)
            self.sending = self.send(1)
        self.struck = witness.strike.ended
        if witness is not victim:
            self.struck = time.monotonic()
            victim.start("signal", self.signal)
        victim.wait_until_stopped_by(self.signal)
        witness.released.set()
        if case.hits_client:
            daemon, name = (cast.a, "a") if case.hits_source else (cast.b, "b")
            self.forgetting = daemon.start("until", has_dropped_watches, name)
        self.calls = {cast.sender: self.sending, cast.receiver: self.receiving}

    def recover(self):
        if self.successor is None:
            return self.victim.thaw()
        self.cast.roles[self.case.role] = self.successor
        self.opening = self.cast.open(self.successor, elsewhere=self.case.freezes)
        return self.opening

    def check_in_time(self, order):
        self.delays.append(delay := order.ended - self.struck)
        assert 0 < delay < bound(self.case), f"{order} ended {delay:.2f} s after the fault"

    def check_fails(self, order):
        outcome = order.outcome()
        assert type(outcome) in errors_for(self.case), f"{order} ended with {outcome!r}"
        self.check_in_time(order)

    def check_survivors(self):
        case, survivors = self.case, [each for each in self.calls if each is not self.victim]
        # A client's worker outlives it, so the other end's calls carry on, but for a channel's.
        is_crash = case.hits_source and case.kind == "channel"
        if not case.hits_destination and (is_crash or not case.hits_client):
            self.check_receiver()
        if case.hits_client:
            self.forgetting.result()
            return self.check_in_time(self.forgetting)
        for caller in survivors:
            for watch in self.watches.pop(caller):
                self.check_fails(watch)
            if isinstance(self.calls[caller].outcome(), BaseException):
                self.check_fails(self.calls[caller])

    def check_receiver(self):
        receiving, self.receiving = self.receiving, None
        if isinstance(receiving.outcome(), BaseException):
            return self.check_fails(receiving)
        self.received.append(receiving.result())
        if self.case.kind == "channel":  # the value got through, and the crash comes next
            self.check_fails(self.receive())

    def check_delivery(self):
        case = self.case
        if self.successor is not None:
            self.opening.result()
        if case.hits_destination:
            self.excused = self.receiving = None if self.successor else self.receiving
        if case.role == "receiving_client" and case.kind == "lent":
            self.receive_up_to(1)  # the `lend` has waited for it
        self.receiving = self.receiving or self.receive()
        is_unheard = self.successor is not None and self.calls.get(self.victim) is self.sending
        sent = None if is_unheard else self.sending.outcome()
        allowed = times_received(case, sent)
        if allowed == {1}:
            self.receive_up_to(1)
        self.transfer(2)
        assert self.received.count(1) in allowed, f"{self.received}, after a send of {sent!r}"
        if case.fault == "replace":
            self.thaw_beside_successor()
        assert self.received == sorted(set(self.received)), f"the values came as {self.received}"

    def thaw_beside_successor(self):
        case, victim, call = self.case, self.victim, self.calls[self.victim]
        victim.thaw()
        if case.hits_client:
            victim.do("carried")  # so it has reached its daemon again
        outcome = call.cancel() if case.hits_client else call.outcome()
        if not isinstance(outcome, tx.TensorexError | asyncio.CancelledError):
            call.result()
            if not case.hits_source and case.kind != "fetch" and 1 in self.received:
                assert case.phase in ("claimed", "pushed"), (
                    "both it and its successor got the value"
                )
        victim.do("overwrite_results")
        if case.hits_client:
            victim.do("close")
        self.transfer(3)

    def finish(self):
        case, cast = self.case, self.cast
        for caller, watches in self.watches.items():
            if caller in cast.roles.values():
                for watch in watches:
                    outcome = watch.cancel()
                    is_cancelled = isinstance(outcome, asyncio.CancelledError)
                    assert is_cancelled or caller is self.victim, f"{watch} ended with {outcome!r}"
        if case.kind == "channel":
            cast.sender.do("leave_channel")
            end = self.receive().outcome()
            assert isinstance(end, tx.ChannelClosedError), repr(end)
            cast.receiver.do("leave_channel")
        elif case.kind == "fetch":
            cast.sender.do("call", "unpublish", {"name": NAME})
        if case.phase != "pushed":
            # A daemon keeps chunks of versions on the host.
            staged = case.transport == "cuda_ipc" and case.kind == "fetch" and case.through_daemons
            carried = cast.b.do("carried")
            assert carried.get("shm" if staged else case.transport, 0) >= case.nbytes, carried
        for command in ("holds_nothing", "check_results"):
            for order in [each.start(command) for each in cast.roles.values()]:
                order.result()
        assert not re.search("Traceback| ERROR |Warning:", cast.logs()), "a log tells of an error"


class Outcome(NamedTuple):
    delays: list[float]  # how long the survivors took to notice
    failure: str | None


def play(case, cores):
    with cores, Cast(case) as cast:
        scenario = Scenario(case, cast, cores)
        try:
            scenario.run()
        except Exception:
            return Outcome(scenario.delays, traceback.format_exc() + cast.logs())
        return Outcome(scenario.delays, None)
