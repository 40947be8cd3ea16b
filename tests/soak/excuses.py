"""The losses, repeats and errors that docs/guarantees.md allows. Each method names the rule."""

import math
import re
from collections import Counter, defaultdict

from tests.soak.faults import FREEZES, STRAINS
from tests.soak.ledger import is_for
from tests.soak.plan import HANG_SECONDS, MEMBERS

ACK_SECONDS = 1.0  # in which an acknowledgement reaches its sender, if no fault is in its way
NEWS_SECONDS = 10.0  # in which a fault is noticed: guarantee 4
DEATHS = "kill", "sigterm"
CAUSES = {  # what an error must say, for a spell to explain it
    "few descriptors": re.compile("file descriptor|open files|ulimit -n"),
    "no threads": re.compile("start (a |new )?thread"),
}


class Excuses:
    def __init__(self, ledger, faults, streams):
        self._ledger, self._streams = ledger, streams
        faults = sorted(faults, key=lambda fault: fault.began)
        self._faults = [fault for fault in faults if fault.kind not in STRAINS]
        self._spells = [fault for fault in faults if fault.kind in CAUSES]
        self._stalls = [fault for fault in faults if fault.kind in ("busy loop", *FREEZES)]
        self._spent = Counter()  # a fault or a notice excuses only so many values
        self._notices = defaultdict(list)
        for error in ledger.events["error"]:
            if error.kind == "NotFoundError" and hasattr(error, "has_out"):
                self._notices[error.stream, error.member].append(error.at)

    def for_loss(self, value, before, after):
        """`before` and `after` are the nearest values of its lane that did arrive, or None."""
        offer = value.offer
        is_had = offer.mode == "lend" and value.outcome == "sent"  # so its sender is done with it
        if not is_had and getattr(offer, "step", None) in self._ledger.aborts:
            return "its step was aborted"
        if not is_had and self._was_told_of_expiry(value, before, after):
            return "its ttl ran out, and recv said so"
        deaths = [each for each in self._faults if each.kind in DEATHS and offer.at < each.struck]
        for fault in deaths:
            if not is_had and self._was_held(value, after, fault):
                if fault.kind == "kill":
                    return "its holder was killed (5)"
                if offer.at + getattr(offer, "ttl", math.inf) < fault.struck:
                    return "its ttl ran out, and its holder closed (5)"
                if self._spend(fault, fault.dropped):
                    return "its holder closed, and logged the drop (5)"
        if any(self._was_being_received(value, before, after, fault) for fault in deaths):
            return "its receiver was killed as recv returned (2)"

    def _was_told_of_expiry(self, value, before, after):
        expired = value.offer.at + getattr(value.offer, "ttl", math.inf)
        earliest = max(expired, before.receipts[0].at if before else 0)
        latest = after.receipts[0].at if after else math.inf
        for fault in self._deaths_of_worker(value.offer.member):  # its notices died with it
            if value.returned < fault.struck:
                latest = min(latest, fault.struck)
        return any(
            earliest < at < latest and self._spend(at, 1)
            for at in self._notices[value.offer.stream, value.to]
        )

    def _deaths_of_worker(self, member):
        for fault in self._faults:
            if fault.kind in DEATHS and fault.member == member and fault.role != "client":
                yield fault

    def _was_held(self, value, after, fault):
        """Values leave in order, so one that a later one has passed was no longer held."""
        if fault.member != value.offer.member or fault.role == "client":
            return False
        if value.to.endswith("*"):  # work passes what a stalled task has taken
            is_fresh = self._is_delayed(value, value.returned, fault.began)
            return is_fresh or self._is_in_front(value) or self._had_a_stalled_task(value, fault)
        return after is None or after.returned > fault.struck

    def _is_in_front(self, value):
        """Whether no more work has passed it than the other tasks can take while one has it."""
        offer = value.offer
        passed = [
            each
            for each in self._ledger.events["got"]
            if each.stream == offer.stream and offer.serial < each.serial < offer.serial + 1000
        ]
        return len(passed) < len(self._streams[offer.stream].receivers)

    def _had_a_stalled_task(self, value, fault):
        """Whether a task was in one `recv` from the send until the fault ended that call."""
        events, first_ends = self._ledger.events, {}
        ends = [each for kind in ("got", "error", "cancelled") for each in events[kind]]
        for end in sorted(ends, key=lambda end: end.at):
            is_of_a_task = end.stream == value.offer.stream and is_for(value.to, end.member)
            if is_of_a_task and end.at > value.returned:
                first_ends.setdefault(end.member, end)
        return any(
            end.event == "error" and fault.began < end.at < fault.struck + NEWS_SECONDS
            for end in first_ends.values()
        )

    def _was_being_received(self, value, before, after, fault):
        """Only the very next value, and one for each kill."""
        if fault.kind != "kill" or not is_for(value.to, fault.member):
            return False
        if value.to.endswith("*"):
            is_next = self._is_delayed(value, value.returned, fault.began)
        else:
            is_next = (before is None or before.receipts[0].at < fault.ended) and (
                after is None or after.receipts[-1].at > fault.began
            )
        # A daemon's client lives on, so it loses nothing that it was not being handed.
        could_lose = fault.role != "daemon" or value.offer.nbytes > 2**16
        return is_next and could_lose and self._spend((fault, value.offer.stream), 1)

    def for_repeat(self, value, first, again):
        for fault in self._faults:
            if not (fault.began < again.at and first.at < fault.ended + ACK_SECONDS):
                continue
            was_unacknowledged = fault.member == first.member and self._is_delayed(
                value, first.at, fault.began
            )
            if fault.kind in DEATHS and was_unacknowledged:
                is_abrupt = fault.kind == "kill" or self._is_obstructed(value, fault.began, fault)
                if is_abrupt and first.at < fault.struck + ACK_SECONDS:
                    return "its receiver died before acknowledging (2)"
            elif fault.kind == "long freeze" and again.member != first.member:
                had_it_waiting = fault.member == again.member and fault.began < first.at
                if was_unacknowledged or (had_it_waiting and again.at < fault.ended + NEWS_SECONDS):
                    return "a task froze with it, and passed for dead (2, 4)"

    def seconds_of_faults(self, members, since, until):
        """For how long, in a span, at least one of some members was in a fault."""
        total = 0
        for fault in self._faults:
            began, ended = max(fault.began, since), min(fault.ended, until)
            if fault.member in members and began < ended:
                total, since = total + ended - began, ended
        return total

    def _is_delayed(self, value, since, until):
        """Whether it can still be unacknowledged: little time has passed, or faults fill it."""
        for fault in self._faults:
            if fault.began < min(since + ACK_SECONDS, until) and _touches(fault, value):
                since = max(since, fault.ended)
        return until < since + ACK_SECONDS

    def _is_obstructed(self, value, moment, but):
        return any(
            fault is not but and _touches(fault, value)
            for fault in self._faults
            if fault.began < but.struck and moment < fault.ended + ACK_SECONDS
        )

    def for_error(self, error):
        kind, stream = error.kind, self._streams[error.stream]
        is_channel, is_receive = stream.kind == "channel", hasattr(error, "has_out")
        aborted = self._ledger.aborts.get(getattr(error, "step", None), math.inf)
        if kind == "DeadlineExceededError" and getattr(error, "timeout", None):
            return "timeout"
        if kind == "InvalidArgumentError" and getattr(error, "has_out", False):
            return "`out` did not fit"
        if kind == "NotFoundError" and (stream.kind == "ttl" or hasattr(error, "version")):
            return "expired or evicted"
        if kind == "AbortedError" and aborted < error.at:
            return "aborted"
        if is_channel and is_receive and kind == "ChannelClosedError":
            return "channel ended"
        if is_channel and kind == "AbortedError" and "left the channel" in error.message:
            return "channel ended"
        if kind == "PeerRestartedError" and error.message.startswith("flush: the daemon"):
            for fault in self._deaths_of_worker(error.member):  # told once, however late
                if fault.began < error.at and self._spend((fault, "flush"), 1):
                    return "a fault at one end"
        if kind in ("UnavailableError", "NeverCameError", "PeerRestartedError"):
            ends = {error.member, *(stream.senders if is_receive else stream.receivers)}
            # This notice waits its turn behind the channel's values.
            delay = HANG_SECONDS if "its sender was lost" in error.message else NEWS_SECONDS
            kinds = DEATHS if kind == "PeerRestartedError" else None
            for fault in self._faults:
                is_recent = fault.began < error.at < fault.ended + delay
                if is_recent and fault.member in ends and fault.kind in (kinds or [fault.kind]):
                    return "a fault at one end"
        if kind in ("ResourceExhaustedError", "UnavailableError", "NeverCameError"):
            return self._for_low_limit(error, stream, is_receive)

    def _for_low_limit(self, error, stream, is_receive):
        ends = {error.member, *(stream.senders if is_receive else stream.receivers)}
        relays = set()
        if stream.kind == "versions":
            relays = {name for name in stream.receivers if MEMBERS[name].has_daemon}
        for spell in self._spells:
            is_involved = spell.member in (ends | relays if spell.role == "daemon" else ends)
            if is_involved and CAUSES[spell.kind].search(error.message):
                heard = spell.ended + ACK_SECONDS
                for stall in self._stalls:  # a caller hears nothing while its loop stands still
                    if stall.member == error.member and stall.began < heard:
                        heard = max(heard, stall.ended + ACK_SECONDS)
                if spell.began < error.at < heard:
                    return f"{spell.kind} at one end, and it said so"

    def _spend(self, what, most):
        self._spent[what] += 1
        return self._spent[what] <= most


def _touches(fault, value):
    return fault.member == value.offer.member or is_for(value.to, fault.member)
