"""Time real workers on a model of four NICs of 50 GB/s, which moves no bytes. See docs/rdma.md."""

from __future__ import annotations

import argparse
import mmap
import multiprocessing
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np

import tensorex as tx
from tensorex.errors import TransportError
from tensorex.quantities import GIB, format_size, parse_size
from tensorex.transfer import reader
from tensorex.transports.tcp.manager import TcpManager
from tests.harness import free_address
from tests.nics.machines import without_gpus
from tests.nics.model import modelled

RATES = (400,) * 4  # in Gb/s
BYTES_PER_SECOND = sum(RATES) * 125e6
SETTINGS: dict[str, Any] = {"transports": ["rdma", "tcp"], "insecure": True, "linger": 0}
WARM_UP = 2
_MAP_NORESERVE = 0x4000


@contextmanager
def worker(name: str, **settings: Any) -> Iterator[tx.blocking.Worker]:
    with (
        tempfile.TemporaryDirectory() as sysfs,
        modelled(without_gpus(sysfs, *RATES), moves_bytes=False),
        mock.patch.object(reader, "PROBE_BYTES", np.zeros_like(reader.PROBE_BYTES)),  # as none come
        # By TCP these values would fill the machine's memory, so it carries only the wire.
        mock.patch.object(TcpManager, "start", side_effect=TransportError("rdma must carry it")),
        tx.blocking.Worker(name, **SETTINGS, **settings) as node,
    ):
        yield node


def untouched(nbytes: int) -> list[Any]:
    """Tensors of at most 1 GiB, which take address space and no memory."""
    flags = mmap.MAP_PRIVATE | _MAP_NORESERVE
    sizes = [min(GIB, nbytes - at) for at in range(0, nbytes, GIB)]
    return [np.frombuffer(mmap.mmap(-1, size, flags), np.uint8) for size in sizes]


def hold(address: str, sizes: list[int], rounds: int) -> None:
    with worker("holder", listen=address) as node:
        for size in sizes:
            value = untouched(size)
            for _ in range(rounds):
                node.send("value", value, to="reader", mode="lend", timeout=120)


@contextmanager
def busy_thread() -> Iterator[None]:
    def spin() -> None:
        while not stop.is_set():
            sum(range(100))

    stop = threading.Event()
    (thread := threading.Thread(target=spin)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def measure(node: tx.blocking.Worker, size: int, runs: int) -> str:
    out = untouched(size)

    def share() -> float:
        began = time.perf_counter()
        node.recv("value", src="holder", out=out, timeout=120)
        return size / (time.perf_counter() - began) / BYTES_PER_SECOND

    def figure(shares: list[float]) -> str:
        return f"{statistics.median(shares):.2f} ({min(shares):.2f} to {max(shares):.2f})"

    for _ in range(WARM_UP):
        share()
    idle = [share() for _ in range(runs)]
    with busy_thread():
        busy = [share() for _ in range(runs)]
    return f"| {format_size(size)} | {figure(idle)} | {figure(busy)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/nics", description=__doc__)
    parser.add_argument("--sizes", default="1GiB,16GiB,64GiB,256GiB", help="[%(default)s]")
    parser.add_argument("--runs", type=int, default=5, help="of each case [%(default)s]")
    args = parser.parse_args()
    sizes = [parse_size("each of --sizes", each) for each in args.sizes.split(",")]
    address, rounds = free_address(), WARM_UP + 2 * args.runs
    spawn = multiprocessing.get_context("spawn")
    (holder := spawn.Process(target=hold, args=(address, sizes, rounds), daemon=True)).start()
    print("| Value | Idle process | Beside a busy Python thread |\n|--:|--:|--:|")
    with worker("reader", peers={"holder": address}) as node:
        for size in sizes:
            print(measure(node, size, args.runs), flush=True)
    holder.join(30)


if __name__ == "__main__":
    main()
