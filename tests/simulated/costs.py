"""Counts what a transfer in its steady state costs, with every node in a process of its own."""

import asyncio
import json
import os
import signal
import sys
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from time import perf_counter, sleep

import tensorex as tx
from tensorex.memory.regions import total_size
from tensorex.net.session import Session
from tensorex.threads import Threads, waiters
from tensorex.transfer.offers import PROBE_BYTES
from tensorex.transports.base import require_host
from tensorex.transports.cma import CmaManager
from tensorex.v1 import worker_pb2 as pb
from tensorex_server.cli.main import main
from tests.harness import Daemon, Process
from tests.simulated import simulate

COMMAND = ("-m", "tests.simulated.costs")
_TRANSFER_CALLS = ("window", "claim", "fetch", "flush")


class _Daemon(Daemon):
    COMMAND = COMMAND


class Pair:
    """`a` lends a tensor on its GPU into the `out` on `b`'s. Their device moves no bytes."""

    def __init__(self, ends, processes):
        self._ends, self._processes = ends, processes

    def transfer(self, nbytes, rounds):
        """Returns the seconds of each lend."""
        for end in self._ends:
            end.tell(json.dumps([nbytes, rounds]))
        lends, _ = (json.loads(end.read_line()) for end in self._ends)
        return lends

    def take_counts(self):
        """Of all the processes, since the last time."""
        total = Counter()
        for process in self._processes:
            process.signal(signal.SIGUSR1)
            total.update(json.loads(process.read_line()))
        return total


@contextmanager
def pair(route, transport, rates=()):
    """Device copies take no time, unless `rates` has those of a model: of PCIe, and of `cma`."""
    env = {"TENSOREX_TRANSPORTS": "cuda_ipc,shm" if transport == "cuda_ipc" else transport}
    env["SIMULATED_RATES"] = json.dumps(rates)
    with ExitStack() as stack:
        keep, daemons = stack.enter_context, []
        if route == "workers":
            a = keep(Process(*COMMAND, "a", "worker", env=env))
            b = keep(Process(*COMMAND, "b", "worker", a.read_line(), env=env))
        else:
            daemons.append(keep(_Daemon("a", env=env)))
            daemons.append(keep(_Daemon("b", peers={"a": daemons[0].address}, env=env)))
            a = keep(Process(*COMMAND, "a", "client", daemons[0].address, env=env))
            b = keep(Process(*COMMAND, "b", "client", daemons[1].address, env=env))
            a.read_line()
        b.read_line()
        yield Pair([a, b], [a, b, *daemons])


def _count(cuda):
    """Have this process print its counts, and start again, at each SIGUSR1."""
    counts, post, on_message = Counter(), Threads.post, Session.on_message

    def counted_post(self, job):
        counts["thread hops"] += 1
        post(self, job)

    def counted_message(self, *record):
        message = pb.Message.FromString(record[4])
        if not message.is_reply and (kind := message.WhichOneof("body")) in _TRANSFER_CALLS:
            counts[kind] += 1
        on_message(self, *record)

    def report(*_):
        print(json.dumps(counts + cuda.api_calls))
        counts.clear()
        cuda.api_calls.clear()

    Threads.post, Session.on_message = counted_post, counted_message
    signal.signal(signal.SIGUSR1, report)


class _Stage:
    """Carries one thing at a time, at a fixed rate."""

    def __init__(self, rate):
        self._rate, self._free_at, self._lock = rate, 0.0, threading.Lock()

    def carry(self, nbytes):
        with self._lock:
            ends = self._free_at = max(self._free_at, perf_counter()) + nbytes / self._rate
        sleep(max(0.0, ends - perf_counter()))


def _model(cuda, pcie_rate, link_rate):
    pcie, link, read = (
        _Stage(pcie_rate),
        _Stage(link_rate),
        CmaManager.tensor_from_transport_options,
    )

    async def modelled_read(self, options, targets):
        require_host(targets)
        if total_size(targets) <= PROBE_BYTES.nbytes:
            return await read(self, options, targets)
        await waiters.run(partial(link.carry, total_size(targets)))

    cuda.move_bytes = lambda ends, size: pcie.carry(size)
    CmaManager.tensor_from_transport_options = modelled_read


async def _obey(cuda, name, kind, address=None):
    peers, tensors = {"a": address} if address else {}, {}
    async with tx.Worker(name, peers=peers) if kind == "worker" else tx.connect(address) as node:
        print(node.address)
        while line := await asyncio.to_thread(sys.stdin.readline):
            (nbytes, rounds), times = json.loads(line), []
            if nbytes not in tensors:
                tensors[nbytes] = cuda.new_array(0, None, (nbytes,), "u1")
            for _ in range(rounds):
                began = perf_counter()
                if name == "a":
                    await node.send("x", tensors[nbytes], to="b", mode="lend")
                else:
                    await node.recv("x", src="a", out=tensors[nbytes])
                times.append(perf_counter() - began)
            print(json.dumps(times))


if __name__ == "__main__":
    with simulate() as simulated:
        simulated.is_instant, simulated.move_bytes = True, lambda *_: None
        _count(simulated)
        if modelled := json.loads(os.environ["SIMULATED_RATES"]):
            _model(simulated, *modelled)
        if sys.argv[1] == "serve":
            main()
        else:
            asyncio.run(_obey(simulated, *sys.argv[1:]))
