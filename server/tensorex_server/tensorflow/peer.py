"""A TensorFlow server as a peer. The values that are pulled from it wait here for their `recv`.

TensorFlow forgets a value as it replies, and aborts the step if a request is cancelled. So a pull
outlives the call that began it, and what it brings is leased from a table like any other value.
"""

from __future__ import annotations

import asyncio
import time
from collections import Counter

from tensorex.concurrency import Waiters
from tensorex.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    ResourceExhaustedError,
    TensorexError,
    UnavailableError,
)
from tensorex.keys import Key, QueueId, Step
from tensorex.names import WorkerName
from tensorex.net.endpoint import Endpoint
from tensorex.protocol.table import HeldValue, Table
from tensorex.quantities import format_size
from tensorex.transfer.requests import ONCE, ReleaseReason, Request
from tensorex.transports import CONTROL_TRANSPORT
from tensorex.v1 import worker_pb2 as pb
from tensorex.values.payloads import Payload, tombstone
from tensorex_server.exchange.budget import Budget, Footprint, Reservation
from tensorex_server.exchange.local_requests import LocalRequest
from tensorex_server.exchange.outbox import Held, describe, log_drops
from tensorex_server.tensorflow.server import TensorFlowServer
from tensorex_server.tensorflow.tensors import payload_in

MAX_PULLS = 4096  # under way, or waiting for their `recv`


class InboxLimits:
    """Bounds the pulls from all of a worker's TensorFlow peers together."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.pulls = 0  # under way
        self.held: dict[Held, Reservation] = {}

    def add(self, held: Held, nbytes: int) -> None:
        """Its size was unknown until it came, so it is charged whether or not it fits."""
        self.held[held] = self._budget.charge(Reservation(self._budget, Footprint(nbytes), ()))

    def remove(self, held: Held) -> None:
        self._budget.release(self.held.pop(held))

    def check(self) -> None:
        remedy = "receive them, or `cleanup` their steps"
        if self.pulls + len(self.held) >= MAX_PULLS:
            raise ResourceExhaustedError(f"{MAX_PULLS} pulls from TensorFlow are open: {remedy}")
        untaken = sum(its.size.memory for held, its in self.held.items() if not held.is_leased)
        if untaken >= self._budget.limits.memory:
            raise ResourceExhaustedError(
                f"values from TensorFlow that no call took fill `memory` "
                f"({format_size(untaken)}): {remedy}"
            )


class TensorFlowPeer(TensorFlowServer):
    def __init__(
        self, endpoint: Endpoint, name: str, limits: InboxLimits, received: Counter[str]
    ) -> None:
        if endpoint.tls is not None:
            raise FailedPreconditionError(f"TLS is on, which {name} at tf:// does not speak")
        super().__init__(endpoint, name)
        self._limits, self._received = limits, received
        self.table: Table[Payload] = Table()
        self.lines: dict[QueueId, Waiters[None]] = {}
        self._pulls: dict[QueueId, asyncio.Task[None]] = {}

    def check_call(self, step: Step, *, is_plain: bool = True) -> None:
        if not (is_plain and isinstance(step, int)):
            raise InvalidArgumentError(
                f"{self} speaks TensorFlow's wire, which has only `send` and `recv` with an "
                "int for `step`: no channels, no `fetch` and no other steps"
            )

    def check_wildcard(self) -> None:
        raise InvalidArgumentError("a wildcard cannot take from tf:// peers: name the task")

    def request(
        self, key: Key, queue: QueueId, window: int, query: pb.Query | None = None
    ) -> Request:
        self.check_call(queue.step, is_plain=window == ONCE and query is None)
        # TensorFlow matches keys as text, so here the devices count.
        return _PullRequest(self, key, queue._replace(name=f"{key.src};{key.dst};{key.name}"))

    def acknowledge(self, source: WorkerName, incarnation: int, sequence: int) -> None:
        self.table.acknowledge(sequence)

    async def near_misses(self, key: Key, step: Step) -> str:
        return f"{self} is up: check the step, and that its Send has both devices in full"

    def pull(self, key: Key, queue: QueueId) -> None:
        """Ask for a queue's next value, unless it is here or on its way."""
        key = self.bind(key)
        if queue not in self._pulls and self.table.is_wanted(queue):
            self._limits.check()
            self._limits.pulls += 1
            self._pulls[queue] = self.endpoint.tasks.spawn(self._pull(key, queue))

    def _end_pull(self, queue: QueueId) -> asyncio.Task[None]:
        self._limits.pulls -= 1
        return self._pulls.pop(queue)

    async def _pull(self, key: Key, queue: QueueId) -> None:
        assert isinstance(queue.step, int)
        try:
            reply = await self.recv_tensor(key, queue.step)
        except TensorexError as error:
            self._end_pull(queue)
            line = list(self.lines.get(queue, ()))
            if isinstance(error, UnavailableError):
                await self._probe()  # or a caller's next call would count on a server that has gone
            for request in line:
                request.fail(error)
            return
        self._end_pull(queue)
        try:
            payload = payload_in(reply)
        except InvalidArgumentError as error:
            payload = tombstone(error.reworded(f"the tensor from {self} was dropped: {error}"))
        held = HeldValue(queue, key, payload, self, time.monotonic(), (self._limits.remove,))
        self._limits.add(held, nbytes := payload.descriptor.nbytes)
        self._received[CONTROL_TRANSPORT] += nbytes
        self.table.put(held)

    def drop_step(self, step: Step, error: TensorexError) -> None:
        for queue in [each for each in self._pulls if each.step == step]:
            self._end_pull(queue).cancel()
        self.table.drop_step(step, error)

    def close(self, error: TensorexError) -> None:
        super().close(error)
        for queue in list(self._pulls):
            self._end_pull(queue).cancel()
        log_drops(values := [held for held in self.table if not held.is_leased])
        for held in values:
            self.table.withdraw(held, error)

    def describe(self, stats: pb.Stats, *, in_full: bool) -> None:
        stats.leases += self.table.leases
        for held in self.table if in_full else ():
            describe(stats, held, held.key.incarnation)


class _PullRequest(LocalRequest):
    """It depends on the server only while it has no value."""

    _is_waiting = False

    def __init__(self, peer: TensorFlowPeer, key: Key, queue: QueueId) -> None:
        super().__init__(peer.table, peer.endpoint, key, queue, ONCE)
        self._peer = peer

    def start(self) -> None:
        self._peer.lines.setdefault(self.queue, Waiters())[self] = None
        self._wait()
        super().start()

    def grant(self, held: Held) -> None:
        self._stop_waiting()
        try:
            self._peer.check_incarnation(self.key, held.key.incarnation)
        except TensorexError as error:
            return self.fail(error)
        super().grant(held)

    def revoke(self, held: Held, error: TensorexError) -> None:
        self._wait()
        super().revoke(held, error)

    def _wait(self) -> None:
        if not self._is_waiting:
            self._is_waiting = True
            self._peer.watch(self)
        self._peer.ask_when_up(self._ask)

    def _stop_waiting(self) -> None:
        if self._is_waiting:
            self._is_waiting = False
            self._peer.unwatch(self)
            self._peer.when_up.pop(self._ask, None)

    def _ask(self) -> None:
        if self._is_waiting:
            try:
                self._peer.pull(self.key, self.queue)
            except TensorexError as error:
                self.fail(error)

    def _stop(self, reason: ReleaseReason) -> None:
        self._stop_waiting()
        line = self._peer.lines[self.queue]
        del line[self]
        if not line:
            del self._peer.lines[self.queue]
        super()._stop(reason)
        following = next(iter(line), None)
        if isinstance(following, _PullRequest) and following._is_waiting:
            following._wait()
