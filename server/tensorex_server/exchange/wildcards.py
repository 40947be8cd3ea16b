"""Receiving from any task of a job.

Each task says once when it has a value, and joins a line. A call asks only the task at the head of
the line, which then starts again from the back. So the turns are fair, a value costs the same
however many tasks there are, and nothing is leased that no call is waiting for.
"""

from __future__ import annotations

import asyncio
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tensorex.keys import Key, QueueId, Step, queue_of, step_to_wire
from tensorex.names import DeviceName, WorkerName
from tensorex.net.endpoint import Endpoint
from tensorex.protocol.table import Table
from tensorex.transfer.leases import Lease
from tensorex.transfer.requests import ONCE, Request
from tensorex.transfer.worker_peer import RemoteRequest
from tensorex.v1 import worker_pb2 as pb
from tensorex_server.exchange.local_requests import LocalRequest
from tensorex_server.exchange.outbox import HeldValue
from tensorex_server.exchange.peers import Peers

MAX_IDLE_LINES = 1024
# For a task that does not answer while others have values. It grows where all are slow.
LEAST_PATIENCE, MOST_PATIENCE = 0.1, 10.0
IF_PRESENT = pb.Query(if_present=pb.Nothing())


class Wildcards:
    def __init__(self, endpoint: Endpoint, table: Table[HeldValue], peers: Peers) -> None:
        self.endpoint, self.table, self.peers = endpoint, table, peers
        self._lines: OrderedDict[QueueId, _Line] = OrderedDict()  # least recently used first
        self.turns = 0
        self.patience = LEAST_PATIENCE

    def line(self, key: Key, step: Step, slot: QueueId) -> _Line:
        line = self._lines.pop(slot, None)
        if len(self._lines) >= MAX_IDLE_LINES:
            oldest = next((each for each, its in self._lines.items() if not its.calls), None)
            if oldest is not None:
                self._lines.pop(oldest).close()
        self._lines[slot] = line = line or _Line(self, key, step)
        return line

    def welcome(self, name: WorkerName) -> None:
        for line in self._lines.values():
            line.watch(name)

    def drop_step(self, step: Step) -> None:
        for slot in [slot for slot in self._lines if slot[0] == step]:
            self._lines.pop(slot).close()


class _Line:
    def __init__(self, home: Wildcards, key: Key, step: Step) -> None:
        self.home, self._key, self._step = home, key, step
        self.calls = 0
        self.ready: OrderedDict[WorkerName, None] = OrderedDict()
        self.waiting: deque[AnyFeed] = deque()
        self._watched: dict[WorkerName, Callable[[], None]] = {}  # each with what ends the watch
        self._asked: set[WorkerName] = set()
        self._closed = False
        # Lines that last for one call, as in steps of their own, take turns to go first.
        names = [home.endpoint.worker, *home.peers.connected()]
        names = [name for name in names if name.job == key.src.worker.job]
        home.turns += 1
        first = home.turns % len(names) if names else 0
        for name in names[first:] + names[:first]:
            self.watch(name)

    def watch(self, name: WorkerName) -> None:
        if self._closed or name.job != self._key.src.worker.job:
            return
        if name in self._watched or name in self.ready or name in self._asked:
            return
        key, remote = self._key_of(name), self.home.peers.other(name)
        loop = asyncio.get_running_loop()
        if remote is None:
            hear = partial(loop.call_soon, self._on_answer, name, pb.Message())
            self._watched[name] = self.home.table.observe(queue_of(key, self._step), hear)
        elif remote.links:
            session = remote.links[0].session
            request = pb.RecvTensorRequest(rendezvous_key=str(key), step=step_to_wire(self._step))
            call_id = session.ask(partial(self._on_answer, name), await_value=request)
            self._watched[name] = partial(session.abandon, call_id)

    def _on_answer(self, name: WorkerName, answer: pb.Message | None) -> None:
        self._watched.pop(name, None)
        if answer is None:  # its connection broke, and there may be another
            self.watch(name)
        elif answer.HasField("error"):
            asyncio.get_running_loop().call_later(1, self.watch, name)
        else:
            self.ready[name] = None
            self.serve()

    def serve(self) -> None:
        while self.waiting and self.ready:
            name = self.ready.popitem(last=False)[0]
            remote = self.home.peers.other(name)
            if remote is None or remote.links:  # else it is watched again when it is back
                self._asked.add(name)
                self.waiting.popleft().try_source(name, self._feed_from(name))

    def _feed_from(self, name: WorkerName) -> Request:
        home, key = self.home, self._key_of(name)
        slot, remote = queue_of(key, self._step), home.peers.other(name)
        feed: Request
        if remote is None:
            feed = LocalRequest(home.table, home.endpoint, key, self._step, slot, ONCE)
        else:
            feed = RemoteRequest(remote, key, self._step, slot, ONCE, IF_PRESENT)
        feed.is_optional = True
        return feed

    def done_with(self, name: WorkerName, *, keeps_its_turn: bool) -> None:
        self._asked.discard(name)
        if keeps_its_turn:
            self.ready[name] = None
            self.ready.move_to_end(name, last=False)
            asyncio.get_running_loop().call_soon(self.serve)
        else:
            self.watch(name)

    def close(self) -> None:
        self._closed = True
        while self._watched:
            self._watched.popitem()[1]()

    def _key_of(self, name: WorkerName) -> Key:
        return replace(self._key, src=DeviceName(name), incarnation=0)


class AnyFeed(Request):
    """Whatever befalls the task that it is trying only sends it on to the next."""

    def __init__(self, home: Wildcards, key: Key, step: Step, slot: QueueId) -> None:
        super().__init__(key, step, slot, ONCE)
        self._home = home
        self._child: Request | None = None
        self._patience: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self._line = self._home.line(self.key, self.step, self.slot)
        self._line.calls += 1
        self._line.waiting.append(self)
        self._line.serve()

    def try_source(self, name: WorkerName, child: Request) -> None:
        self._child, self.source, self._has_seen_value = child, name, False
        child.arrived, child.listener = self.arrived, self._on_child
        self._asked = time.monotonic()
        self._be_patient()
        child.start()

    def _be_patient(self) -> None:
        self._patience = asyncio.get_running_loop().call_later(
            self._home.patience, self._on_silence
        )

    def _on_silence(self) -> None:
        if self._line.ready:
            self._home.patience = min(2 * self._home.patience, MOST_PATIENCE)
            self.renew()
        else:
            self._be_patient()

    def _on_child(self, delivery: Lease | None) -> None:
        if delivery is not None:
            assert self._patience is not None
            self._patience.cancel()
            self._has_seen_value, home = True, self._home
            took = time.monotonic() - self._asked
            home.patience = min(max(LEAST_PATIENCE, 0.8 * home.patience, 3 * took), MOST_PATIENCE)
            self._arrive(delivery)
        elif not self.arrived:
            self.renew()

    def consume(self, delivery: Lease) -> None:
        assert self._child is not None
        self._child.consume(delivery)
        self._has_seen_value = False
        self.close()

    def renew(self) -> None:
        if self._child is not None:
            self._leave_child(pb.PARTING_RETURNS, keeps_its_turn=False)
            self._line.waiting.appendleft(self)
            self._line.serve()

    @property
    def is_congested(self) -> bool:
        return self._child is not None and self._child.is_congested

    async def turn(self) -> None:
        assert self._child is not None
        await self._child.turn()

    @property
    def is_contested(self) -> bool:
        return self._line.calls > 1

    def _stop(self, parting: pb.Parting) -> None:
        self._line.calls -= 1
        if self._child is None:
            with suppress(ValueError):
                self._line.waiting.remove(self)
        else:  # the next call gets a value that this one left
            self._leave_child(parting, keeps_its_turn=self._has_seen_value)

    def _leave_child(self, parting: pb.Parting, *, keeps_its_turn: bool) -> None:
        child, self._child = self._child, None
        assert child is not None and self._patience is not None
        self._patience.cancel()
        child.close(parting)
        self._line.done_with(self.source, keeps_its_turn=keeps_its_turn)
