"""Times one case. Both ranks run each function here together, and rank 0 decides."""

from __future__ import annotations

import math
import os
import statistics
import time

from cases import Case, carve, checksum, renew
from loopback import loopback_bytes
from peer import Peer
from ranks import Row
from resident import peak_mib, reset_peak, resident_mib

CASE_SECONDS = 0.3
WARM_UP_SHARE = 0.25
SLOW_SECONDS = 1.0  # past this, a phase ends without its least number of rounds
MIN_TCP_SHARE = 0.95


def prepare(peer: Peer, case: Case) -> None:
    ctx = peer.ctx
    mine, theirs = (case.sizes, [case.reply]) if ctx.rank == 0 else ([case.reply], case.sizes)
    peer.prepare(carve(ctx.out_arena, mine), carve(ctx.in_arena, mine if peer.local else theirs))


def play(peer: Peer, rounds: int) -> list[float]:
    """Return the seconds of each round, once both ranks have finished."""
    times = peer.play(rounds)
    peer.ctx.pipe.send(None)
    peer.settle()
    peer.ctx.pipe.recv()
    return times


def play_for(peer: Peer, seconds: float, at_least: int) -> list[float]:
    """Play growing batches of rounds, so that a slow first round does not set their number."""
    times: list[float] = []
    start, wanted = time.perf_counter(), 1
    while rounds := peer.ctx.agree(wanted):
        began = time.perf_counter()
        times += play(peer, rounds)
        now = time.perf_counter()
        fitting = math.ceil((start + seconds - now) / (now - began) * rounds)
        owed = at_least - len(times) if now - start < SLOW_SECONDS else 0
        wanted = max(0, owed, min(fitting, 10 * rounds))
    return times


def verify(peer: Peer, name: str) -> None:
    """Compare what the last round delivered, in both directions, with what was sent."""
    got, sent = checksum(peer.collect()), checksum(peer.outbox)
    intact = (got == sent or peer.ctx.rank == 1) if peer.local else got == peer.ctx.swap(sent)
    if not (peer.ctx.swap(intact) and intact):
        raise RuntimeError(f"{name}: the bytes received differ from those sent")


def time_case(peer: Peer, case: Case, seconds: float = CASE_SECONDS) -> Row:
    ctx = peer.ctx
    prepare(peer, case)
    pids = [os.getpid(), *peer.helper_pids]
    reset_peak(pids)
    mib_before_case = resident_mib(pids)
    play_for(peer, seconds * WARM_UP_SHARE, at_least=2)
    peer.collect()
    renew(peer.outbox)  # what is verified below must come from the timed rounds

    before = loopback_bytes()
    times = play_for(peer, seconds, at_least=3)
    tcp_share = (loopback_bytes() - before) / len(times) / sum(case.sizes)
    peak = peak_mib(pids)
    growth = (round(peak - mib_before_case, 1), round(peak - ctx.baseline_mib, 1))
    over_case, over_start = zip(growth, ctx.swap(growth), strict=True)  # this rank's first
    verify(peer, case.name)
    if ctx.rank == 0 and ctx.placement == "tcp" and tcp_share < MIN_TCP_SHARE:
        raise RuntimeError(f"{case.name}: only {tcp_share:.0%} of the payload crossed TCP")

    legs = 2 if case.ping_pong and not peer.local else 1
    return {
        "seconds": statistics.median(times) / legs,
        "mean_seconds": statistics.fmean(times) / legs,
        "best_seconds": min(times) / legs,
        "worst_seconds": max(times) / legs,
        "rounds": len(times),
        "preallocated": peer.preallocated,
        "tcp_share": round(tcp_share, 2),
        "peak_mib_over_case": over_case,
        "peak_mib_over_start": over_start,
        "load": round(os.getloadavg()[0], 1),
    }
