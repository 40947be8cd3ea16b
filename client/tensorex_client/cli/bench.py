"""`tensorex bench`: measures the link between two running daemons, with a command beside each.

The two commands meet in a step of their own, and leave nothing on their workers when they end.
Only the sender reads a clock, so the hosts' clocks need not agree.
"""

from __future__ import annotations

import asyncio
import errno
import json
import os
import secrets
import socket
import statistics
import time
import zlib
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict, TypeVar

import numpy as np
from numpy.typing import NDArray
from rich.table import Column

from tensorex.api.calls import Mode
from tensorex.api.node import Node
from tensorex.errors import (
    AbortedError,
    DeadlineExceededError,
    InvalidArgumentError,
    TensorexError,
)
from tensorex.names import DeviceName
from tensorex.net.addresses import Address
from tensorex.net.settings import ClientOptions
from tensorex.quantities import format_size, parse_size
from tensorex_client.cli.console import figures, plain_console, plain_table, run_until_stopped
from tensorex_client.client import Client

T = TypeVar("T")
NAME = "tensorex-bench"
FINISH_SECONDS = 0.5
CLEANUP_SECONDS = 3.0


@dataclass(frozen=True)
class Meeting:
    """One end of a conversation, in a step that nothing else uses."""

    node: Node
    other: str
    step: str
    timeout: float

    async def say(self, value: Any, mode: Mode = "copy") -> None:
        # The ttl frees the value even if this command is killed.
        await self.node.send(
            NAME,
            value,
            to=self.other,
            step=self.step,
            mode=mode,
            ttl=self.timeout,
            timeout=self.timeout,
        )

    async def hear(self) -> Any:
        return await self.node.recv(NAME, src=self.other, step=self.step, timeout=self.timeout)


async def meet(
    node: Node,
    other: str,
    talk: Callable[[Meeting], Coroutine[Any, Any, T]],
    *,
    sends: bool,
    timeout: float,
) -> T:
    """Wait for the command beside `other`, and run this end's `talk` with it."""
    other = str(DeviceName.parse(other).worker)
    if other == node.name:
        raise InvalidArgumentError(f"the daemon at {node.address} is {other}: name the other end")
    meeting = Meeting(node, other, await _agree_on_step(node, other, sends, timeout), timeout)
    talking = asyncio.create_task(talk(meeting))
    # Nothing is sent under this name, so the call ends only when the other end cleans up or dies.
    # An abort would say so too, but every worker of the job would have to remember it.
    peer_left = asyncio.create_task(node.recv(f"{NAME}-parted", src=other, step=meeting.step))
    try:
        await asyncio.wait([talking, peer_left], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([talking], timeout=FINISH_SECONDS)  # it may have left after success
        return talking.result() if talking.done() else peer_left.result()
    except AbortedError as error:
        raise error.reworded(f"the bench at {other} stopped early ({error})") from None
    finally:
        talking.cancel()
        peer_left.cancel()
        await asyncio.gather(talking, peer_left, return_exceptions=True)
        with suppress(TensorexError, TimeoutError):  # a daemon that is gone holds nothing
            await asyncio.wait_for(node.cleanup(meeting.step), CLEANUP_SECONDS)


async def _agree_on_step(node: Node, other: str, sends: bool, timeout: float) -> str:
    try:
        if not sends:
            return str(await node.recv(NAME, src=other, timeout=timeout))
        step = f"{NAME}-{secrets.token_hex(8)}"
        # Lent, so that the invitation ends with this command and no later one can find it.
        await node.send(NAME, step, to=other, mode="lend", timeout=timeout)
        return step
    except DeadlineExceededError as error:
        if any(peer.name == other and peer.connected for peer in (await node.stats()).peers):
            flag = "--from" if sends else "--to"
            remedy = f"run `tensorex bench ADDRESS {flag} {node.name}` on its host"
        else:
            remedy = f"{node.name} is not connected to a worker of that name"
        raise error.reworded(f"no answer from {other} in {timeout:g} s: {remedy}") from None


async def require_this_host(address: str) -> None:
    """Refuse a daemon elsewhere: the hop to it would pass for part of the link."""
    try:
        candidates = await Address.parse("the daemon's address", address).resolve()
    except OSError as error:
        raise InvalidArgumentError(f"cannot resolve {address}: {error.strerror}") from None
    if not any(_is_own(candidate.host) for candidate in candidates):
        raise InvalidArgumentError(
            f"{address} is on another host, and the hop to it would be timed too: "
            "run this command on the daemon's host"
        )


def _is_own(host: str) -> bool:
    """Only this host's own addresses can be bound."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as sock:
            sock.bind((host, 0))
    except OSError as error:
        return error.errno != errno.EADDRNOTAVAIL
    return True


PING_BYTES = 8
WARM_UP_ROUNDS = 2  # they connect the transport and touch the pools' pages
MIN_ROUNDS = 3
TALLY = "tally"


class Measurement(TypedDict):
    bytes: int
    rounds: int
    median_seconds: float
    worst_seconds: float
    bytes_per_second: float
    transport: str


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
            await meeting.say(dict((await meeting.node.stats()).bytes_received))
        else:
            report: Report = heard
            return report
        del heard  # hands the memory back to the pool before the next value needs it


async def _measure(meeting: Meeting, size: int, seconds: float) -> Measurement:
    payload = np.random.default_rng().integers(256, size=size, dtype=np.uint8)
    for _ in range(WARM_UP_ROUNDS):
        await _round(meeting, payload)
    before = await _tally(meeting)
    times: list[float] = []
    end = time.monotonic() + seconds
    while len(times) < MIN_ROUNDS or time.monotonic() < end:
        times.append(await _round(meeting, payload))
    carried = await _tally(meeting) - before
    median = statistics.median(times)
    return Measurement(
        bytes=size,
        rounds=len(times),
        median_seconds=median,
        worst_seconds=max(times),
        bytes_per_second=size / median,
        transport=max(carried, key=carried.__getitem__, default="unknown"),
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


async def _tally(meeting: Meeting) -> Counter[str]:
    """What the receiving worker has counted so far, by transport."""
    await meeting.say(TALLY)
    return Counter(await meeting.hear())


def _checksum(tensor: NDArray[Any]) -> tuple[int, int]:
    return tensor.nbytes, zlib.crc32(tensor.data)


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
