"""Runs one end of the bench, and prints the report."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from functools import partial

from rich.table import Column

from tensorex.errors import InvalidArgumentError
from tensorex.net.settings import ClientOptions
from tensorex.quantities import format_size, parse_size
from tensorex_client.cli.bench.meeting import meet, require_this_host
from tensorex_client.cli.bench.rounds import Report, follow, lead
from tensorex_client.cli.stopping import run_until_stopped
from tensorex_client.cli.styles import figures, plain_console, plain_table
from tensorex_client.client import Client

COPIES = 3  # this command's, and each daemon's if they share the host
LEGEND = """\
A round is a send in copy mode, its recv and an empty reply, through both daemons.
Latency is half the median round of a tiny tensor. Every round's bytes were checked."""


def parse_sizes(text: str) -> list[int]:
    most = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // COPIES
    sizes = [parse_size("each of --sizes", each) for each in text.split(",")]
    if not all(0 < size <= most for size in sizes):
        raise InvalidArgumentError(
            f"each of --sizes must be from 1 byte to {format_size(most)} on this host, not {text!r}"
        )
    return sizes


def run_bench(
    address: str,
    other: str,
    sizes: Sequence[int] | None,
    seconds: float,
    timeout: float,
    options: ClientOptions,
) -> Report:
    """The end that has `sizes` sends."""
    talk = follow if sizes is None else partial(lead, sizes=sizes, seconds=seconds)

    async def run() -> Report:
        await require_this_host(address)
        async with Client(address, **options) as node:
            return await meet(node, other, talk, sends=sizes is not None, timeout=timeout)

    return run_until_stopped(run)


def print_report(report: Report, as_json: bool) -> None:
    if as_json:
        print(json.dumps(report))
        return
    titles = ("size", "rounds", "median ms", "worst ms", "MB/s")
    table = plain_table(*figures(*titles), Column("transport"))
    for each in report["transfers"]:
        table.add_row(
            format_size(each["bytes"]),
            f"{each['rounds']:,}",
            f"{each['median_seconds'] * 1e3:,.2f}",
            f"{each['worst_seconds'] * 1e3:,.2f}",
            f"{each['bytes_per_second'] / 1e6:,.1f}",
            each["transport"],
        )
    latency = f"{report['latency_seconds'] * 1e6:,.0f} us one way"
    console = plain_console()
    console.print(f"{report['sender']} to {report['receiver']}: {latency}", soft_wrap=True)
    console.print(table)
    console.print(LEGEND, style="dim", soft_wrap=True)
