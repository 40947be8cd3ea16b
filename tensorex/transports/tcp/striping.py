"""How many data connections a reader uses, and how it cuts a transfer among them."""

from __future__ import annotations

import os
from itertools import pairwise

from tensorex.quantities import MIB

CORES = len(os.sched_getaffinity(0))
# As many as help within one host, where cores are the limit. Any more are extra connections.
BASE_CONNECTIONS = max(2, min(4, CORES // 2))
# AWS limits a flow to 5 Gb/s, so 100 Gb/s takes 20 that never pause.
_CLOUD_CONNECTIONS = 32
MAX_STRIPE_BYTES = 32 * MIB  # the most that a small transfer waits behind a large one
_UNCUT_BYTES = 4 * MIB  # too little to be worth a second thread, unless flows are the limit
# This much takes every connection. A staged transfer's read windows have no more in flight.
_SPREAD_BYTES = 32 * MIB


def count_connections(readers: int | None, holders: int | None, *, is_remote: bool) -> int:
    """Given each end's `tcp_connections`."""
    # A core keeps up with two such flows. On two cores, more threads only slow a transfer.
    useful = min(_CLOUD_CONNECTIONS, 2 * (CORES - 2)) if is_remote else 0
    default = max(BASE_CONNECTIONS, useful)
    return min(filter(None, (readers, holders)), default=default)


def cut_stripes(nbytes: int, connections: int) -> list[tuple[int, int]]:
    """The start and end of each. They are of one size, so that the connections finish together."""
    count = max(-(-nbytes // _UNCUT_BYTES), -(-nbytes * connections // _SPREAD_BYTES))
    if count > connections:
        count = connections * -(-nbytes // (connections * MAX_STRIPE_BYTES))
    return list(pairwise(nbytes * index // count for index in range(count + 1)))
