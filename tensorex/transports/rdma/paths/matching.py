"""Decides which pairs of devices carry a read, and what share each gets. It does no I/O."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from tensorex.quantities import GIB, KIB, MIB
from tensorex.v1.rdma_pb2 import RdmaDevices

T = TypeVar("T")
# A NIC moves less than this in about the time that it takes to ask for a read window.
LEAST_STRIPE_BYTES = 32 * MIB
_AMPLE_STRIPE_BYTES = 128 * MIB  # beyond one for each path, stripes are no smaller than this
_MOST_STRIPE_BYTES = 2 * GIB  # looking up its registrations holds the loop for a millisecond
_LEAST_STRIPES = 4  # so that registering one overlaps reading another, even on one path
_ROUNDS = range(1, 9)  # stripes for each turn of a path, unless they would be too large
_FINEST_SHARE = 4  # shares are counted in this fraction of the slowest path's rate
_MOST_TURNS = 16  # of one path in a schedule


class DevicePair(NamedTuple):
    """The device at each end of a path, as that end numbers them."""

    reader: int
    holder: int


class Candidate(NamedTuple):
    devices: DevicePair
    distance: tuple[int, int]
    reader_rate: int
    holder_rate: int


def candidates(own: RdmaDevices, holders: RdmaDevices) -> list[Candidate]:
    """Every pair on one link layer, the best first.

    If one end must use a far NIC, that is the reader, since PCIe carries writes over a distance
    better than reads. NICs with the same name come first, as they are usually on the same rail.
    A device without a name is the first release's, of which nothing is known.
    """
    pairs = [
        (mine, theirs)
        for mine in own.devices
        for theirs in holders.devices
        if mine.infiniband == theirs.infiniband or not theirs.name
    ]
    pairs.sort(key=lambda pair: pair[0].name != pair[1].name)
    found = (
        Candidate(
            DevicePair(mine.number, theirs.number),
            (mine.distance + theirs.distance, theirs.distance),
            max(mine.megabits_per_second, 1),
            max(theirs.megabits_per_second, 1),
        )
        for mine, theirs in pairs
    )
    return sorted(found, key=lambda each: each.distance)


def match(usable: Iterable[Candidate], most: int | None) -> dict[DevicePair, int]:
    """Of the nearest candidates, enough to fill their devices, with the rate that each gets."""
    rates: dict[DevicePair, int] = {}
    readers: dict[int, int] = {}  # the rate that each device has left
    holders: dict[int, int] = {}
    nearest = None
    for devices, distance, reader_rate, holder_rate in usable:
        if len(rates) == most or distance != (nearest := nearest or distance):
            break
        if rate := min(
            readers.setdefault(devices.reader, reader_rate),
            holders.setdefault(devices.holder, holder_rate),
        ):
            rates[devices] = rate
            readers[devices.reader] -= rate
            holders[devices.holder] -= rate
    return rates


def interleave(rates: dict[T, int]) -> list[T]:
    """A schedule: each path as often as its rate deserves, with its turns evenly spaced."""
    unit = max(min(rates.values()) / _FINEST_SHARE, max(rates.values()) / _MOST_TURNS)
    shares = {path: round(rate / unit) for path, rate in rates.items()}
    common = math.gcd(*shares.values())
    turns = [
        ((turn + 0.5) / share, path)
        for path, share in shares.items()
        for turn in range(share // common)
    ]
    return [path for _, path in sorted(turns, key=lambda turn: turn[0])]


def stripe_size(nbytes: int, schedule: Sequence[object]) -> int:
    """Few stripes cost few round trips. Many let more of the registering overlap the reading."""
    turns = len(schedule)
    rounds = min(max(nbytes // (turns * _AMPLE_STRIPE_BYTES), _ROUNDS[0]), _ROUNDS[-1])
    rounds = max(rounds, -(-nbytes // (turns * _MOST_STRIPE_BYTES)))
    count = min(max(rounds * turns, _LEAST_STRIPES), max(nbytes // LEAST_STRIPE_BYTES, 1))
    if count > turns:
        count -= count % turns  # or some paths would work on alone at the end
    return -(-nbytes // (count * 4 * KIB)) * 4 * KIB
