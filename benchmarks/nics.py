"""Time real workers on a model of four NICs of 50 GB/s, which moves no bytes. See docs/rdma.md."""

from __future__ import annotations

import argparse
import mmap
import multiprocessing
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

import tensorex as tx
from tensorex.errors import TransportError
from tensorex.quantities import GIB, format_size, parse_size
from tensorex.transfer import reader
from tensorex.transports.rdma.paths.path import Path
from tensorex.transports.tcp.manager import TcpManager
from tests.harness import free_address
from tests.nics.machines import without_gpus
from tests.nics.model import modelled

RATES = (400,) * 4  # in Gb/s
BYTES_PER_SECOND = sum(RATES) * 125e6
SETTINGS: dict[str, Any] = {"transports": ["rdma", "tcp"], "insecure": True, "linger": 0}
WARM_UP = 2
FETCHED_BYTES = 4 * GIB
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
        version = untouched(FETCHED_BYTES)
        node.publish("version", version, version=1, mode="lend", readers=rounds, timeout=600)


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


@contextmanager
def timed_reads() -> Iterator[list[float]]:
    """The times at which any stripe's READs begin or end."""
    times, read = [], Path.read

    async def timed(*arguments: Any) -> None:
        times.append(time.perf_counter())
        await read(*arguments)
        times.append(time.perf_counter())

    with mock.patch.object(Path, "read", timed):
        yield times


def measure(call: Callable[..., object], size: int, runs: int) -> str:
    out = untouched(size)

    def seconds() -> tuple[float, float]:
        """For the READs alone, and for the whole call."""
        with timed_reads() as times:
            began = time.perf_counter()
            call(src="holder", out=out, timeout=120)
            return times[-1] - times[0], time.perf_counter() - began

    def figure(taken: Iterable[float]) -> str:
        shares = [size / each / BYTES_PER_SECOND for each in taken]
        return f"{statistics.median(shares):.2f} ({min(shares):.2f} to {max(shares):.2f})"

    for _ in range(WARM_UP):
        seconds()
    idle = [seconds() for _ in range(runs)]
    with busy_thread():
        busy = [seconds() for _ in range(runs)]
    columns = [*zip(*idle, strict=True), *zip(*busy, strict=True)]
    return f"{format_size(size)} | {' | '.join(map(figure, columns))} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/nics", description=__doc__)
    parser.add_argument("--sizes", default="1GiB,16GiB,64GiB,256GiB", help="[%(default)s]")
    parser.add_argument("--runs", type=int, default=9, help="of each case [%(default)s]")
    args = parser.parse_args()
    sizes = [parse_size("each of --sizes", each) for each in args.sizes.split(",")]
    address, rounds = free_address(), WARM_UP + 2 * args.runs
    spawn = multiprocessing.get_context("spawn")
    (holder := spawn.Process(target=hold, args=(address, sizes, rounds), daemon=True)).start()
    print("| Call | Idle: READs | Idle: whole call | Busy: READs | Busy: whole call |")
    print("|--:" * 5 + "|")
    with worker("reader", peers={"holder": address}) as node:
        for size in sizes:
            print("| `recv` of", measure(partial(node.recv, "value"), size, args.runs), flush=True)
        fetch = partial(node.fetch, "version", version=1)
        print("| `fetch` of", measure(fetch, FETCHED_BYTES, args.runs))
    holder.join(30)


if __name__ == "__main__":
    main()
