"""The longest that a transfer holds the caller's event loop, at either end."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from adapters.tensorex_node import NodePeer
from cases import CASES, Case, checksum, renew
from entries import ENTRIES
from peer import Peer
from ranks import Job, Row, run_job
from rounds import play, prepare, verify

from probes.finding import Finding
from probes.ticker import Ticker

MAX_MS = 10.0
TRANSFERS = 3  # in fresh processes, so the first one connects, and touches the pool's pages
STREAM_SECONDS = 1.0
MODES = ("copy", "lend")


def probe(placement: str, wanted: Callable[[str], bool]) -> Iterator[Finding]:
    for what, job in _jobs(placement):
        if wanted(what):
            [row] = run_job(job)
            yield _finding(what, row)


def _jobs(placement: str) -> Iterator[tuple[str, Job]]:
    for name, mode, out in itertools.product(("256MiB", "gpt2", "10000x4KiB"), MODES, "10"):
        entry = replace(ENTRIES["tensorex"], options={"mode": mode, "out": out})
        what = f"hold, {name}, {mode}, {'into' if out == '1' else 'no'} out"
        yield what, Job(entry, placement, [CASES[name]], _watch_transfers)
    for mode in MODES:
        entry = replace(ENTRIES["tensorex"], options={"mode": mode})
        yield f"hold, channel loop, {mode}", Job(entry, placement, [CASES["1KiB"]], _watch_stream)


def _finding(what: str, row: Row) -> Finding:
    if "error" in row:
        return Finding(what, None, MAX_MS, "ms", row["error"])
    detail = ", ".join(
        f"{end} {gap.seconds * 1e3:.1f} ({gap.cpu_seconds * 1e3:.1f} on CPU)"
        for end, gap in zip(("sender", "receiver"), row["gaps"], strict=True)
    )
    return Finding(what, max(row["gaps"]).seconds * 1e3, MAX_MS, "ms", detail)


def _watch_transfers(peer: Peer, case: Case) -> Row:
    assert isinstance(peer, NodePeer)
    prepare(peer, case)
    ticker = Ticker()
    for _ in range(TRANSFERS):
        renew(peer.outbox)
        peer.ctx.swap()
        peer.on_loop(ticker.start())
        play(peer, 1)
        peer.on_loop(ticker.stop())
        verify(peer, case.name)
    return {"gaps": (ticker.longest, peer.ctx.swap(ticker.longest))}


def _watch_stream(peer: Peer, case: Case) -> Row:
    """Neither end awaits anything but the channel, so only the channel can let the loop run."""
    assert isinstance(peer, NodePeer)
    prepare(peer, case)
    ticker = Ticker()
    peer.ctx.swap()
    peer.on_loop(ticker.start())
    last = peer.on_loop(_pour(peer) if peer.ctx.rank == 0 else _drain(peer))
    peer.on_loop(ticker.stop())
    if last != peer.ctx.swap(last):
        raise RuntimeError("the last value received is not the last one sent")
    return {"gaps": (ticker.longest, peer.ctx.swap(ticker.longest))}


async def _pour(peer: NodePeer) -> tuple[int, int]:
    [value] = peer.outbox
    words, count = value.view(np.uint32), 0
    async with peer.node.sender("stream", to=peer.other) as sender:
        end = time.perf_counter() + STREAM_SECONDS
        while time.perf_counter() < end:
            words[0] = count
            await sender.send(value, mode=peer.mode)
            count += 1
    return checksum([value])


async def _drain(peer: NodePeer) -> tuple[int, int]:
    count = 0
    async with peer.node.receiver("stream", src=peer.other) as receiver:
        async for value in receiver:
            if value.view(np.uint32)[0] != count:
                raise RuntimeError(f"value {count} of the channel is not the one that was sent")
            count += 1
    return checksum([value])
