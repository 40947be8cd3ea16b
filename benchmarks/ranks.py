"""Runs an entry as two fresh processes, and leaves none behind."""

from __future__ import annotations

import importlib
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from cases import GAP, PAGE, Case, arena
from entries import Entry
from peer import Context, Peer
from resident import resident_mib

Row = dict[str, Any]
CASE_TIMEOUT_S = 120.0


@dataclass(frozen=True)
class Job:
    entry: Entry
    placement: str
    cases: list[Case]
    measure: Callable[[Peer, Case], Row]  # both ranks call it for each case; rank 0's row counts


def run_job(job: Job, timeout: float = CASE_TIMEOUT_S) -> Iterator[Row]:
    """Yield a row for each case. Once one has failed, it and the rest hold only an `error`."""
    spawn = multiprocessing.get_context("spawn")
    results, report = spawn.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as scratch:
        ranks = [
            spawn.Process(target=_work, args=(job, rank, Path(scratch), pipe, report))
            for rank, pipe in enumerate(spawn.Pipe())
        ]
        for process in ranks:
            process.start()
        try:
            for index, case in enumerate(job.cases):
                woken = wait([results, *(process.sentinel for process in ranks)], timeout)
                if not results.poll():
                    why = "a rank exited" if woken else "timed out"
                    yield from ({"case": lost.name, "error": why} for lost in job.cases[index:])
                    return
                yield {"case": case.name, **results.recv()}
            for process in ranks:
                process.join(5)
        finally:
            for process in ranks:
                process.kill()
                process.join()


def defer_to_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends the ranks
    os.dup2(2, 1)  # keep the peers' logging out of the tables


def _work(job: Job, rank: int, scratch: Path, pipe: Connection, report: Connection) -> None:
    defer_to_parent()
    adapter: type[Peer] = importlib.import_module(f"adapters.{job.entry.module}").Adapter
    large = max(sum(case.sizes) + GAP * len(case.sizes) for case in job.cases)
    source = arena(large if rank == 0 else PAGE)
    target = arena(large if rank == (0 if adapter.local else 1) else PAGE)
    baseline = resident_mib([os.getpid()])
    options = job.entry.options
    peer = adapter(Context(rank, job.placement, options, scratch, pipe, source, target, baseline))
    package = f"{adapter.package} {version(adapter.package)}"
    for case in job.cases:
        row = job.measure(peer, case)
        if rank == 0:
            report.send(row | {"version": package})
        peer.ctx.swap()  # so that rank 1 cannot exit before the last row is out
    peer.close()
    # An interpreter that has loaded PyTorch takes a second to shut down.
    os._exit(0)
