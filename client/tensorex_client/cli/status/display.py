"""Prints reports as tables or as JSON."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence

import uvloop
from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Column
from rich.text import Text

from tensorex.quantities import format_size
from tensorex_client.cli.status.report import Report
from tensorex_client.cli.styles import plain_console, plain_table
from tensorex_client.cli.terminal import printable

MOST_LIVE_ROWS = 20


def show(reports: AsyncIterator[Report], *, as_json: bool, live: bool) -> None:
    console = plain_console()

    async def print_each() -> None:
        async for report in reports:
            if as_json:
                print(json.dumps(report), flush=True)
            else:
                console.print(Group(*_render(report, None)))

    async def redraw() -> None:
        with Live(console=console, auto_refresh=False) as screen:
            async for report in reports:
                screen.update(Group(*_render(report, MOST_LIVE_ROWS)), refresh=True)

    uvloop.run(redraw() if live and console.is_terminal and not as_json else print_each())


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
