"""The two ends of a measurement. The sender holds the clock, so the hosts' need not agree."""

from __future__ import annotations

import statistics
import time
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from tensorex.errors import TensorexError
from tensorex.quantities import format_size
from tensorex_client.cli.bench.meeting import Meeting

PING_BYTES = 8
WARM_UP_ROUNDS = 2  # they connect the transport and touch the pools' pages
MIN_ROUNDS = 3
TALLY = "tally"


class Transfer(TypedDict):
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
    transfers: list[Transfer]


async def lead(meeting: Meeting, sizes: Sequence[int], seconds: float) -> Report:
    ping = await _measure(meeting, PING_BYTES, seconds)
    report = Report(
        sender=meeting.node.name,
        receiver=meeting.other,
        latency_seconds=ping["median_seconds"] / 2,
        transfers=[await _measure(meeting, size, seconds) for size in sizes],
    )
    await meeting.say(report, "lend")  # so that it has arrived before this end cleans up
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


async def _measure(meeting: Meeting, size: int, seconds: float) -> Transfer:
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
    return Transfer(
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
