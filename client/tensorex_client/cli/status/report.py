"""A worker's state and rates, as plain data."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from tensorex.errors import DeadlineExceededError
from tensorex.stats import Stats, ValueStats, WaiterStats
from tensorex_client.client import Client

Report = dict[str, Any]


async def reports(
    address: str, credentials: Any, interval: float, timeout: float, *, watch: bool
) -> AsyncIterator[Report]:
    async with Client(address, transports=["grpc"], connect_timeout=timeout, **credentials) as node:
        before, then = await _stats(node, timeout), time.monotonic()
        while True:
            await asyncio.sleep(interval)
            after, now = await _stats(node, timeout), time.monotonic()
            yield {"name": node.name, "address": address} | _describe(before, after, now - then)
            if not watch:
                return
            before, then = after, now


async def _stats(node: Client, timeout: float) -> Stats:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            return await node.stats()
    raise DeadlineExceededError(
        f"{node.name} did not answer within {timeout:g} s: its event loop may be blocked"
    )


def _describe(before: Stats, stats: Stats, seconds: float) -> Report:
    def rate(now: int, then: int) -> float:
        return max(0, now - then) / seconds  # a restart sets the counts back

    received = stats.bytes_received.items()
    return {
        "memory": stats.memory,
        "buffered_bytes": stats.buffered_bytes,
        "buffered_device_bytes": stats.buffered_device_bytes,
        "leases": stats.leases,
        "bytes_sent": stats.bytes_sent,
        "bytes_received": dict(received),
        "sent_per_second": rate(stats.bytes_sent, before.bytes_sent),
        "received_per_second": {n: rate(now, before.bytes_received[n]) for n, now in received},
        "peers": [vars(peer) | {"refused": dict(peer.refused)} for peer in stats.peers],
        "waiters": sorted(map(_entry, stats.waiting), key=lambda each: -each["age"]),
        "values": sorted(map(_entry, stats.values), key=lambda each: -each["age"]),
        "versions": list(map(vars, stats.versions)),
    }


def _entry(each: ValueStats | WaiterStats) -> Report:
    key = each.key
    ends = {"name": key.name, "src": str(key.src.worker), "dst": str(key.dst.worker)}
    return ends | vars(each) | {"key": str(key)}
