"""Measure GPU transfers between embedded workers in two processes. See README.md."""

from __future__ import annotations

import argparse
import asyncio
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

KIB, MIB = 1 << 10, 1 << 20
SIZE = 256 * MIB
WARM_UP, ROUNDS = 5, 31
LAYERS, POOL, PAGES = 32, 512, 4096  # POOL pages in each layer, and PAGES in a request
IPC_EXTRA_SECONDS, STAGED_SHARE = 0.3e-3, 0.85  # the targets
PAGE_SIZES = 64 * KIB, 8 * KIB


@dataclass(frozen=True)
class Case:
    transport: str
    source: str
    target: str
    count: int = 1  # tensors of SIZE in one value


@dataclass(frozen=True)
class PagedCase:
    transport: str
    page: int  # bytes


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


def layer_on_host(page: int, seed: int) -> Any:
    return np.random.default_rng(seed).integers(0, 1 << 62, (POOL, page // 8))


def requests(seed: int) -> list[Any]:
    """New random blocks for each request."""
    random = np.random.default_rng(seed)
    return [random.permutation(POOL)[: PAGES // LAYERS] for _ in range(WARM_UP + ROUNDS)]


async def publish_pages(cases: list[PagedCase], pipe: Connection) -> dict[PagedCase, float]:
    """The median seconds of a lent `publish`, which include making the `Blocks`."""
    medians = {}
    for case in cases:
        cache = [cupy.asarray(layer_on_host(case.page, seed)) for seed in range(LAYERS)]
        times = []
        async with tx.Worker("a", transports=[case.transport]) as node:
            pipe.send(node.address)
            for version, ids in enumerate(requests(0)):
                began = time.perf_counter()
                value = [tx.Blocks(layer, ids) for layer in cache]
                await node.publish("kv", value, version=version, mode="lend")
                times.append(time.perf_counter() - began)
            if not await asyncio.to_thread(pipe.recv):
                raise RuntimeError(f"{case}: the bytes or their path were wrong")
        medians[case] = statistics.median(times[WARM_UP:])
    return medians


async def fetch_pages(cases: list[PagedCase], pipe: Connection) -> None:
    for case in cases:
        cache = [cupy.asarray(np.zeros((POOL, case.page // 8), np.int64)) for _ in range(LAYERS)]
        async with tx.Worker("b", peers={"a": pipe.recv()}, transports=[case.transport]) as node:
            for version, ids in enumerate(requests(1)):
                out = [tx.Blocks(layer, ids) for layer in cache]
                await node.fetch("kv", src="a", version=version, out=out)
            paths = list((await node.stats()).bytes_received)
        ours, theirs = requests(1)[-1], requests(0)[-1]
        intact = all(
            np.array_equal(layer.get()[ours], layer_on_host(case.page, seed)[theirs])
            for seed, layer in enumerate(cache)
        )
        pipe.send(intact and paths == [case.transport])


def run_receiver(cases: list[Case], paged: list[PagedCase], pipe: Connection) -> None:
    uvloop.run(receive(cases, pipe))
    uvloop.run(fetch_pages(paged, pipe))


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


def bare_request(page: int) -> float:
    """One contiguous device copy of as many bytes as a request has."""
    source, target = tensors("gpu", 2, random=True)
    return bare(lambda: target.data.copy_from_device_async(source.data, PAGES * page))


def yardstick(case: Case, medians: dict[Case, float], copies: dict[str, float]) -> float:
    """The seconds of the slowest stage, run alone."""
    if case.transport == "cuda_ipc":
        return copies["device to device"] * case.count
    stages = [medians[Case(case.transport, "host", "host")]]
    stages += [copies["device to pinned"]] if case.source == "gpu" else []
    stages += [copies["pinned to device"]] if case.target == "gpu" else []
    return max(stages)


def print_targets(medians: dict[Case, float], copies: dict[str, float]) -> None:
    print("\nTargets")
    for case, seconds in medians.items():
        least, name = (
            yardstick(case, medians, copies),
            f"{case.transport}, {case.source} to {case.target}",
        )
        if case == Case("cuda_ipc", "gpu", "gpu"):
            is_met = seconds - least <= IPC_EXTRA_SECONDS
            found = f"{(seconds - least) * 1e3:.2f} ms over a bare copy"
            wanted = f"at most {IPC_EXTRA_SECONDS * 1e3}"
        elif case.transport != "cuda_ipc" and "gpu" in (case.source, case.target):
            is_met = least / seconds >= STAGED_SHARE
            found, wanted = (
                f"{least / seconds:.2f} of the slowest stage",
                f"at least {STAGED_SHARE}",
            )
        else:
            continue
        print(f"{name:24}{found}, {wanted}: {'met' if is_met else 'MISSED'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("transports", nargs="*", default=["cuda_ipc", "shm", "cma", "tcp"])
    cases, paged = [], []
    for name in parser.parse_args().transports:
        paged += [PagedCase(name, page) for page in PAGE_SIZES]
        if name == "cuda_ipc":
            cases += [Case(name, "gpu", "gpu", count) for count in (1, 16, 64)]
        else:
            cases += [Case(name, a, b) for a in ("host", "gpu") for b in ("host", "gpu")]
    copies, bare_requests = bare_copies(), {page: bare_request(page) for page in PAGE_SIZES}
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    receiver = spawn.Process(target=run_receiver, args=(cases, paged, theirs), daemon=True)
    receiver.start()
    theirs.close()
    medians = uvloop.run(send(cases, ours))
    paged_medians = uvloop.run(publish_pages(paged, ours))
    receiver.join()

    print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())
    print(f"{'':38}{'ms':>8}{'GB/s':>9}{'of the slowest stage':>22}")
    for name, seconds in copies.items():
        print(f"{'bare, ' + name:38}{seconds * 1e3:8.2f}{SIZE / seconds / 1e9:9.1f}")
    for case, seconds in medians.items():
        name = f"{case.transport}, {case.source} to {case.target}, {case.count} x 256 MiB"
        speed, share = case.count * SIZE / seconds / 1e9, yardstick(case, medians, copies) / seconds
        print(f"{name:38}{seconds * 1e3:8.2f}{speed:9.1f}{share:22.2f}")

    heading = f"{PAGES:,} pages in {LAYERS} layers"
    print(f"\n{heading:38}{'ms':>8}{'GB/s':>9}{'of the bare copy':>22}")
    for page, least in bare_requests.items():
        rows = {each.transport: t for each, t in paged_medians.items() if each.page == page}
        for way, seconds in ({"bare, contiguous": least} | rows).items():
            name, speed = f"{way}, {page // KIB} KiB", PAGES * page / seconds / 1e9
            print(f"{name:38}{seconds * 1e3:8.2f}{speed:9.1f}{least / seconds:22.2f}")
    print_targets(medians, copies)


if __name__ == "__main__":
    main()
