"""Receiving from any task of a job.

Each task says once when it has a value, and joins a line. A call asks only the task at the head of
the line, which then starts again from the back. So the turns are fair, a value costs the same
however many tasks there are, and nothing is leased that no call is waiting for. A line for
a step watches only the tasks that its name's `StepIndex` has heard of in that step.
"""

from __future__ import annotations

import asyncio
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain

from tensorex.errors import TensorexError
from tensorex.keys import Key, QueueId, Step, queue_of, step_to_wire
from tensorex.names import DeviceName, WorkerName
from tensorex.net.endpoint import Endpoint
from tensorex.protocol.states import UNCLAIMED
from tensorex.protocol.table import Table
from tensorex.transfer.leases import Doubt, Lease
from tensorex.transfer.requests import ONCE, RETURNS, Listener, ReleaseReason, Request
from tensorex.v1 import worker_pb2 as pb
from tensorex.values.payloads import Payload
from tensorex_server.exchange.local_requests import LocalRequest
from tensorex_server.exchange.peers import Peers
from tensorex_server.exchange.step_index import StepIndex, hash_of

MAX_IDLE_LINES = 1024
INDEX_ENTRIES = 16_384  # shared among the names
# How long a call waits for a silent task before it looks for another. It doubles each time that
# the call moves on, so that one of many slow tasks gets to answer.
LEAST_TIMEOUT, MOST_TIMEOUT = 0.1, 10.0
WAIT_RATIO = 4  # a line works this many times as long as it waits for tasks that it passed over
IF_PRESENT = pb.Query(if_present=pb.Nothing())


class Wildcards:
    def __init__(
        self, endpoint: Endpoint, own: WorkerName, table: Table[Payload], peers: Peers
    ) -> None:
        self.endpoint, self.own, self.table, self.peers = endpoint, own, table, peers
        self._lines: OrderedDict[QueueId, _Line] = OrderedDict()  # least recently used first
        self.lines_made = 0
        self._by_name: OrderedDict[QueueId, _StepLines] = OrderedDict()  # likewise

    def request(self, key: Key, queue: QueueId) -> Request:
        if queue not in self._lines and queue._replace(step=None) not in self._by_name:
            for peer in self.peers.in_job(queue.source.job):
                peer.check_wildcard()
        return _AnyTaskRequest(self, key, queue)

    def line(self, key: Key, queue: QueueId) -> _Line:
        line = self._lines.pop(queue, None)
        if len(self._lines) >= MAX_IDLE_LINES:
            oldest = next((each for each, its in self._lines.items() if not its.calls), None)
            if oldest is not None:
                self._close(oldest)
        self._lines[queue] = line = line or self._open(key, queue)
        return line

    def _open(self, key: Key, queue: QueueId) -> _Line:
        line = _Line(self, key, queue.step)
        if queue.step is None:
            for name in self._in_turn([self.own, *self.peers.connected()]):
                line.watch(name)
            return line
        steps = self._step_lines(key, queue._replace(step=None))
        steps.lines.setdefault(hash_of(queue.step), []).append(line)
        holders = dict.fromkeys(steps.index.holders(queue.step))
        own = [self.own] if self.own.job == queue.source.job else []
        for name in self._in_turn(list(dict.fromkeys([*own, *holders, *steps.index.unindexed]))):
            if name in holders or (
                name == self.own and self.table.has_waiting(line.queue_at(name))
            ):
                line.add_ready(name)
            else:
                line.watch(name)
        return line

    def _in_turn(self, names: list[WorkerName]) -> list[WorkerName]:
        """Lines that last for one call, as in steps of their own, take turns to go first."""
        self.lines_made += 1
        first = self.lines_made % len(names) if names else 0
        return names[first:] + names[:first]

    def _step_lines(self, key: Key, name: QueueId) -> _StepLines:
        steps = self._by_name.pop(name, None) or _StepLines(self.peers, key, self._allowance)
        if len(self._by_name) >= MAX_IDLE_LINES:
            oldest = next((each for each, its in self._by_name.items() if not its.lines), None)
            if oldest is not None:
                self._by_name.pop(oldest).index.close()
        self._by_name[name] = steps
        return steps

    def _allowance(self) -> int:
        return INDEX_ENTRIES // len(self._by_name)

    def _close(self, queue: QueueId) -> None:
        (line := self._lines.pop(queue)).close()
        if queue.step is not None:
            lines = self._by_name[queue._replace(step=None)].lines
            lines[hashed := hash_of(queue.step)].remove(line)
            if not lines[hashed]:
                del lines[hashed]

    def welcome(self, name: WorkerName) -> None:
        for queue, line in self._lines.items():
            if queue.step is None:
                line.watch(name)
        for steps in self._by_name.values():
            steps.index.follow(name)

    def drop_step(self, step: Step) -> None:
        for queue in [each for each in self._lines if each.step == step]:
            self._close(queue)


class _StepLines:
    """The lines of one name that have a step, by that step's hash."""

    def __init__(self, peers: Peers, key: Key, allowance: Callable[[], int]) -> None:
        self.lines: dict[int, list[_Line]] = {}
        self.index = StepIndex(peers, replace(key, incarnation=0), self._hear, allowance)

    def _hear(self, step_hash: int | None, name: WorkerName) -> None:
        if step_hash is None:
            for line in chain.from_iterable(self.lines.values()):
                line.watch(name)
        else:
            for line in list(self.lines.get(step_hash, ())):
                line.add_ready(name)


class _Patience:
    """Waits longer for a task each time that it was passed over, so that a slow one gets its turn.

    A slow task cannot be told from a busy one, so such waits get only a part of the time.
    """

    def __init__(self) -> None:
        self._timeouts: dict[WorkerName, float] = {}
        self._resting_until = 0.0

    def timeout(self, name: WorkerName) -> float:
        is_rested = time.monotonic() >= self._resting_until
        return self._timeouts.get(name, LEAST_TIMEOUT) if is_rested else LEAST_TIMEOUT

    def pass_over(self, name: WorkerName, timeout: float) -> None:
        self._timeouts[name] = max(self._timeouts.get(name, 0), min(2 * timeout, MOST_TIMEOUT))

    def forgive(self, name: WorkerName) -> None:
        self._timeouts.pop(name, None)

    def rest_after(self, waited: float) -> None:
        self._resting_until = time.monotonic() + WAIT_RATIO * waited


class _Line:
    """The tasks that have a value under one name, and the calls that wait for one."""

    def __init__(self, wildcards: Wildcards, key: Key, step: Step) -> None:
        self._wildcards, self._key, self._step = wildcards, key, step
        self.calls = 0
        self.patience = _Patience()
        self.ready: OrderedDict[WorkerName, None] = OrderedDict()
        self.waiting: deque[_AnyTaskRequest] = deque()
        self._watched: dict[WorkerName, Callable[[], None]] = {}  # each with what ends the watch
        self._asked: dict[WorkerName, _AnyTaskRequest] = {}
        self._polled: dict[WorkerName, float] = {}  # each with when it was asked to say so again
        self._unwatched: list[WorkerName] = []  # until the next call
        self._is_closed = False

    def join(self, call: _AnyTaskRequest) -> None:
        self.calls += 1
        self.waiting.append(call)
        self.serve()
        while self._unwatched:
            self.watch(self._unwatched.pop())

    def _is_new(self, name: WorkerName) -> bool:
        is_known = name in self._watched or name in self.ready or name in self._asked
        return not (is_known or self._is_closed) and name.job == self._key.src.worker.job

    def add_ready(self, name: WorkerName) -> None:
        if self._is_new(name):
            self.ready[name] = None
            self.serve()

    def poll_ready(self) -> None:
        """Have every task in line say again that it has a value. Those that are busy drop out."""
        while self.ready:
            name = self.ready.popitem(last=False)[0]
            self._polled[name] = time.monotonic()
            self.watch(name)

    def queue_at(self, name: WorkerName) -> QueueId:
        return queue_of(self._key_of(name), self._step)

    def watch(self, name: WorkerName) -> None:
        if not self._is_new(name):
            return
        key, peer = self._key_of(name), self._wildcards.peers.other(name)
        if peer is None:
            hear = partial(
                asyncio.get_running_loop().call_soon, self._on_answer, name, pb.Message()
            )
            self._watched[name] = self._wildcards.table.observe(queue_of(key, self._step), hear)
        elif peer.connections:
            session = peer.connections[0].session
            request = pb.RecvTensorRequest(rendezvous_key=str(key), step=step_to_wire(self._step))
            call_id = session.ask(partial(self._on_answer, name), await_value=request)
            self._watched[name] = partial(session.abandon, call_id)

    def _on_answer(self, name: WorkerName, answer: pb.Message | None) -> None:
        self._watched.pop(name, None)
        polled = self._polled.pop(name, None)
        if answer is None:  # its connection broke, and there may be another
            self.watch(name)
        elif answer.HasField("error"):
            asyncio.get_running_loop().call_later(1, self.watch, name)
        else:
            self.ready[name] = None
            self.serve()
            if polled is not None and name in self.ready:
                call = next((c for c in self._asked.values() if c.is_slower_than(polled)), None)
                if call is not None:
                    self.ready.move_to_end(name, last=False)
                    call.move_on()

    def serve(self) -> None:
        while self.waiting and self.ready:
            name = self.ready.popitem(last=False)[0]
            peer = self._wildcards.peers.other(name)
            if peer is None or peer.connections:  # else it is watched again when it is back
                call = self._asked[name] = self.waiting.popleft()
                call.ask(self._request_to(name))

    def _request_to(self, name: WorkerName) -> Request:
        wildcards, key = self._wildcards, self._key_of(name)
        queue, peer = queue_of(key, self._step), wildcards.peers.other(name)
        request: Request
        if peer is None:
            request = LocalRequest(wildcards.table, wildcards.endpoint, key, queue, ONCE)
        else:
            request = peer.request(key, queue, ONCE, IF_PRESENT)
        request.is_optional = True
        return request

    def done_with(self, name: WorkerName, *, keeps_its_turn: bool) -> None:
        self._asked.pop(name, None)
        if keeps_its_turn:
            self.ready[name] = None
            self.ready.move_to_end(name, last=False)
            asyncio.get_running_loop().call_soon(self.serve)
        elif self._step is not None and not self.calls:  # most steps never get another call
            self._unwatched.append(name)
        else:
            self.watch(name)

    def close(self) -> None:
        self._is_closed = True
        while self._watched:
            self._watched.popitem()[1]()

    def _key_of(self, name: WorkerName) -> Key:
        return replace(self._key, src=DeviceName(name), incarnation=0)


class _AnyTaskRequest(Request, Listener):
    """It asks one task at a time, by an inner request whose lease it shows as its own.

    Whatever befalls that task only sends it on to the next.
    """

    _inner: Request | None = None
    _has_seen_value = False
    _least_timeout = LEAST_TIMEOUT
    _is_overdue = False
    _silent_since: float | None = None

    def __init__(self, wildcards: Wildcards, key: Key, queue: QueueId) -> None:
        super().__init__(key, queue, ONCE)
        self._wildcards = wildcards

    def start(self) -> None:
        self._line = self._wildcards.line(self.key, self.queue)
        self._line.join(self)

    def ask(self, inner: Request) -> None:
        self._inner, self.source, self._has_seen_value = inner, inner.source, False
        inner.listener = self
        self._silent_since = self._asked_at = time.monotonic()
        self._timeout = max(self._least_timeout, self._line.patience.timeout(self.source))
        self._is_overdue = False
        self._start_timer()
        inner.start()

    def _start_timer(self) -> None:
        delay = self._timeout
        if self.deadline is not None:  # leave time to turn to another task
            delay = max(self._least_timeout, min(delay, (self.deadline - time.monotonic()) / 3))
        self._timer = asyncio.get_running_loop().call_later(delay, self._on_timer)

    def _on_timer(self) -> None:
        self._start_timer()
        self._is_overdue = self._silent_since is not None
        if self._is_overdue:
            self._line.poll_ready()
        elif self._line.ready and (peer := self._wildcards.peers.other(self.source)):
            for connection in peer.connections[:1]:  # it may have turned busy in mid-transfer
                self._silent_since = time.monotonic()
                connection.session.ask(partial(self._on_pong, self._inner), ping=pb.Nothing())

    def _on_pong(self, inner: Request | None, _: pb.Message | None) -> None:
        if inner is self._inner:
            self._silent_since = None

    def is_slower_than(self, polled: float) -> bool:
        """Whether a task that was polled then, and has just answered, is by far the quicker."""
        since, now = self._silent_since if self._is_overdue else None, time.monotonic()
        may_leave = all(lease.state in UNCLAIMED for lease in self.leases.values())
        return since is not None and may_leave and 2 * (now - polled) <= now - since

    def move_on(self) -> None:
        self._line.patience.pass_over(self.source, self._timeout)
        self._least_timeout = min(2 * self._least_timeout, MOST_TIMEOUT)
        self.renew()

    def on_lease(self, lease: Lease) -> None:
        self._has_seen_value, self._silent_since = True, None
        if lease.state not in UNCLAIMED:
            self._timer.cancel()
        self._add(lease)

    def on_lost(self, lease: Lease, was_forwarded: bool) -> Doubt:
        return self._forget_lost(lease, was_forwarded)

    def on_change(self) -> None:
        if not self.leases:
            self.renew()

    def on_recall(self, sequence: int) -> bool:
        self.recall(sequence)
        return True

    def _lose(self, lease: Lease, error: TensorexError) -> Doubt:
        if lease.has_ended:  # the inner request failed after a handover, and so consumed it
            del self.leases[lease.sequence]
            return None
        assert self._inner is not None
        return self._inner._lose(lease, error)

    def consume(self, lease: Lease, urgent: bool = True) -> None:
        del self.leases[lease.sequence]
        self._acknowledge(lease, urgent)
        self._has_seen_value = False
        self._line.patience.forgive(self.source)
        self.close()

    def _acknowledge(self, lease: Lease, urgent: bool) -> None:
        if self._inner is not None and not lease.has_ended:
            self._inner.consume(lease, urgent)

    def renew(self) -> None:
        if self._inner is not None:
            self._leave_inner(RETURNS, keeps_its_turn=False)
            self._line.waiting.appendleft(self)
            self._line.serve()

    def can_ack(self) -> bool:
        return self._inner is None or self._inner.can_ack()

    async def until_can_ack(self) -> None:
        if self._inner is not None:
            await self._inner.until_can_ack()

    @property
    def is_contested(self) -> bool:
        return self._line.calls > 1

    def _stop(self, reason: ReleaseReason) -> None:
        self._line.calls -= 1
        if self._inner is None:
            with suppress(ValueError):
                self._line.waiting.remove(self)
        else:  # the next call gets a value that this one left
            self._leave_inner(reason, keeps_its_turn=self._has_seen_value)

    def _leave_inner(self, reason: ReleaseReason, *, keeps_its_turn: bool) -> None:
        inner, self._inner = self._inner, None
        assert inner is not None
        self._timer.cancel()
        if self._timeout > self._least_timeout:
            self._line.patience.rest_after(min(self._timeout, time.monotonic() - self._asked_at))
        inner.close(reason)
        self.leases.clear()
        self._line.done_with(self.source, keeps_its_turn=keeps_its_turn)
