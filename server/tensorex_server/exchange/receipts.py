"""Waiting until values that were sent have been received."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Awaitable

from tensorex.concurrency import reject, resolve, run_all
from tensorex.errors import TensorexError
from tensorex.names import WorkerName
from tensorex.transfer.attendance import Attendant
from tensorex_server.exchange.outbox import HeldValue
from tensorex_server.exchange.peers import Peers


class _Watch(Attendant):
    """Follows some values to one receiver."""

    def __init__(self, count: int) -> None:
        self._left = count
        self.over: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def __call__(self, ended: HeldValue) -> None:
        self._left -= 1
        if ended.outcome is not None:
            self.fail(ended.outcome.reworded(f"{ended.key.name!r} was dropped: {ended.outcome}"))
        elif not self._left:
            resolve(self.over, None)

    def fail(self, error: TensorexError) -> None:
        reject(self.over, error)


def received(consignments: list[HeldValue], peers: Peers) -> Awaitable[None]:
    """Raises if one is dropped, or its receiver is lost."""
    if len(consignments) == 1:
        return _follow(consignments, peers)
    by_receiver: dict[WorkerName, list[HeldValue]] = defaultdict(list)
    for consignment in consignments:
        by_receiver[consignment.key.dst.worker].append(consignment)
    return run_all(_follow(some, peers) for some in by_receiver.values())


async def _follow(consignments: list[HeldValue], peers: Peers) -> None:
    watch, remote = _Watch(len(consignments)), peers.other(consignments[0].key.dst.worker)
    for each in consignments:
        if each.is_over:
            watch(each)
        else:
            each.watchers += (watch,)
    if remote is not None:
        remote.enrol(watch)
    try:
        await watch.over
    finally:
        if remote is not None:
            remote.dismiss(watch)
        for each in consignments:
            each.watchers = tuple([other for other in each.watchers if other is not watch])
