"""What two connected daemons cost once their traffic has stopped."""

from __future__ import annotations

import asyncio
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack
from pathlib import Path

import uvloop
from adapters.tensorex_daemons import daemon_flags
from cases import CASES, GAP, MIB, arena, carve, checksum
from resident import resident_mib

import tensorex as tx
from probes.finding import Finding
from tensorex_server.cli.children import ChildDaemon

MAX_CPU_PERCENT, MAX_MIB = 1.0, 100.0
SETTLE_SECONDS = 63.0  # time for a pool to free its idle slabs
WATCH_SECONDS = 10.0  # the kernel counts in ticks of 10 ms, so this resolves 0.1%
TRAFFIC = {"1KiB": 200, "1MiB": 20, "256MiB": 2, "10000x4KiB": 2}  # values of each case
CPU, MEMORY = "idle daemon, CPU", "idle daemon, resident memory"


def probe(placement: str, wanted: Callable[[str], bool]) -> Iterator[Finding]:
    if wanted(CPU) or wanted(MEMORY):
        yield from uvloop.run(_watch(placement))


def _both(values: list[float]) -> str:
    return "sender {:.1f}, receiver {:.1f}".format(*values)


async def _watch(placement: str) -> list[Finding]:
    token = secrets.token_urlsafe()
    async with AsyncExitStack() as stack:
        daemons = [
            stack.enter_context(ChildDaemon(name, *daemon_flags(placement, rank), token=token))
            for rank, name in enumerate(("sender", "receiver"))
        ]
        sender, receiver = [
            await stack.enter_async_context(tx.connect(await daemon.address(), token=token))
            for daemon in daemons
        ]
        await sender.add_peer(receiver.name, receiver.address)
        await _traffic(sender, receiver)
        await asyncio.sleep(SETTLE_SECONDS)

        pids = [daemon.process.pid for daemon in daemons]
        start, before = time.monotonic(), {pid: _cpu_seconds(pid) for pid in pids}
        await asyncio.sleep(WATCH_SECONDS)
        took = time.monotonic() - start
        percents = [100 * (_cpu_seconds(pid) - used) / took for pid, used in before.items()]
        mibs = [resident_mib([pid]) for pid in before]
        if not any(peer.connected for peer in (await sender.stats()).peers):
            raise RuntimeError("the daemons did not stay connected")
        pools = [(await node.stats()).pool_bytes / MIB for node in (sender, receiver)]
    return [
        Finding(CPU, max(percents), MAX_CPU_PERCENT, "% of a core", _both(percents)),
        Finding(MEMORY, max(mibs), MAX_MIB, "MiB", f"{_both(mibs)}; slabs: {_both(pools)}"),
    ]


async def _traffic(sender: tx.Node, receiver: tx.Node) -> None:
    """Every kind of value by name and on a channel, so that all that they start is running."""
    async with (
        receiver.receiver("channel", src=sender.name) as outlet,
        sender.sender("channel", to=receiver.name) as inlet,
    ):
        for name, count in TRAFFIC.items():
            sizes = CASES[name].sizes
            value = carve(arena(sum(sizes) + GAP * len(sizes)), sizes)
            sent = checksum(value)
            for _ in range(count):
                await sender.send("named", value, to=receiver.name)
                named = checksum(await receiver.recv("named", src=sender.name))
                _, result = await asyncio.gather(inlet.send(value), outlet.recv())
                if not sent == named == checksum(result):
                    raise RuntimeError(f"{name}: the bytes received differ from those sent")
    await sender.flush()


def _cpu_seconds(pid: int) -> float:
    after_name = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    user, system = after_name[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
