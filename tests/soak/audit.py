"""Accounts for every value in the journals."""

from collections import Counter
from itertools import pairwise

from tests.soak.excuses import Excuses
from tests.soak.ledger import Ledger
from tests.soak.plan import HANG_SECONDS


class Audit:
    def __init__(self, records, faults, streams, calm):
        """`calm` is when the last fault was over."""
        self.violations, self.counts = [], Counter()
        self._streams = {stream.name: stream for stream in streams}
        self._ledger = ledger = Ledger(records)
        self._excuses = Excuses(ledger, faults, self._streams)
        self._check_contents()
        self._check_calls()
        self._check_programs()
        self._check_progress(calm)
        for (name, _, _), lane in ledger.lanes.items():
            kind = self._streams[name].kind
            self.counts[f"received: {kind}"] += sum(len(value.receipts) for value in lane)
            if kind != "versions":  # a fetch consumes nothing, and may skip
                self._check_once(lane)
            if kind not in ("versions", "work"):  # work that a task gives back has been passed
                self._check_order(lane)

    def _judge(self, what, excuse, details):
        if excuse is None:
            self.violations.append(f"{what}: {details}")
        else:
            self.counts[f"{what}: {excuse}"] += 1

    def _check_contents(self):
        ledger, wrong = self._ledger, self.violations.append
        for receipt in ledger.strays:
            wrong(f"wrong: nobody sent {vars(receipt)}")
        for record in ledger.events["changed"]:
            wrong(f"wrong: memory was written after its call had ended: {vars(record)}")
        for record in ledger.events["checked"]:
            if value := ledger.value_of(record):
                self.counts["bytes checked"] += value.offer.nbytes
                if record.checksum != value.offer.checksum:
                    wrong(f"wrong: the checksum of {value} at {record.at:.3f}")
        for receipt in ledger.events["got"]:
            if (value := ledger.value_of(receipt)) is None:
                continue
            offer, said = value.offer, vars(receipt)
            truth = {"source": offer.member, "step": getattr(offer, "step", None)}
            truth |= dict.fromkeys(["fetched", "version"], offer.serial)
            if any(said.get(name, fact) != fact for name, fact in truth.items()):
                wrong(f"wrong: {value} came as {said}")
            if offer.serial <= said.get("after", -1):
                wrong(f"out of order: {value} came as {said}")
            if value.outcome == "withdrawn":
                wrong(f"wrong: {value} was withdrawn, and yet arrived at {receipt.at:.3f}")

    def _check_calls(self):
        events = self._ledger.events
        self.counts["call failed: cancelled"] = len(events["cancelled"])
        for error in events["error"]:
            self._judge("call failed", self._excuses.for_error(error), vars(error))

    def _check_programs(self):
        events = self._ledger.events
        for fork in events["forked"]:
            self.counts["forks"] += 1
            if fork.status:
                self.violations.append(f"fork: the child did not end well: {vars(fork)}")
        self.counts.update(f"visitors: {parting.how}" for parting in events["parted"])
        self.counts["kept for a while: results"] = sum(tick.results for tick in events["held"])
        self.counts["kept for a while: exceptions"] = sum(tick.errors for tick in events["held"])

    def _check_progress(self, calm):
        """Each end makes one call at a time, so any call that hangs silences a path."""
        for path in self._ledger.silent_since(calm, self._streams.values()):
            self.violations.append(f"hang: {path} did not resume after the faults")
        for path, arrivals in self._ledger.paths.items():
            stream = self._streams[path[0]]
            # A send to several waits for them all.
            ends = {*path[1:], *(stream.to if stream.kind != "versions" else ())}
            for (_, earlier), (_, later) in pairwise(arrivals):
                if later - earlier < HANG_SECONDS:
                    continue
                troubled = self._excuses.seconds_of_faults(ends, earlier, later)
                if later - earlier - troubled > HANG_SECONDS:
                    self.violations.append(f"hang: {path}, from {earlier:.3f} to {later:.3f}")

    def _check_once(self, lane):
        before, missing = None, []
        for value in [*lane, None]:
            if value is not None and not value.receipts:
                missing.append(value)
                continue
            for each in missing:
                if each.outcome == "sent":
                    self._judge("lost", self._excuses.for_loss(each, before, value), each)
                else:
                    self.counts[f"not sent: {each.outcome}"] += 1
            before, missing = value, []
            for first, again in pairwise(value.receipts if value else []):
                details = f"{value}: {first.member} at {first.at:.3f}, and at {again.at:.3f}"
                self._judge("repeated", self._excuses.for_repeat(value, first, again), details)

    def _check_order(self, lane):
        for earlier, later in pairwise(value for value in lane if value.receipts):
            if later.receipts[0].at < earlier.receipts[0].at:
                self.violations.append(f"out of order: {later} passed #{earlier.offer.serial}")
