"""The journals, joined into the history of each value."""

import math
from collections import defaultdict
from dataclasses import dataclass, field


@dataclass(eq=False)
class Value:
    """One value's way to one destination: a member, or a wildcard."""

    offer: object
    to: str
    outcome: str = "unfinished"  # its caller died in the call
    returned: float = math.inf
    receipts: list = field(default_factory=list)

    def __str__(self):
        offer = self.offer
        return (
            f"{offer.stream} #{offer.serial} from {offer.member} to {self.to} "
            f"({offer.mode}, {offer.nbytes} bytes, at {offer.at:.3f})"
        )


class Ledger:
    def __init__(self, records):
        self.events = defaultdict(list)
        for record in sorted(records, key=lambda record: record.at):
            self.events[record.event].append(record)
        self.lanes = defaultdict(list)  # by stream, sender and destination, in the order of sending
        self._values = defaultdict(list)
        for offer in self.events["offer"]:
            for to in offer.to:
                self.lanes[offer.stream, offer.member, to].append(value := Value(offer, to))
                self._values[offer.stream, offer.serial].append(value)
        for record in self.events["outcome"]:
            for value in self._values[record.stream, record.serial]:
                value.outcome, value.returned = record.outcome, record.at
        self.strays = []
        self.paths = defaultdict(list)  # by stream, sender and receiver: when each left and came
        for receipt in self.events["got"]:
            if value := self.value_of(receipt):
                value.receipts.append(receipt)
                path = receipt.stream, value.offer.member, receipt.member
                self.paths[path].append((value.offer.at, receipt.at))
            else:
                self.strays.append(receipt)
        self.aborts = {}  # when each step first was
        for record in self.events["abort"]:
            self.aborts.setdefault(record.step, record.at)

    def silent_since(self, moment, streams):
        """The paths on which nothing has arrived that was sent after a moment."""
        paths = [
            (each.name, s, r) for each in streams for s in each.senders for r in each.receivers
        ]
        return [path for path in paths if all(left < moment for left, _ in self.paths[path])]

    def value_of(self, record):
        for value in self._values.get((record.stream, record.serial), ()):
            if is_for(value.to, record.member):
                return value


def is_for(to, member):
    return to == member or (to.endswith("*") and member.startswith(to[:-1]))
