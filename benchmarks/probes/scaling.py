"""How the time of a round grows with ten times the keys, leaves, bytes or peers."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator

from cases import KIB, MIB, Case
from entries import ENTRIES, Entry
from layout import figure
from ranks import Job, run_job
from rounds import time_case

from probes.finding import Finding

MAX_RATIO = 12.0
RUNS = 3
UNIT = "times"
_PEERS = Entry("tensorex, a worker for each tensor", "tensorex_peers")
# The entry, then the sizes of the small round and of the large one.
SCALES = {
    "keys, 1,000 to 10,000": (ENTRIES["tensorex-names"], [4 * KIB] * 1000, [4 * KIB] * 10_000),
    "leaves, 1,000 to 10,000": (ENTRIES["tensorex"], [4 * KIB] * 1000, [4 * KIB] * 10_000),
    # Both are beyond the processor's caches, or the ratio would be that of the caches.
    "bytes, 64 to 640 MiB": (ENTRIES["tensorex"], [64 * MIB], [640 * MIB]),
    "peers, 4 to 40": (_PEERS, [128 * KIB] * 4, [128 * KIB] * 40),
}


def probe(placement: str, wanted: Callable[[str], bool]) -> Iterator[Finding]:
    for name, (entry, small, large) in SCALES.items():
        what = f"ten times the {name}"
        if wanted(what):
            cases = [Case("small", name, "ms", small), Case("large", name, "ms", large)]
            yield _compare(what, Job(entry, placement, cases, time_case))


def _compare(what: str, job: Job) -> Finding:
    rows = [row for _ in range(RUNS) for row in run_job(job)]
    if errors := [row["error"] for row in rows if "error" in row]:
        return Finding(what, None, MAX_RATIO, UNIT, errors[0])
    small, large = (
        statistics.median(row["seconds"] * 1e3 for row in rows if row["case"] == case.name)
        for case in job.cases
    )
    return Finding(what, large / small, MAX_RATIO, UNIT, f"{figure(small)} to {figure(large)} ms")
