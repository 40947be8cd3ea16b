"""Measure tensor transfer between two processes. See README.md."""

from __future__ import annotations

import argparse
import importlib
import json
import math
import multiprocessing
import os
import socket
import statistics
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import numpy as np
from peer import Context, Peer, Tensor
from resident import peak_mib, reset_peak, resident_mib

Row = dict[str, Any]
KIB, MIB = 1 << 10, 1 << 20
GAP = 64  # bytes between tensors, so that no peer can merge neighbours into one
CASE_BUDGET_S = float(os.environ.get("BENCH_SECONDS", "0.8"))
MAX_ROUNDS = 5000
PLACEMENT_TIMEOUT_S = 120 + 30 * CASE_BUDGET_S
BOTH = ("same-host", "tcp")


@dataclass(frozen=True)
class Entry:
    module: str
    placements: tuple[str, ...] = BOTH
    options: dict[str, str] = field(default_factory=dict)


PEERS = {
    "tensorex": Entry("tensorex_workers"),
    "tensorex-daemons": Entry("tensorex_daemons"),
    "memcpy": Entry("memcpy", ("same-host",)),
    "socket": Entry("raw_socket"),
    "gloo": Entry("torch_gloo", ("tcp",)),
    "tensorpipe": Entry("torch_rpc"),
    "tensorpipe-uv-cma": Entry(
        "torch_rpc", ("same-host",), {"transports": "uv", "channels": "cma,basic"}
    ),
    "tensorpipe-basic": Entry("torch_rpc", ("tcp",), {"channels": "basic"}),
    "nixl": Entry("nixl_ucx"),
    "nixl-tuned": Entry("nixl_ucx", BOTH, {"progress_thread": "0", "error_handling": "none"}),
    "mooncake": Entry("mooncake_tcp", ("tcp",)),
    "mooncake-tuned": Entry(
        "mooncake_tcp", ("tcp",), {"pool": "1", "slice": str(4 * MIB), "notify": "pipe"}
    ),
    "flight": Entry("arrow_flight"),
    "zmq": Entry("zeromq"),
    "grpc": Entry("grpc_bytes"),
}


@dataclass(frozen=True)
class Case:
    name: str
    unit: str
    sizes: list[int]  # bytes of each tensor that rank 0 sends in a round
    reply: int = 4  # bytes that rank 1 sends back

    def score(self, seconds: float, legs: int) -> float:
        return {
            "us": seconds / legs * 1e6,
            "GB/s": sum(self.sizes) / seconds / 1e9,
            "ms": seconds * 1e3,
            "tensors/s": len(self.sizes) / seconds,
        }[self.unit]


def gpt2_small() -> list[int]:
    """Byte sizes of GPT-2 small's 148 float32 parameters (497.8 MB)."""
    d = 768
    norm = [d, d]
    attention = [d * 3 * d, 3 * d, d * d, d]
    mlp = [d * 4 * d, 4 * d, 4 * d * d, d]
    return [4 * n for n in [50257 * d, 1024 * d, *(norm + attention + norm + mlp) * 12, *norm]]


CASES = [
    Case("latency-1KiB", "us", [KIB], reply=KIB),
    Case("1MiB", "GB/s", [MIB]),
    Case("16MiB", "GB/s", [16 * MIB]),
    Case("256MiB", "GB/s", [256 * MIB]),
    Case("gpt2", "ms", gpt2_small()),
    Case("10000x4KiB", "tensors/s", [4 * KIB] * 10_000),
]


def arena(size: int) -> Tensor:
    """Page-aligned random bytes, already faulted in."""
    raw = np.random.default_rng().bit_generator.random_raw(size // 8 + 1024).view(np.uint8)
    start = -raw.ctypes.data % 4096
    return raw[start : start + size].view(np.float32)


def carve(source: Tensor, sizes: list[int]) -> list[Tensor]:
    tensors, offset = [], 0
    for size in sizes:
        tensors.append(source[offset // 4 : (offset + size) // 4])
        offset += size + GAP
    return tensors


def checksum(tensors: Sequence[Tensor]) -> tuple[int, int]:
    crc = 0
    for tensor in tensors:
        crc = zlib.crc32(tensor.data, crc)
    return len(tensors), crc


def loopback_bytes() -> int:
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(x.split(":")[1].split()[0]) for x in lines if x.strip().startswith("lo:"))


def play(peer: Peer, rounds: int) -> list[float]:
    """Run rank 0's number of rounds on both ranks; return the seconds of each."""
    ctx = peer.ctx
    theirs = ctx.swap(rounds)
    times = peer.play(rounds if ctx.rank == 0 else theirs)
    ctx.pipe.send(None)
    peer.settle()
    ctx.pipe.recv()
    return times


def measure(peer: Peer, case: Case, mib_before_adapter: float) -> Row:
    ctx = peer.ctx
    mine, theirs = (case.sizes, [case.reply]) if ctx.rank == 0 else ([case.reply], case.sizes)
    outbox = carve(ctx.out_arena, mine)
    inbox = carve(ctx.in_arena, mine if peer.local else theirs)
    peer.prepare(outbox, inbox)

    pids = [os.getpid(), *peer.helper_pids]
    reset_peak(pids)
    mib_before_case = resident_mib(pids)
    warm = statistics.median(play(peer, 20 if sum(case.sizes) <= MIB else 1))
    peer.collect()  # what is verified below must come from the timed rounds
    for tensor in inbox:
        tensor.fill(0)
    before = loopback_bytes()
    rounds = min(MAX_ROUNDS, math.ceil(CASE_BUDGET_S / warm))
    times = play(peer, 3 if rounds == 2 else rounds)  # two samples have no useful median
    on_loopback = loopback_bytes() - before
    peak = peak_mib(pids)
    growth = (round(peak - mib_before_case, 1), round(peak - mib_before_adapter, 1))
    over_case, over_start = zip(growth, ctx.swap(growth), strict=True)  # this rank's first

    got = checksum(peer.collect())
    sent = checksum(outbox)
    intact = got == (sent if peer.local else ctx.swap(sent))
    other_intact = ctx.swap(intact)
    if not (intact and (other_intact or peer.local)) and ctx.rank == 0:
        raise RuntimeError(f"{case.name}: the bytes received differ from those sent")

    legs = 1 if peer.local else 2
    return {
        "case": case.name,
        "unit": case.unit,
        "median": round(case.score(statistics.median(times), legs), 3),
        "best": round(case.score(min(times), legs), 3),
        "worst": round(case.score(max(times), legs), 3),
        "rounds": len(times),
        "preallocated": peer.preallocated,
        # About 1 when the payload crossed TCP (2+ for ping-pong), about 0 when it did not.
        "tcp_share": round(on_loopback / len(times) / sum(case.sizes), 2),
        "peak_mib_over_case": over_case,
        "peak_mib_over_start": over_start,
        "load": round(os.getloadavg()[0], 1),
    }


def work(
    rank: int,
    entry: Entry,
    placement: str,
    cases: list[Case],
    scratch: Path,
    pipe: Connection,
    report: Connection,
) -> None:
    os.dup2(2, 1)  # keep the peers' logging out of the JSON lines
    adapter: type[Peer] = importlib.import_module(f"adapters.{entry.module}").Adapter
    large = max(sum(case.sizes) + GAP * len(case.sizes) for case in cases)
    out_size = large if rank == 0 else 4 * KIB
    in_size = large if rank == (0 if adapter.local else 1) else 4 * KIB
    ctx = Context(rank, placement, entry.options, scratch, pipe, arena(out_size), arena(in_size))
    mib_before_adapter = resident_mib([os.getpid()])
    peer = adapter(ctx)
    for case in cases:
        row = measure(peer, case, mib_before_adapter)
        if rank == 0:
            report.send(row | {"version": f"{adapter.package} {version(adapter.package)}"})
    peer.close()


def run(entry: Entry, placement: str, cases: list[Case]) -> Iterator[Row]:
    """Start both ranks, yield rank 0's rows, and leave no process behind."""
    spawn = multiprocessing.get_context("spawn")
    results, report = spawn.Pipe(duplex=False)
    deadline = time.monotonic() + PLACEMENT_TIMEOUT_S
    with tempfile.TemporaryDirectory() as scratch:
        ranks = [
            spawn.Process(
                target=work, args=(rank, entry, placement, cases, Path(scratch), pipe, report)
            )
            for rank, pipe in enumerate(spawn.Pipe())
        ]
        for process in ranks:
            process.start()
        try:
            for case in cases:
                wait([results, *(p.sentinel for p in ranks)], deadline - time.monotonic())
                if not results.poll():
                    why = "timed out" if time.monotonic() > deadline else "a rank exited"
                    yield {"case": case.name, "error": why}
                    return
                yield results.recv()
            for process in ranks:
                process.join(5)
        finally:
            for process in ranks:
                process.kill()
                process.join()


def median_text(row: Row) -> str:
    return f"{row['median']:,.{2 if row['median'] < 100 else 0}f}"


def memory_text(row: Row) -> str:
    return " / ".join(f"{mib:,.0f}" for mib in row["peak_mib_over_start"])


def table(rows: list[Row], titles: dict[str, str], text: Callable[[Row], str]) -> str:
    """A line for each peer and placement, and a column for each case in `titles`."""
    cells = {(r["peer"], r["placement"], r["case"]): text(r) for r in rows if "error" not in r}
    lines = [["peer", "placement", *titles.values()]]
    for peer, placement in dict.fromkeys((r["peer"], r["placement"]) for r in rows):
        texts = [cells.get((peer, placement, case), "failed") for case in titles]
        lines.append([peer, placement, *texts])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)


def main() -> int:
    parser = argparse.ArgumentParser(prog="benchmarks/run", description=__doc__)
    parser.add_argument("peers", nargs="+", choices=["all", *PEERS])
    parser.add_argument("--placement", choices=BOTH)
    parser.add_argument("--case", action="append", choices=[case.name for case in CASES])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("run inside a network namespace that has only loopback (see README.md)")
    overrides = dict(item.split("=", 1) for item in args.set)
    cases = [case for case in CASES if args.case is None or case.name in args.case]

    rows = []
    for name in PEERS if "all" in args.peers else args.peers:
        entry = PEERS[name]
        entry = Entry(entry.module, entry.placements, entry.options | overrides)
        start = time.monotonic()
        for placement in entry.placements:
            if args.placement in (None, placement):
                for row in run(entry, placement, cases):
                    rows.append({"peer": name, "placement": placement, **row, **entry.options})
                    print(json.dumps(rows[-1]), flush=True)
        print(f"# {name} took {time.monotonic() - start:.0f} s", file=sys.stderr)
    speeds = table(rows, {case.name: f"{case.name} ({case.unit})" for case in cases}, median_text)
    memory = table(rows, {case.name: case.name for case in cases}, memory_text)
    heading = "Peak MiB above the tensors themselves, sender / receiver"
    print(speeds, "", heading, memory, sep="\n", file=sys.stderr)
    return int(any("error" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
