"""Whether the memory that the kernel has allocated obeys the formula of guarantee 6.

A member is judged together with its client, since the results of one lie in the slabs of the other.
"""

import os
import time
from bisect import bisect
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import accumulate

from tensorex.quantities import parse_size
from tests.soak import resources
from tests.soak.plan import MEMBERS, SETTINGS
from tests.soak.values import MIB, SIZES

MEMORY = parse_size("memory", SETTINGS["memory"])
DROPPED_SECONDS = 7  # for which a dropped result still counts
# In place of 512 MiB: an interpreter with its imports, and the staging that this traffic touches.
# It also covers the 5 KiB for each buffered value, of which the soak has a few thousand at most.
PROCESS_BYTES = 64 * MIB
BANK_BYTES = max(SIZES) + MIB  # the random bytes from which a program fills its values
RECEIVING_BYTES = max(SIZES)  # what is on its way has no size in the journal yet
# In place of 40 MiB: what may be pushed ahead to one receiver. Rings are filled from the bottom.
CONNECTION_BYTES = 8 * MIB
# In place of 4 GiB: a client here never needs more than its daemon's `memory` at once.
IDLE_BYTES = MEMORY


def measure(pids_by_member):
    """Bytes by the members that share them, whose names are joined with spaces."""
    at, nbytes, memfds, sharers = time.monotonic(), Counter(), {}, defaultdict(set)
    for member, pids in pids_by_member.items():
        for pid in pids:
            with suppress(OSError, KeyError):  # it has just died
                nbytes[member] += int(resources.measure(pid)["private MiB"] * MIB)
                for memfd in _memfds(pid):
                    memfds[memfd.st_ino] = 512 * memfd.st_blocks
                    sharers[memfd.st_ino].add(member)
    for inode, members in sharers.items():
        nbytes[" ".join(sorted(members))] += memfds[inode]
    return at, dict(nbytes)


def _memfds(pid):
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with suppress(FileNotFoundError):
            if os.readlink(path := f"/proc/{pid}/fd/{fd}").startswith("/memfd:tensorex"):
                yield os.stat(path)


def allowance(member):
    """The formula, less the results that are held."""
    connections = len(MEMBERS) - 1 + member.has_daemon
    worker = 2 * MEMORY + PROCESS_BYTES + connections * CONNECTION_BYTES
    client = PROCESS_BYTES + IDLE_BYTES if member.has_daemon else 0
    return worker + client + BANK_BYTES + RECEIVING_BYTES


class _Holdings:
    """What one program held, by the ticks of its keeper."""

    def __init__(self, ticks):
        self._ticks, self._times = ticks, [tick.at for tick in ticks]
        self._dropped = [0, *accumulate(tick.dropped for tick in ticks)]

    def at(self, moment):
        """The moment lies between two ticks, so all that was held between those counts."""
        after = bisect(self._times, moment)
        held = max(tick.held for tick in self._ticks[max(after - 1, 0) : after + 1])
        first = bisect(self._times, moment - DROPPED_SECONDS)
        return held + self._dropped[min(after + 1, len(self._ticks))] - self._dropped[first]


def fullest(samples, records):
    """For each group of members: the moment nearest its bound, as (resident, bound, moment).

    The kernel does not say whose a shared memfd is. But it is one of its sharers', so the memfds
    that only a group has must fit in the sum of that group's bounds.
    """
    ticks = defaultdict(list)
    for record in sorted((r for r in records if r.event == "held"), key=lambda r: r.at):
        ticks[record.member, record.stream].append(record)
    programs = [(member, _Holdings(each)) for (member, _), each in ticks.items()]
    allowances, worst = {name: allowance(member) for name, member in MEMBERS.items()}, {}
    for at, nbytes in samples:
        bounds = dict(allowances)
        for member, holdings in programs:
            bounds[member] += holdings.at(at)
        parts = [(set(names.split()), size) for names, size in nbytes.items()]
        for group in {*nbytes, " ".join(sorted(MEMBERS))}:
            members = set(group.split())
            resident = sum(size for sharers, size in parts if sharers <= members)
            bound = sum(bounds[member] for member in members)
            if group not in worst or resident / bound > worst[group][0] / worst[group][1]:
                worst[group] = resident, bound, at
    return worst


def excesses(worst):
    return [
        f"memory: {group} had {resident >> 20} MiB at {at:.3f}, and the bound was {bound >> 20}"
        for group, (resident, bound, at) in worst.items()
        if resident > bound
    ]
