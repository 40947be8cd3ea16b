"""What a worker does, whether its own caller, a client or a peer asks."""

from __future__ import annotations

import asyncio
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial

from tensorex.concurrency import resolve, run_all
from tensorex.errors import (
    AbortedError,
    InvalidArgumentError,
    PeerRestartedError,
    ResourceExhaustedError,
    SessionLostError,
)
from tensorex.keys import ANY_INCARNATION, Key, QueueId, Step, queue_of, step_from_wire
from tensorex.limits import MAX_WAITERS
from tensorex.names import ANY_TASK, WorkerName
from tensorex.net.endpoint import Endpoint
from tensorex.net.session import Session
from tensorex.protocol.routes import Route
from tensorex.stats import add_waiters
from tensorex.transfer.requests import ONCE, Request
from tensorex.transfer.worker_peer import RemoteRequest
from tensorex.v1 import worker_pb2 as pb
from tensorex.values.destinations import RegionDestination
from tensorex.values.payloads import Payload
from tensorex_server.exchange.aborts import Steps, abort_error
from tensorex_server.exchange.budget import Footprint
from tensorex_server.exchange.local_requests import LocalRequest
from tensorex_server.exchange.outbox import HeldValue, Outbox
from tensorex_server.exchange.peers import Peers
from tensorex_server.exchange.receipts import received
from tensorex_server.exchange.relays import Relays
from tensorex_server.exchange.wildcards import AnyFeed, Wildcards
from tensorex_server.tensorflow.inbox import Inbox, TensorFlowFeed
from tensorex_server.versions.answers import Answer, AnswerFeed
from tensorex_server.versions.chunks import ChunkCache, ChunkReader
from tensorex_server.versions.store import VersionStore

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
        self.outbox = Outbox(limits, self._attend, self._has_rivals)
        self.steps = Steps()
        self.from_peers: Counter[str] = Counter()
        self.from_clients: Counter[str] = Counter()
        self.relays = Relays(endpoint, limits)
        self.shelf = VersionStore(name, self.outbox, endpoint.allocator)
        self.wildcards = Wildcards(endpoint, self.outbox.table, self.peers)
        self._chunks = ChunkReader(self.peers)
        self._cache = ChunkCache(endpoint, self._chunks, limits.memory)
        self._inbox = Inbox(endpoint, limits.memory, self.from_peers)
        self._feeds: dict[Request, None] = {}

    def _attend(self, name: WorkerName) -> AbstractContextManager[None]:
        remote = self.peers.other(name)
        return nullcontext() if remote is None else remote.attend()

    def _has_rivals(self, slot: QueueId, is_piling_up: bool) -> bool:
        """Whether there is another worker, or another name is asked for while this one piles up."""
        others = (feed.slot for feed in self._feeds if feed.slot[1] == self.name)
        return self.peers.knows_other_than(slot[2]) or (
            is_piling_up and any(other[2:4] != slot[2:4] for other in others)
        )

    def _check_source(self, key: Key) -> None:
        if key.src.worker != self.name:
            raise InvalidArgumentError(f"the key's source is {key.src.worker}, not {self.name}")
        if key.incarnation not in (ANY_INCARNATION, self.endpoint.incarnation):
            raise PeerRestartedError(
                f"{self.name} restarted: its incarnation is {self.endpoint.incarnation:016x}, "
                f"not {key.incarnation:016x}"
            )

    def admit(self, route: Route) -> None:
        """Raise unless a value may be sent on a route."""
        for key in route.keys:
            self._check_source(key)
            if self.peers.tensorflow and route.publication is None:
                self.peers.check_step(key.dst.worker, route.step)
        self.steps.check(route.step)

    async def reserve(self, route: Route, cost: tuple[int, int]) -> None:
        """Wait for room for a value that is sent or published."""
        if route.publication is not None:
            await self.shelf.make_room(route.keys[0].name, route.publication, cost)
        await self.outbox.reserve(cost, route)

    def hold(
        self,
        sender: Hashable,
        route: Route,
        payload: Payload,
        cost: tuple[int, int],
        ttl: float | None,
    ) -> list[HeldValue]:
        if route.publication is None:
            return self.outbox.hold(sender, route, payload, cost, ttl)
        self.shelf.add(route.keys[0].name, route.publication, payload, cost)
        return []

    async def flush(self, sender: Hashable, step: Step) -> None:
        with nullcontext() if step is None else self.steps.guard(step):
            await received(self.outbox.pending(sender, step), self.peers)

    def feed(
        self, key: Key, step: Step, slot: QueueId, window: int, query: pb.Query | None = None
    ) -> Request:
        """A request to this worker's table, or to its source's. The caller starts it."""
        if len(self._feeds) >= MAX_WAITERS:
            raise ResourceExhaustedError(f"{MAX_WAITERS} receives are already waiting here")
        source, is_for_us = slot[1], slot[2] == self.name
        feed: Request
        if query is not None and (answer := self._answer_to(key, query)):
            feed = AnswerFeed(self.endpoint, key, answer)
        elif source == self.name or not is_for_us:
            self._check_source(key)
            if slot[2].task == ANY_TASK:
                raise InvalidArgumentError("a receiver must give its own name, not a wildcard")
            feed = LocalRequest(self.outbox.table, self.endpoint, key, step, slot, window)
            if query is not None:
                feed.is_optional = True
            self.outbox.room.reconsider()
        elif source.task == ANY_TASK:
            if any(name.job == source.job for name in self.peers.tensorflow):
                raise InvalidArgumentError("a wildcard cannot take from tf:// peers: name the task")
            feed = AnyFeed(self.wildcards, key, step, slot)
        elif source in self.peers.tensorflow:
            self.peers.check_step(source, None if window or query is not None else step)
            feed = TensorFlowFeed(self._inbox, self.peers.tensorflow[source], key, step)
        else:
            feed = RemoteRequest(self.peers[source], key, step, slot, window, query)
        self.steps.enrol(feed.step, feed)
        self._feeds[feed], feed.on_close = None, self._forget
        return feed

    def _answer_to(self, key: Key, query: pb.Query) -> Answer | None:
        """How to answer a question about a published value, if this worker is the one to."""
        is_publisher, reader = key.src.worker == self.name, key.dst.worker
        if is_publisher:
            self._check_source(key)
        if query.HasField("version") and is_publisher:
            return partial(self.shelf.find, key.name, query.version)
        if not query.HasField("read"):
            return None
        if is_publisher:
            return partial(self.shelf.read, query.read, reader, self.peers.locate)
        return partial(self._cache.get, key, query.read, may_load=reader == self.name)

    async def read_chunk(self, key: Key, read: pb.Read, filling: RegionDestination) -> None:
        """For this worker's own caller, straight into whose tensors the bytes go."""
        if key.src.worker == self.name:
            await self.feed(key, None, queue_of(key, None), ONCE, pb.Query(read=read)).take_once(
                filling
            )
        else:
            await self._chunks.read(key, read, filling)

    def await_value(self, key: Key, step: Step) -> asyncio.Future[None]:
        self._check_source(key)
        there: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        stop = self.outbox.table.observe(queue_of(key, step), partial(resolve, there, None))
        there.add_done_callback(lambda _: stop())
        self.outbox.room.reconsider()
        return there

    def _forget(self, feed: Request) -> None:
        del self._feeds[feed]
        self.steps.dismiss(feed.step, feed)
        self.outbox.room.reconsider()  # it may have been the last rival

    def close(self) -> None:
        for feed in reversed(list(self._feeds)):
            feed.close(pb.PARTING_ABANDONS)
        self._inbox.close()
        self._drop_versions()

    def _drop_versions(self) -> None:
        self.shelf.drop()
        self._cache.clear()

    def acknowledge(self, source: WorkerName, incarnation: int, sequence: int) -> None:
        """Consume a value whose lease has already ended."""
        if source in self.peers.tensorflow:
            self._inbox.table.acknowledge(sequence)
        elif remote := self.peers.other(source):
            remote.settlements.acknowledge((0, source, incarnation, sequence), None, now=True)
        elif incarnation == self.endpoint.incarnation:
            self.outbox.table.acknowledge(sequence)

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

        # On every link: one may break with no new connection to follow, while another lives.
        informing = [inform(link.session) for peer in self.peers for link in peer.links]
        await asyncio.wait([self.endpoint.tasks.spawn(run_all(informing))], timeout=ABORT_SECONDS)

    def cleanup(self, step: Step) -> None:
        self.steps.aborts.pop(step, None)
        self._end_step(step, AbortedError(f"step {step!r} was cleaned up on {self.name}"))
        if step is None:
            self._drop_versions()

    def _end_step(self, step: Step, error: AbortedError) -> None:
        self.steps.fail_calls(step, error)
        self.wildcards.drop_step(step)
        self._inbox.drop_step(step, error)
        self.outbox.table.drop_step(step, error)

    def waiting(self) -> tuple[int, float | None]:
        """How many receives wait, and since when the first has."""
        return len(self._feeds), next((feed.since for feed in self._feeds), None)

    def totals(self) -> pb.Stats:
        """The part of the stats whose cost does not grow with what is held."""
        stats = pb.Stats(
            memory=self.outbox.limits.memory,
            buffered_bytes=self.outbox.room.used.memory,
            buffered_device_bytes=self.outbox.room.used.device_memory,
            leases=self.relays.count + self.outbox.table.leases + self.shelf.pins,
            bytes_sent=self.endpoint.bytes_sent,
            cached_bytes=self._cache.nbytes,
            bytes_received=self.from_peers,
            client_bytes_received=self.from_clients,
            pool_bytes=self.endpoint.allocator.pool.nbytes,
            device_pool_bytes=self.endpoint.allocator.devices.pool_bytes,
        )
        stats.buffered_bytes += self._inbox.nbytes
        stats.leases += self._inbox.table.leases
        self.peers.describe(stats)
        return stats

    async def stats(self) -> pb.Stats:
        stats = self.totals()
        self.outbox.describe(stats, self.endpoint.incarnation)
        self.shelf.describe(stats)
        self._inbox.describe(stats)
        add_waiters(stats, ((feed.key, feed.step, feed.since) for feed in self._feeds))
        return stats
