"""Takes scarce memory back from transfers that have stalled, while others wait for it."""

from __future__ import annotations

import asyncio
import math
from functools import partial

from tensorex.names import WorkerName
from tensorex.net.session import Session
from tensorex.v1 import worker_pb2 as pb
from tensorex_server.exchange.core import Exchange
from tensorex_server.exchange.local_requests import QueryRequest
from tensorex_server.rpc.served_requests import ServedRequest, ServedRequests

ROUND_SECONDS = 0.1


class StallWatch:
    """A party has stalled if its loop does not answer a ping. One that is only slow does."""

    def __init__(self, exchange: Exchange, served: ServedRequests) -> None:
        self._endpoint, self._served = exchange.endpoint, served
        self._peers, self._cache = exchange.peers, exchange.cache
        self._headroom = exchange.outbox.budget.headroom
        allocator = self._endpoint.allocator
        self._staging = allocator.outbound.limiter, allocator.devices.staging_limiter
        self._headroom.on_wait = self._begin
        for limiter in self._staging:
            limiter.on_wait = self._begin
        self._task: asyncio.Task[None] | None = None
        # Counted in rounds, so that the time for which this loop was busy is not held against it.
        self._unanswered: dict[Session, int] = {}

    def _begin(self) -> None:
        if (self._task is None or self._task.done()) and not self._endpoint.stopped:
            self._task = self._endpoint.tasks.spawn(self._watch())

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(ROUND_SECONDS)
            needs_headroom = self._headroom.is_contended
            needs_staging = any(limiter.is_contended for limiter in self._staging)
            if not (needs_headroom or needs_staging):
                return
            for session in self._unanswered:
                self._unanswered[session] += 1
            for served in list(self._served.open.values()):
                holds_headroom = needs_headroom and served.holds_headroom
                is_in_the_way = holds_headroom or (needs_staging and served.stages)
                if is_in_the_way and self._has_stalled(self._parties(served), served.patience):
                    served.give_way()
            for chunk in self._cache.loading() if needs_headroom else ():
                if self._has_stalled(self._sessions(chunk.source), chunk.patience):
                    chunk.give_way()

    def _parties(self, served: ServedRequest) -> list[Session]:
        """The receiver, and the source of a value that is being relayed."""
        lease = None if isinstance(served.request, QueryRequest) else served.request.oldest
        return [served.connection.session, *(self._sessions(lease.source) if lease else ())]

    def _sessions(self, worker: WorkerName) -> list[Session]:
        peer = self._peers.other(worker)
        return [each.session for each in peer.connections[:1]] if peer else []

    def _has_stalled(self, parties: list[Session], patience: float) -> bool:
        return ROUND_SECONDS * max(map(self._ping, parties), default=0) >= patience

    def _ping(self, session: Session) -> float:
        """Returns for how many rounds it has not answered."""
        if session.closed:  # its request stays, in case its ack comes on another connection
            return math.inf
        if session not in self._unanswered:
            self._unanswered[session] = 0
            session.ask(partial(self._on_answer, session), ping=pb.Nothing())
        return self._unanswered.get(session, 0)

    def _on_answer(self, session: Session, _: pb.Message | None) -> None:
        del self._unanswered[session]
