"""Values pulled from TensorFlow servers, which wait here for their `recv`.

TensorFlow forgets a value as it replies, and aborts the step if a request is cancelled. So a pull
outlives the call that began it, and what it brings is leased from a table like any other value.
"""

from __future__ import annotations

import asyncio
import time
from collections import Counter

from tensorex.errors import InvalidArgumentError, ResourceExhaustedError, TensorexError
from tensorex.keys import Key, QueueId, Step, step_to_wire
from tensorex.net.endpoint import Endpoint
from tensorex.protocol.table import Table
from tensorex.quantities import format_size
from tensorex.transfer.attendance import Attendant
from tensorex.transfer.requests import ONCE
from tensorex.v1 import worker_pb2 as pb
from tensorex.values.payloads import Payload, notice
from tensorex_server.exchange.local_requests import LocalDelivery, LocalRequest
from tensorex_server.exchange.outbox import HeldValue, log_drops
from tensorex_server.tensorflow.peer import TensorFlowPeer
from tensorex_server.tensorflow.tensors import payload_in

MAX_PULLS = 4096  # under way, or waiting for their `recv`


class Inbox:
    def __init__(self, endpoint: Endpoint, memory: int, received: Counter[str]) -> None:
        self.endpoint, self._memory, self._received = endpoint, memory, received
        self.table: Table[HeldValue] = Table()
        self.nbytes = 0
        self.lines: dict[QueueId, dict[TensorFlowFeed, None]] = {}
        self._pulls: dict[QueueId, asyncio.Task[None]] = {}
        self._held: dict[HeldValue, tuple[int, float]] = {}  # each with its size and its time

    def pull(self, peer: TensorFlowPeer, key: Key, slot: QueueId) -> None:
        """Ask for the key's next value, unless it is here or on its way."""
        if slot in self._pulls or not self.table.is_wanted(slot):
            return
        remedy = "receive them, or `cleanup` their steps"
        if len(self._pulls) + len(self._held) >= MAX_PULLS:
            raise ResourceExhaustedError(f"{MAX_PULLS} pulls from TensorFlow are open: {remedy}")
        unclaimed = sum(size for each, (size, _) in self._held.items() if not each.is_leased)
        if unclaimed >= self._memory:
            raise ResourceExhaustedError(
                f"values from TensorFlow that no call took fill `memory` "
                f"({format_size(unclaimed)}): {remedy}"
            )
        self._pulls[slot] = self.endpoint.tasks.spawn(self._run(peer, key, slot))

    async def _run(self, peer: TensorFlowPeer, key: Key, slot: QueueId) -> None:
        assert isinstance(slot[0], int)
        try:
            reply = await peer.recv_tensor(key, slot[0])
        except TensorexError as error:
            del self._pulls[slot]
            for feed in reversed(list(self.lines.get(slot, ()))):
                feed.fail(error)
            return
        del self._pulls[slot]
        try:
            payload = payload_in(reply)
        except InvalidArgumentError as error:
            payload = notice(error.reworded(f"the tensor from {peer} was dropped: {error}"))
        self._hold(slot, key, payload)

    def _hold(self, slot: QueueId, key: Key, payload: Payload) -> None:
        entry = HeldValue(slot, key, payload, None)
        entry.watchers = (self._forget,)
        self._held[entry] = payload.descriptor.nbytes, time.monotonic()
        self.nbytes += payload.descriptor.nbytes
        self._received["grpc"] += payload.descriptor.nbytes
        self.table.put(entry)

    def _forget(self, entry: HeldValue) -> None:
        self.nbytes -= self._held.pop(entry)[0]

    def drop_step(self, step: Step, error: TensorexError) -> None:
        for slot in [slot for slot in self._pulls if slot[0] == step]:
            self._pulls.pop(slot).cancel()
        self.table.drop_step(step, error)

    def close(self) -> None:
        log_drops(held := list(self._held))
        for each in held:
            self.table.acknowledge(each.sequence)

    def describe(self, stats: pb.Stats) -> None:
        for each, (nbytes, since) in self._held.items():
            stats.values.add(
                key=str(each.key),
                step=step_to_wire(each.slot[0]),
                nbytes=nbytes,
                age=time.monotonic() - since,
                leased=each.is_leased,
            )


class TensorFlowFeed(LocalRequest, Attendant):
    """It depends on the server only while it has no value."""

    _is_waiting = False

    def __init__(self, inbox: Inbox, peer: TensorFlowPeer, key: Key, step: Step) -> None:
        # TensorFlow matches keys as text, so here the devices count.
        name = f"{key.src};{key.dst};{key.name}"
        slot = step, key.src.worker, key.dst.worker, name, key.frame, key.iteration
        super().__init__(inbox.table, inbox.endpoint, key, step, slot, ONCE)
        self._inbox, self._peer = inbox, peer

    def start(self) -> None:
        self._inbox.lines.setdefault(self.slot, {})[self] = None
        self._wait()
        super().start()

    def grant(self, entry: HeldValue) -> None:
        self._stop_waiting()
        try:
            self._peer.check_incarnation(self.key, entry.key.incarnation)
        except TensorexError as error:
            return self.fail(error)
        delivery = LocalDelivery(entry, self._endpoint)
        delivery.source, delivery.incarnation = self.source, entry.key.incarnation
        self._arrive(delivery)

    def revoke(self, entry: HeldValue, error: TensorexError) -> None:
        self._wait()
        super().revoke(entry, error)

    def _wait(self) -> None:
        if not self._is_waiting:
            self._is_waiting = True
            self._peer.enrol(self)
        self._peer.ask_when_up(self._ask)

    def _stop_waiting(self) -> None:
        if self._is_waiting:
            self._is_waiting = False
            self._peer.dismiss(self)
            self._peer.when_up.pop(self._ask, None)

    def _ask(self) -> None:
        if self._is_waiting:
            try:
                self._inbox.pull(self._peer, self._peer.bind(self.key), self.slot)
            except TensorexError as error:
                self.fail(error)

    def _stop(self, parting: pb.Parting) -> None:
        self._stop_waiting()
        line = self._inbox.lines[self.slot]
        del line[self]
        if not line:
            del self._inbox.lines[self.slot]
        super()._stop(parting)
        if (following := next(iter(line), None)) and following._is_waiting:
            following._wait()
