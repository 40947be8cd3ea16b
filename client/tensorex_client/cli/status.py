"""`tensorex status`: a worker's state and rates, printed as tables or as JSON."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Column
from rich.text import Text

from tensorex.errors import DeadlineExceededError
from tensorex.quantities import format_size
from tensorex.quoting import printable
from tensorex.stats import Stats, ValueStats, WaiterStats
from tensorex_client.cli.console import plain_console, plain_table
from tensorex_client.client import Client

Report = dict[str, Any]
MOST_LIVE_ROWS = 20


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


async def show(reports: AsyncIterator[Report], *, as_json: bool, live: bool) -> None:
    console = plain_console()
    if as_json:
        async for report in reports:
            print(json.dumps(report), flush=True)
    elif live and console.is_terminal:
        with Live(console=console, auto_refresh=False) as screen:
            async for report in reports:
                screen.update(Group(*_render(report, MOST_LIVE_ROWS)), refresh=True)
    else:
        async for report in reports:
            console.print(Group(*_render(report, None)))


def _render(report: Report, most: int | None) -> Iterator[RenderableType]:
    rates = report["received_per_second"]
    by = ", ".join(f"{_rate(rate)} by {name}" for name, rate in rates.items() if rate)
    yield Text(
        f"{report['name']} at {report['address']} holds {format_size(report['buffered_bytes'])} "
        f"of {format_size(report['memory'])}\n"
        f"sending {_rate(report['sent_per_second'])}, receiving {by or _rate(0)}"
    )
    yield from _table(["Peer", "Address", "State", "Reads by", "Messages by"], _peers(report), most)
    notes: dict[str, list[str]] = {}
    for peer in report["peers"]:
        for name, reason in peer["refused"].items():
            notes.setdefault(f"no {name}: {reason}", []).append(peer["name"])
        if peer["problem"]:
            notes.setdefault(peer["problem"], []).append(peer["name"])
    for note, names in notes.items():
        yield Text(printable(f"{', '.join(names)}: {note}"))
    waiters = [_row(each) for each in report["waiters"]]
    yield from _table(["Waiter", "From", "To", "Step", "Age"], waiters, most)
    values = [
        [*_row(each), format_size(each["nbytes"]), "being read" if each["leased"] else "held"]
        for each in report["values"]
    ]
    yield from _table(["Value", "From", "To", "Step", "Age", "Size", "State"], values, most)
    versions = [
        [each["name"], str(each["version"]), format_size(each["nbytes"])]
        for each in report["versions"]
    ]
    yield from _table(["Published", "Version", "Size"], versions, most)


def _peers(report: Report) -> list[list[str]]:
    return [
        [
            peer["name"],
            peer["address"] or "unknown",
            "connected" if peer["connected"] else "absent",
            peer["transport"] or "",
            peer["wire"] or "",
        ]
        for peer in report["peers"]
    ]


def _row(each: Report) -> list[str]:
    return [each["name"], each["src"], each["dst"], repr(each["step"]), f"{each['age']:.1f} s"]


def _rate(nbytes: float) -> str:
    return f"{format_size(round(nbytes))}/s"


def _table(
    titles: Iterable[str], rows: Sequence[Sequence[str]], most: int | None
) -> Iterator[RenderableType]:
    if rows:
        table = plain_table(*(Column(title, overflow="fold") for title in titles))
        for row in rows[:most]:
            table.add_row(*(Text(printable(cell)) for cell in row))
        yield table
    if most is not None and len(rows) > most:
        yield Text(f"and {len(rows) - most} more")
