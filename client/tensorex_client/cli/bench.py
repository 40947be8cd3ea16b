"""`tensorex bench`: measures the link between two running daemons, with a command beside each.

Only the sender reads a clock, so the hosts' clocks need not agree.
"""

from __future__ import annotations

import json
import os
import statistics
import time
import zlib
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray
from rich.table import Column, Table

from tensorex.errors import (
    InvalidArgumentError,
    TensorexError,
)
from tensorex.net.settings import ClientOptions
from tensorex.quantities import format_size, parse_size
from tensorex.quoting import printable
from tensorex.transports.rdma.device.nics import natural_order
from tensorex_client.cli.console import figures, plain_console, plain_table, run_until_stopped
from tensorex_client.cli.meeting import Meeting, meet, require_this_host
from tensorex_client.client import Client

PING_BYTES = 8
WARM_UP_ROUNDS = 2  # they connect the transport and touch the pools' pages
MIN_ROUNDS = 3
TALLY, NIC_TALLY = "tally", "tally by NIC"
COPIES = 3  # this command's, and each daemon's if they share the host
LEGEND = """\
A round is a send in copy mode, its recv and an empty reply, through both daemons.
Latency is half the median round of a tiny tensor. Every round's bytes were checked."""


class Measurement(TypedDict):
    bytes: int
    rounds: int
    median_seconds: float
    worst_seconds: float
    bytes_per_second: float
    transport: str
    nic_bytes: dict[str, int]  # what each of the receiver's RDMA devices took in those rounds


class Report(TypedDict):
    """Plain data, because it travels to the receiver and is printed as JSON."""

    sender: str
    receiver: str
    latency_seconds: float
    transfers: list[Measurement]


async def lead(meeting: Meeting, sizes: Sequence[int], seconds: float) -> Report:
    ping = await _measure(meeting, PING_BYTES, seconds)
    report = Report(
        sender=meeting.node.name,
        receiver=meeting.other,
        latency_seconds=ping["median_seconds"] / 2,
        transfers=[await _measure(meeting, size, seconds) for size in sizes],
    )
    await meeting.say(report, "lend")  # so that it arrives before this end cleans up
    return report


async def follow(meeting: Meeting) -> Report:
    while True:
        heard = await meeting.hear()
        if isinstance(heard, np.ndarray):
            await meeting.say(None)  # stops the sender's clock
            await meeting.hear()  # it has stopped, so the checksum takes no core from the round
            await meeting.say(_checksum(heard))
        elif heard == TALLY:
            # The extra key says that this command, unlike the first release's, knows both.
            await meeting.say({**(await meeting.node.stats()).bytes_received, NIC_TALLY: 0})
        elif heard == NIC_TALLY:
            await meeting.say(dict((await meeting.node.stats()).nic_bytes_received))
        else:
            report: Report = heard
            return report
        del heard  # hands the memory back to the pool before the next value needs it


async def _measure(meeting: Meeting, size: int, seconds: float) -> Measurement:
    payload = np.random.default_rng().integers(256, size=size, dtype=np.uint8)
    for _ in range(WARM_UP_ROUNDS):
        await _round(meeting, payload)
    before, nics_before = await _tally(meeting)
    times: list[float] = []
    end = time.monotonic() + seconds
    while len(times) < MIN_ROUNDS or time.monotonic() < end:
        times.append(await _round(meeting, payload))
    after, nics_after = await _tally(meeting)
    carried = after - before
    median = statistics.median(times)
    return Measurement(
        bytes=size,
        rounds=len(times),
        median_seconds=median,
        worst_seconds=max(times),
        bytes_per_second=size / median,
        transport=max(carried, key=carried.__getitem__, default="unknown"),
        nic_bytes={nic: count - nics_before[nic] for nic, count in nics_after.items()},
    )


async def _round(meeting: Meeting, payload: NDArray[np.uint8]) -> float:
    payload += 1  # so that recycled memory cannot pass for this round's bytes
    start = time.perf_counter()
    await meeting.say(payload)
    await meeting.hear()
    took = time.perf_counter() - start
    await meeting.say(None)
    if _checksum(payload) != await meeting.hear():
        raise TensorexError(f"a tensor of {format_size(payload.nbytes)} arrived changed")
    return took


async def _tally(meeting: Meeting) -> tuple[Counter[str], Counter[str]]:
    """What the receiving worker has counted so far, by transport and by NIC."""
    await meeting.say(TALLY)
    by_transport = Counter(await meeting.hear())
    if NIC_TALLY not in by_transport:
        return by_transport, Counter()
    await meeting.say(NIC_TALLY)
    return by_transport, Counter(await meeting.hear())


def _checksum(tensor: NDArray[Any]) -> tuple[int, int]:
    return tensor.nbytes, zlib.crc32(tensor.data)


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
    if any(each.get("nic_bytes") for each in report["transfers"]):
        console.print(_nic_table(report))
    console.print(LEGEND, style="dim", soft_wrap=True)


def _nic_table(report: Report) -> Table:
    transfers = report["transfers"]
    titles = (f"MB at {format_size(each['bytes'])}" for each in transfers)
    table = plain_table(Column("receiver's NIC"), *figures(*titles))
    for nic in sorted({nic for each in transfers for nic in each["nic_bytes"]}, key=natural_order):
        counts = (f"{each['nic_bytes'].get(nic, 0) / 1e6:,.1f}" for each in transfers)
        table.add_row(printable(nic), *counts)
    return table
