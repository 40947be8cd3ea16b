"""Every combination that the suite knows, and a few that stand for them all."""

import random
from itertools import combinations, product
from typing import NamedTuple

from tensorex.values.payloads import SLICE_BYTES
from tests.faults.phases import PHASES
from tests.harness import BULK

# kill: the successor starts once the loss has been noticed. restart: it starts at once.
# freeze: the victim thaws once it has been given up. replace: it thaws beside its successor.
FAULTS = ("kill", "restart", "freeze", "replace")
REPLACEABLE = ("sender", "receiver", "receiving_client")
# keyed: a copy, into new memory. lent: a `lend`, into `out`.
KINDS = ("keyed", "lent", "channel", "fetch")
TRANSPORTS = ("shm", "cma", "tcp", "grpc", "cuda_ipc")


class Case(NamedTuple):
    fault: str
    role: str
    phase: str
    kind: str
    transport: str

    def __str__(self):
        return "-".join(self)

    @property
    def freezes(self):
        return self.fault in ("freeze", "replace")

    @property
    def through_daemons(self):
        return self.role not in ("sender", "receiver")

    @property
    def hits_client(self):
        return self.role.endswith("client")

    @property
    def hits_source(self):
        return self.role.startswith("send")

    @property
    def hits_destination(self):
        return self.role in ("receiver", "receiving_client")

    @property
    def nbytes(self):
        """A size that takes the path on which the phase lies."""
        if self.phase == "overlapped":
            return 2 * SLICE_BYTES + BULK
        on_channel = self.kind == "channel"
        if self.phase == "pushed":
            return 1 << (18 if on_channel and self.transport in ("shm", "tcp", "rdma") else 10)
        # RDMA's wire pushes up to 16 MiB, of a channel's values and of a client's sends.
        is_pushed = on_channel or self.role == "sending_client" or self.phase.startswith("intake")
        return BULK + (14 << 20 if is_pushed and self.transport == "rdma" else 0)


def _is_possible(case):
    is_unsliced = case.kind == "fetch" or case.transport in ("shm", "cuda_ipc")
    if case.phase == "overlapped" and is_unsliced:
        return False  # these travel in chunks, are handed over, or are copied whole on a GPU
    return case.fault != "replace" or (case.role in REPLACEABLE and case.phase != "connecting")


def every_case(transports):
    everything = (
        Case(fault, role, phase, kind, transport)
        for role, phases in PHASES.items()
        for fault, phase, kind, transport in product(FAULTS, phases, KINDS, transports)
    )
    return list(filter(_is_possible, everything))


def covering(cases):
    """Some that have every (fault, role, phase), and every pair of any two fields."""

    def features(case):
        return {case[:3], *combinations(enumerate(case), 2)}

    left = {case: features(case) for case in random.Random(0).sample(cases, len(cases))}
    chosen = []
    while left:
        chosen.append(best := max(left, key=lambda case: len(left[case])))
        covered = left[best]
        left = {case: rest for case, its in left.items() if (rest := its - covered)}
    return sorted(chosen)
