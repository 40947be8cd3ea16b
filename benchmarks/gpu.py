"""Measure GPU transfers between embedded workers in two processes. See README.md."""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import cupy
import numpy as np
import uvloop

import tensorex as tx

MIB = 1 << 20
SIZE = 256 * MIB
WARM_UP, ROUNDS = 5, 31


@dataclass(frozen=True)
class Case:
    transport: str
    source: str
    target: str
    count: int = 1  # tensors of SIZE in one value


def tensors(place: str, count: int, *, random: bool) -> list[Any]:
    made = [
        cupy.random.default_rng(seed).integers(0, 1 << 62, SIZE // 8) * random
        for seed in range(count)
    ]
    cupy.cuda.Device().synchronize()
    return made if place == "gpu" else [each.get() for each in made]


async def send(cases: list[Case], pipe: Connection) -> dict[Case, float]:
    """The median seconds of a `lend`, with the receiver already waiting."""
    medians = {}
    for case in cases:
        value, times = tensors(case.source, case.count, random=True), []
        async with tx.Worker("a", transports=[case.transport]) as node:
            pipe.send(node.address)
            for _ in range(WARM_UP + ROUNDS):
                began = time.perf_counter()
                await node.send("x", value, to="b", mode="lend")
                times.append(time.perf_counter() - began)
        if not pipe.recv():
            raise RuntimeError(f"{case}: the bytes or their path were wrong")
        medians[case] = statistics.median(times[WARM_UP:])
    return medians


async def receive(cases: list[Case], pipe: Connection) -> None:
    for case in cases:
        out = tensors(case.target, case.count, random=False)
        async with tx.Worker("b", peers={"a": pipe.recv()}, transports=[case.transport]) as node:
            for _ in range(WARM_UP + ROUNDS):
                await node.recv("x", src="a", out=out)
            paths = list((await node.stats()).bytes_received)
        expected = tensors(case.target, case.count, random=True)
        intact = all(bool((got == sent).all()) for got, sent in zip(out, expected, strict=True))
        pipe.send(intact and paths == [case.transport])


def run_receiver(cases: list[Case], pipe: Connection) -> None:
    uvloop.run(receive(cases, pipe))


def bare(copy: Callable[[], object]) -> float:
    """The median seconds to queue a copy and wait for it."""
    times = []
    for _ in range(WARM_UP + ROUNDS):
        began = time.perf_counter()
        copy()
        cupy.cuda.Device().synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[WARM_UP:])


def bare_copies() -> dict[str, float]:
    source, target = tensors("gpu", 2, random=True)
    pinned = np.frombuffer(cupy.cuda.alloc_pinned_memory(SIZE), np.int64, SIZE // 8)
    return {
        "device to device": bare(lambda: target.data.copy_from_device_async(source.data, SIZE)),
        "device to pinned": bare(lambda: source.get(out=pinned)),
        "pinned to device": bare(lambda: target.set(pinned)),
    }


def yardstick(case: Case, medians: dict[Case, float], copies: dict[str, float]) -> float:
    """The seconds of the slowest stage, run alone."""
    if case.transport == "cuda_ipc":
        return copies["device to device"] * case.count
    stages = [medians[Case(case.transport, "host", "host")]]
    stages += [copies["device to pinned"]] if case.source == "gpu" else []
    stages += [copies["pinned to device"]] if case.target == "gpu" else []
    return max(stages)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("transports", nargs="*", default=["cuda_ipc", "shm", "cma", "tcp"])
    cases = []
    for name in parser.parse_args().transports:
        if name == "cuda_ipc":
            cases += [Case(name, "gpu", "gpu", count) for count in (1, 16, 64)]
        else:
            cases += [Case(name, a, b) for a in ("host", "gpu") for b in ("host", "gpu")]
    copies = bare_copies()
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    receiver = spawn.Process(target=run_receiver, args=(cases, theirs), daemon=True)
    receiver.start()
    theirs.close()
    medians = uvloop.run(send(cases, ours))
    receiver.join()

    print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())
    print(f"{'':38}{'ms':>8}{'GB/s':>9}{'of the slowest stage':>22}")
    for name, seconds in copies.items():
        print(f"{'bare, ' + name:38}{seconds * 1e3:8.2f}{SIZE / seconds / 1e9:9.1f}")
    for case, seconds in medians.items():
        name = f"{case.transport}, {case.source} to {case.target}, {case.count} x 256 MiB"
        speed, share = case.count * SIZE / seconds / 1e9, yardstick(case, medians, copies) / seconds
        print(f"{name:38}{seconds * 1e3:8.2f}{speed:9.1f}{share:22.2f}")


if __name__ == "__main__":
    main()
