"""Measures a set of cells several times over, with the entries taking turns."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from cases import CASES
from entries import ENTRIES, PLACEMENTS
from ranks import CASE_TIMEOUT_S, Job, Row, run_job
from results import Cell
from rounds import time_case
from targets import TARGETS, cells_for

SLOW_ROUND_SECONDS = 0.3  # a cell that is this slow, and in no target, is not repeated


def alternate(
    cells: set[Cell], runs: int, seconds: float, options: dict[str, str]
) -> Iterator[Row]:
    turns = [(name, placement) for placement in PLACEMENTS for name in ENTRIES]
    needed = cells_for(list(TARGETS.values()))
    remaining = set(cells)
    for run in range(1, runs + 1):
        for name, placement in turns:
            cases = [case for key, case in CASES.items() if Cell(name, placement, key) in remaining]
            if not cases:
                continue
            entry = replace(ENTRIES[name], options=ENTRIES[name].options | options)
            job = Job(entry, placement, cases, partial(time_case, seconds=seconds))
            labels = {"run": run, "entry": name, "placement": placement, "options": entry.options}
            start = time.monotonic()
            for row in run_job(job, CASE_TIMEOUT_S + 2 * seconds):
                cell = Cell(name, placement, row["case"])
                if row.get("seconds", 0) > SLOW_ROUND_SECONDS and _optional(cell, needed):
                    remaining.remove(cell)
                yield labels | row
            took = time.monotonic() - start
            print(f"run {run} of {runs}: {name}, {placement}, {took:.1f} s", file=sys.stderr)
        turns.reverse()  # so that a drift in the machine's speed favours no one


def _optional(cell: Cell, needed: set[Cell]) -> bool:
    return cell not in needed and not cell.entry.startswith("tensorex")
