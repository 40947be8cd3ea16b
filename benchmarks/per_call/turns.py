"""Keeps a pair of processes for each contender running, and lets the pairs take turns."""

from __future__ import annotations

import importlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from cases import GAP, arena, carve, renew
from entries import ENTRIES, Entry
from peer import Context, Peer, Tensor
from rounds import play_for, verify
from versions.crew import call, crew

from per_call import sources
from per_call.workloads import Workload

OURS, RELEASE, GLOO = "this checkout", "first release", "gloo"
WARM_UP_SECONDS = 0.3
BATCH_SECONDS = 0.05

Batches = dict[str, list[float]]  # by contender: seconds for one value, in each round


class Rank:
    """One end of a contender's link, in a process of its own."""

    def __init__(
        self,
        workload: Workload,
        entry: Entry,
        root: Path,
        scratch: Path,
        rank: int,
        pipe: Connection,
    ) -> None:
        for name in [name for name in os.environ if name.startswith("TENSOREX_")]:
            del os.environ[name]  # the user's own settings
        sources.use(root)
        self.workload = workload
        mine, theirs = workload.sizes, workload.replies
        if rank == 1:
            mine, theirs = theirs, mine
        source, target = _arena_for(mine), _arena_for(theirs)
        context = Context(rank, "same-host", entry.options, scratch, pipe, source, target, 0.0)
        self.peer: Peer = importlib.import_module(f"adapters.{entry.module}").Adapter(context)
        self.peer.prepare(carve(source, mine), carve(target, theirs))

    def batch(self, seconds: float) -> float:
        renew(self.peer.outbox)  # what is verified below must come from this batch
        times = play_for(self.peer, seconds, at_least=1)
        verify(self.peer, self.workload.title)
        return statistics.median(times) / self.workload.values


def take_turns(workload: Workload, rounds: int) -> Batches:
    start = time.monotonic()
    contenders = {
        OURS: (workload.entry, sources.CHECKOUT),
        RELEASE: (workload.entry, sources.RELEASE),
    }
    if workload.against_gloo:
        contenders[GLOO] = (ENTRIES["gloo"], sources.CHECKOUT)
    with ExitStack() as stack:
        pairs = {name: stack.enter_context(_pair(workload, *x)) for name, x in contenders.items()}
        # An untimed batch each comes first, so that nobody is timed while another still starts.
        for pair in pairs.values():
            call(pair, "batch", WARM_UP_SECONDS)
        batches: Batches = {name: [] for name in pairs}
        turns = list(pairs)
        for _ in range(rounds):
            for name in turns:
                batches[name].append(call(pairs[name], "batch", BATCH_SECONDS)[0])
            turns.reverse()  # so that a drift in the machine's speed favours no one
    print(f"{workload.title}: {rounds} rounds, {time.monotonic() - start:.1f} s", file=sys.stderr)
    return batches


@contextmanager
def _pair(workload: Workload, entry: Entry, root: Path) -> Iterator[list[Connection]]:
    with tempfile.TemporaryDirectory() as scratch:
        make = partial(Rank, workload, entry, root, Path(scratch))
        with crew(partial(make, *end) for end in enumerate(multiprocessing.Pipe())) as ranks:
            yield ranks


def _arena_for(sizes: list[int]) -> Tensor:
    return arena(sum(sizes) + GAP * len(sizes))
