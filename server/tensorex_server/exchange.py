"""What a worker does, whether its own caller, a client or a peer asks."""

from __future__ import annotations

import asyncio
import logging
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Sequence
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, nullcontext, suppress
from dataclasses import replace
from typing import TypeVar

from tensorex.concurrency import Budget, Turns, run_all
from tensorex.errors import (
    AbortedError,
    FailedPreconditionError,
    InvalidArgumentError,
    PeerRestartedError,
    ResourceExhaustedError,
    SessionLostError,
)
from tensorex.keys import ANY_INCARNATION, Key, Slot, Step, slot_of, step_from_wire
from tensorex.memory.gpu import driver
from tensorex.memory.regions import Region
from tensorex.memory.space import SMALL_BYTES
from tensorex.names import DeviceName, WorkerName
from tensorex.stats import add_waiters
from tensorex.v1 import worker_pb2 as pb
from tensorex.values import Payload
from tensorex_client.delivery import Delivery, Use
from tensorex_client.endpoint import Endpoint
from tensorex_client.session import Session
from tensorex_server.local import LocalDelivery, receive_locally
from tensorex_server.outbox import Footprint, Outbox, Parcel
from tensorex_server.peers import Peers
from tensorex_server.steps import Steps, abort_error

log = logging.getLogger("tensorex")
T = TypeVar("T")
MAX_WAITERS = 65_536
ABORT_SECONDS = 2.0  # how long an abort waits to hear that its peers have it


class Exchange:
    def __init__(
        self,
        endpoint: Endpoint,
        name: WorkerName,
        limits: Footprint,
        serve: Callable[[Session], Awaitable[None]],
    ) -> None:
        self.endpoint, self.name = endpoint, name
        self.peers = Peers(endpoint, name, serve)
        self.outbox = Outbox(limits, self._attend)
        self.steps = Steps()
        self.from_peers: Counter[str] = Counter()
        self.from_clients: Counter[str] = Counter()
        self._headroom = Budget(limits.memory)  # for values on their way to clients
        self._device_headroom = Budget(limits.device_memory)
        self._order = Turns()
        self._waiters: dict[object, tuple[Key, Step, float]] = {}
        self._relays = 0

    def _attend(
        self, name: WorkerName, incarnation: int = ANY_INCARNATION
    ) -> AbstractContextManager[None]:
        return nullcontext() if name == self.name else self.peers[name].attend(incarnation)

    def _check_source(self, key: Key) -> None:
        if key.src.worker != self.name:
            raise InvalidArgumentError(f"the key's source is {key.src.worker}, not {self.name}")
        if key.incarnation not in (ANY_INCARNATION, self.endpoint.incarnation):
            raise PeerRestartedError(
                f"{self.name} restarted: its incarnation is {self.endpoint.incarnation:016x}, "
                f"not {key.incarnation:016x}"
            )

    async def post(
        self,
        sender: Hashable,
        keys: Sequence[Key],
        step: Step,
        ttl: float | None,
        cost: Footprint,
        fetch: Callable[[], Awaitable[Payload]],
    ) -> Parcel:
        for key in keys:
            self._check_source(key)
        bound = [replace(key, incarnation=self.endpoint.incarnation) for key in keys]
        with self.steps.guard(step):
            return await self.outbox.post(sender, bound, step, ttl, cost, fetch)

    async def flush(self, sender: Hashable, step: Step) -> None:
        with nullcontext() if step is None else self.steps.guard(step):
            await self.outbox.received(self.outbox.pending(sender, step))

    async def receive(self, key: Key, step: Step, use: Use[T], gpu: bytes = b"") -> T:
        """Lease the next value on a key, from this worker's table or its source's, and `use` it."""
        if len(self._waiters) >= MAX_WAITERS:
            raise ResourceExhaustedError(f"{MAX_WAITERS} receives are already waiting here")
        slot, token = slot_of(key, step), object()
        self._waiters[token] = key, step, time.monotonic()
        try:
            is_local = key.src.worker == self.name or key.dst.worker != self.name
            if is_local:
                self._check_source(key)
            with self.steps.guard(step), self._attend(key.src.worker, key.incarnation):
                # One at a time, so that a retry keeps its place, and a request follows the
                # acknowledgement before it.
                async with self._order.take(slot):
                    if is_local:
                        return await receive_locally(self.outbox.table, slot, self.endpoint, use)
                    return await self.peers[key.src.worker].receive(key, step, use, gpu)
        finally:
            del self._waiters[token]

    def demand(self, slot: Slot) -> int:
        """How many receives on a slot are in progress."""
        return self._order.users(slot)

    @asynccontextmanager
    async def hold(self, delivery: Delivery, uuid: bytes = b"") -> AsyncIterator[Payload]:
        """A leased value in this worker's memory, to be passed on."""
        if isinstance(delivery, LocalDelivery):
            delivery.adopted = True
            yield delivery.payload
            return
        # Its sender's `memory` admitted it, so a value above our headroom passes, but alone.
        nbytes = sum(delivery.sizes)
        room = 0 if nbytes <= SMALL_BYTES else min(nbytes, self._headroom.limit)  # already here
        await self._headroom.take(room)
        self._relays += 1
        try:
            with ExitStack() as stack:
                regions = await delivery.fill(await self._relay_buffers(delivery, uuid, stack))
                yield Payload(delivery.manifest, regions, exclusive=True)
        finally:
            self._relays -= 1
            self._headroom.give(room)

    async def _relay_buffers(
        self, delivery: Delivery, uuid: bytes, stack: ExitStack
    ) -> list[Region | None]:
        gpu = await self.gpu_for(delivery, uuid)
        if gpu is not None and self._device_headroom.try_take(delivery.gpu_bytes):
            stack.callback(self._device_headroom.give, delivery.gpu_bytes)
            try:
                return await delivery.buffers_on(gpu)
            except (ResourceExhaustedError, FailedPreconditionError) as error:
                log.info("passing a value on through host memory: %s", error)
        return await delivery.buffers_on(None)

    async def gpu_for(self, delivery: Delivery, uuid: bytes) -> int | None:
        """The client's GPU, if this daemon can keep a value's device parts there."""
        wanted = 0 < delivery.gpu_bytes <= self.outbox.limits.device_memory
        return (
            await driver.find(uuid) if wanted and "cuda_ipc" in self.endpoint.transports else None
        )

    def acknowledge(self, receipt: pb.Receipt) -> None:
        """Consume a value whose lease has already ended."""
        source = DeviceName.parse(receipt.source).worker
        if source != self.name:
            self.peers[source].settle(pb.Settle(done=True, receipt=receipt))
        elif receipt.incarnation == self.endpoint.incarnation:
            self.outbox.table.acknowledge(receipt.sequence)

    def abort(self, abort: pb.Abort) -> Awaitable[None] | None:
        """Apply an abort now. If it is news, the result passes it on to every peer."""
        abort.id = abort.id or secrets.randbits(64)
        if not self.steps.record(abort):
            return None
        step = step_from_wire(abort.step)
        self._end_step(step, abort_error(self.steps.aborts[step]))
        return self._spread(abort)

    async def _spread(self, abort: pb.Abort) -> None:
        async def inform(session: Session) -> None:
            with suppress(SessionLostError):  # it hears on its next connection
                await session.call(abort=abort)

        informing = [inform(peer.links[0].session) for peer in self.peers if peer.links]
        await asyncio.wait([self.endpoint.tasks.spawn(run_all(informing))], timeout=ABORT_SECONDS)

    def cleanup(self, step: Step) -> None:
        self.steps.aborts.pop(step, None)
        self._end_step(step, AbortedError(f"step {step!r} was cleaned up on {self.name}"))

    def _end_step(self, step: Step, error: AbortedError) -> None:
        self.steps.fail_calls(step, error)
        self.outbox.table.drop_step(step, error)

    async def stats(self) -> pb.Stats:
        stats = pb.Stats(
            leases=self._relays,
            bytes_received=self.from_peers,
            client_bytes_received=self.from_clients,
            pool_bytes=self.endpoint.space.pool.nbytes,
            device_pool_bytes=self.endpoint.space.devices.pool_bytes,
        )
        self.outbox.describe(stats)
        self.peers.describe(stats)
        add_waiters(stats, self._waiters.values())
        return stats
