"""The speeds that tensorex aims for, each as a ratio to a peer in the same runs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from results import Cell


@dataclass(frozen=True)
class Bound:
    """At least this ratio of speeds, or at most this ratio of times, to the fastest of `peers`."""

    of: Literal["speed", "time"]
    limit: float
    peers: tuple[str, ...]

    def ratio(self, our_seconds: float, their_seconds: float) -> float:
        return their_seconds / our_seconds if self.of == "speed" else our_seconds / their_seconds

    def met(self, ratio: float) -> bool:
        return ratio >= self.limit if self.of == "speed" else ratio <= self.limit


@dataclass(frozen=True)
class Target:
    title: str
    entry: str
    case: str
    bounds: dict[str, Bound]  # by placement

    def cells(self, placement: str) -> list[Cell]:
        """tensorex's, then those of its peers."""
        entries = (self.entry, *self.bounds[placement].peers)
        return [Cell(entry, placement, self.case) for entry in entries]


def _speed(limit: float, *peers: str) -> Bound:
    return Bound("speed", limit, peers)


def _time(limit: float, *peers: str) -> Bound:
    return Bound("time", limit, peers)


def _target(title: str, entry: str, case: str, host: Bound, tcp: Bound | None = None) -> Target:
    return Target(title, entry, case, {"same-host": host} | ({"tcp": tcp} if tcp else {}))


NIXL = "nixl-tuned"
_LARGE = _speed(1.1, NIXL), _speed(1.0, "gloo", NIXL)
TARGETS = {
    "256MiB": _target("256 MiB", "tensorex", "256MiB", *_LARGE),
    "gpt2": _target("GPT-2", "tensorex", "gpt2", *_LARGE),
    "16MiB": _target("16 MiB", "tensorex", "16MiB", _speed(1.0, NIXL), _speed(1.0, "gloo")),
    "1MiB-channel": _target(
        "1 MiB on a channel", "tensorex-channel", "1MiB", _speed(0.6, NIXL), _speed(1.2, "gloo")
    ),
    "1KiB-channel": _target(
        "1 KiB one way on a channel",
        "tensorex-channel-copy",
        "1KiB",
        _time(0.75, "zmq"),
        _time(0.5, "gloo"),
    ),
    "1KiB": _target(
        "1 KiB one way by `send` and `recv`",
        "tensorex-copy",
        "1KiB",
        _time(1.0, "tensorpipe"),
        _time(1.0, "tensorpipe", "tensorpipe-basic"),  # its basic channel suits small tensors
    ),
    "tree": _target(
        "10,000 tensors as one tree", "tensorex", "10000x4KiB", _speed(0.5, NIXL), _speed(1.5, NIXL)
    ),
    "names": _target(
        "10,000 tensors under 10,000 names",
        "tensorex-names",
        "10000x4KiB",
        _speed(4.0, "grpc"),
        _speed(4.0, "grpc"),
    ),
    "give": _target(
        "256 MiB from `empty()`, given", "tensorex-give", "256MiB", _time(0.05, "memcpy")
    ),
    "daemons": _target(
        "GPT-2 through two daemons",
        "tensorex-daemons",
        "gpt2",
        _time(1.5, "tensorex"),
        _time(1.6, "tensorex"),
    ),
}


def cells_for(targets: list[Target]) -> set[Cell]:
    return {cell for each in targets for placement in each.bounds for cell in each.cells(placement)}
