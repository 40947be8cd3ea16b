"""What an adapter implements, and what the runner gives it."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
Tensor = NDArray[np.float32]
HOST = "127.0.0.1"
TIMEOUT_S = 30


@dataclass(frozen=True)
class Context:
    rank: int  # 0 sends the payload and holds the clock; 1 receives and replies
    placement: str  # "same-host" or "tcp"
    options: dict[str, str]
    scratch: Path  # a private folder that both ranks see
    pipe: Connection  # to the other rank
    out_arena: Tensor  # every outgoing tensor is a view of this
    in_arena: Tensor  # every preallocated destination is a view of this
    baseline_mib: float  # resident memory with the arenas, before the adapter was created

    def swap(self, value: Any = None) -> Any:
        """Trade a small value with the other rank; also a barrier."""
        if self.rank == 0:
            self.pipe.send(value)
            return self.pipe.recv()
        theirs = self.pipe.recv()
        self.pipe.send(value)
        return theirs

    def agree(self, value: T) -> T:
        """Rank 0's value, on both ranks."""
        theirs: T = self.swap(value)
        return value if self.rank == 0 else theirs


class Peer:
    """One end of a link. Only the rounds inside play() are timed."""

    package: ClassVar[str]  # distribution whose version is reported
    preallocated = True  # False: the peer allocates on each receive
    local: ClassVar[bool] = False  # True: rank 0 delivers to itself, with no reply

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self.outbox: list[Tensor] = []
        self.inbox: list[Tensor] = []
        self.received: Sequence[Tensor] = []  # set by peers that are not preallocated
        self.helper_pids: list[int] = []  # other processes whose memory counts as this rank's

    def prepare(self, outbox: list[Tensor], inbox: list[Tensor]) -> None:
        """Take the tensors of the next case."""
        self.outbox, self.inbox = outbox, inbox

    def send(self) -> None:
        raise NotImplementedError

    def recv(self) -> None:
        raise NotImplementedError

    def request(self) -> None:
        """Rank 0: deliver the outbox and wait for the reply."""
        self.send()
        self.recv()

    def respond(self) -> None:
        """Rank 1: wait for the whole payload, then reply."""
        self.recv()
        self.send()

    def play(self, rounds: int) -> list[float]:
        """Run this rank's side of some rounds, and return the seconds of each."""
        step = self.request if self.ctx.rank == 0 else self.respond
        times = []
        for _ in range(rounds):
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
        return times

    def settle(self) -> None:
        """After the last round, do what the other rank needs to finish and write to the pipe."""

    def collect(self) -> Sequence[Tensor]:
        """Hand over what the last round delivered, and forget what the peer allocated."""
        received, self.received = self.received, []
        return self.inbox if self.preallocated else received

    def close(self) -> None:
        """Release the link."""


class ServedPeer(Peer):
    """A peer whose own server threads reply, and which allocates what it receives."""

    preallocated = False

    def respond(self) -> None:
        pass
