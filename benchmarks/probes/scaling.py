"""How the time and the memory of a round grow with ten times the keys, leaves, bytes or peers."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from cases import KIB, MIB, Case
from entries import ENTRIES, Entry
from layout import figure
from ranks import Job, Row, run_job
from rounds import time_case

from probes.finding import Finding

MAX_RATIO = 12.0
RUNS = 3
SECONDS = 3.0  # so that forty new connections open their wires during the warm-up
UNIT = "times"
_PEERS = Entry("tensorex, a worker for each tensor", "tensorex_peers")
_TASKS = Entry("tensorex, a task and a step for each tensor", "tensorex_wildcard")
# A `lend` into `out` takes no memory for the bytes, so it cannot show how a pool grows.
_COPIED = replace(ENTRIES["tensorex"], options={"mode": "copy", "out": "0"})
# The entry, then the sizes of the small round and of the large one.
SCALES = {
    "keys, 1,000 to 10,000": (ENTRIES["tensorex-names"], [4 * KIB] * 1000, [4 * KIB] * 10_000),
    "leaves, 1,000 to 10,000": (ENTRIES["tensorex"], [4 * KIB] * 1000, [4 * KIB] * 10_000),
    # Both are beyond the processor's caches, or the ratio would be that of the caches.
    "bytes, 64 to 640 MiB": (ENTRIES["tensorex"], [64 * MIB], [640 * MIB]),
    "bytes, copied, 64 to 640 MiB": (_COPIED, [64 * MIB], [640 * MIB]),
    "peers, 4 to 40": (_PEERS, [128 * KIB] * 4, [128 * KIB] * 40),
    "tasks of a wildcard, 4 to 40": (_TASKS, [4 * KIB] * 4, [4 * KIB] * 40),
}
# How to read each cost from a row, and its unit.
COSTS: dict[str, tuple[Callable[[Row], float], str]] = {
    # A median would leave out a cost that only some small rounds pay, such as a collection.
    "time": (lambda row: row["mean_seconds"] * 1e3, "ms"),
    "memory": (lambda row: sum(row["peak_mib_over_start"]), "MiB"),
}


def probe(placement: str, wanted: Callable[[str], bool]) -> Iterator[Finding]:
    for name, (entry, small, large) in SCALES.items():
        cases = [Case("small", name, "ms", small), Case("large", name, "ms", large)]
        job = Job(entry, placement, cases, partial(time_case, seconds=SECONDS))
        rows: list[Row] = []
        for cost, (read, unit) in COSTS.items():
            if wanted(what := f"ten times the {name}, {cost}"):
                rows = rows or [row for _ in range(RUNS) for row in run_job(job)]
                yield _compare(what, rows, read, unit)


def _compare(what: str, rows: list[Row], read: Callable[[Row], float], unit: str) -> Finding:
    if errors := [row["error"] for row in rows if "error" in row]:
        return Finding(what, None, MAX_RATIO, UNIT, errors[0])
    small, large = (
        statistics.median(read(row) for row in rows if row["case"] == case)
        for case in ("small", "large")
    )
    detail = f"{figure(small)} to {figure(large)} {unit}"
    return Finding(what, large / small, MAX_RATIO, UNIT, detail)
