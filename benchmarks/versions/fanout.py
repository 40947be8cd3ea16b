"""What a publisher sends when more and more readers fetch one version through their daemons."""

from __future__ import annotations

import itertools
import secrets
import sys
from collections.abc import Iterator
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple

from cases import MIB
from layout import figure, markdown

from versions.crew import call, crew
from versions.fanout_ranks import NBYTES, Publisher, Reader

MAX_SENT = 2.5
COUNTS = (1, 2, 4, 8)
ROUNDS = 2  # one that makes connections and one that has them; bytes hardly vary


class Sent(NamedTuple):
    """In multiples of the value's size."""

    kernel: float
    reported: float
    busiest_relay: float


def sections() -> Iterator[str]:
    token, versions, body = secrets.token_urlsafe(), itertools.count(), []
    makers = [partial(Reader, index, token) for index in range(max(COUNTS))]
    with crew([partial(Publisher, token), *makers]) as members:
        call(members[1:], "meet", *call(members[:1], "address"))
        for count in COUNTS:
            rounds = [_play(members[: 1 + count], next(versions)) for _ in range(ROUNDS)]
            worst = Sent(*map(max, zip(*rounds, strict=True)))
            print(f"fan-out to {count}: {worst.kernel:.4f}", file=sys.stderr)
            figures = [f"{worst.kernel:.4f}", f"{worst.reported:.4f}", figure(worst.busiest_relay)]
            verdict = "met" if worst.kernel <= MAX_SENT else "**missed**"
            body.append([str(count), *figures, f"≤ {MAX_SENT}", verdict])
    head = [f"Readers of {NBYTES // MIB} MiB", "Publisher's TCP bytes / size"]
    head += ["Its `bytes_sent` / size", "Busiest relay's / size", "Bound", "Verdict"]
    yield markdown(head, body, range(4))


def _play(members: list[Connection], version: int) -> Sent:
    publisher, readers = members[:1], members[1:]
    before = call(members, "bytes_sent")
    call(publisher, "publish", version)
    call(readers, "fetch", version)
    after = call(members, "bytes_sent")
    [kernel] = call(publisher, "kernel_bytes_sent")
    if len(set(call(members, "checksum"))) > 1:
        raise RuntimeError("the bytes received differ from those sent")
    reported, *relayed = (b - a for a, b in zip(before, after, strict=True))
    if kernel < max(reported, NBYTES):
        raise RuntimeError(f"the publisher's sockets show only {kernel:,} bytes")
    return Sent(kernel / NBYTES, reported / NBYTES, max(relayed) / NBYTES)
