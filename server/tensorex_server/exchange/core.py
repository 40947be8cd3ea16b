"""What a worker does, whether its own caller, a client or a peer asks."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from tensorex.concurrency import Scope, Waiter, Waiters, resolve
from tensorex.errors import (
    AbortedError,
    FailedPreconditionError,
    InvalidArgumentError,
    PeerRestartedError,
    ResourceExhaustedError,
)
from tensorex.keys import ANY_INCARNATION, Key, QueueId, Step, queue_of
from tensorex.limits import MAX_WAITERS
from tensorex.memory.slabs import shared_bytes
from tensorex.names import ANY_TASK, WorkerName
from tensorex.net.endpoint import Endpoint
from tensorex.sharding.chunks import ChunkDestination
from tensorex.stats import add_waiters
from tensorex.threads import pace
from tensorex.transfer.requests import ABANDONS, ONCE, Request
from tensorex.v1 import worker_pb2 as pb
from tensorex.values.payloads import Payload
from tensorex_server.exchange.aborts import Aborts
from tensorex_server.exchange.budget import Footprint
from tensorex_server.exchange.directory import Directory
from tensorex_server.exchange.local_requests import Answer, LocalRequest, QueryRequest
from tensorex_server.exchange.outbox import Outbox
from tensorex_server.exchange.peers import Peers
from tensorex_server.exchange.relays import Relays
from tensorex_server.exchange.wildcards import Wildcards
from tensorex_server.versions.answers import VersionAnswers
from tensorex_server.versions.chunk_cache import ChunkCache
from tensorex_server.versions.chunk_reader import ChunkReader
from tensorex_server.versions.store import VersionStore


class Exchange:
    def __init__(
        self, endpoint: Endpoint, name: WorkerName, limits: Footprint, peers: Peers
    ) -> None:
        self.endpoint, self.name, self.peers = endpoint, name, peers
        self.outbox = Outbox(limits, peers)
        budget = self.outbox.budget
        endpoint.allocator.pool.idle_limit = budget.spare
        self.aborts = Aborts(endpoint, peers, self._end_step)
        self.relays = Relays(endpoint, budget)
        self.versions = VersionStore(name, self.outbox)
        self._answers = VersionAnswers(name, self.versions, budget.headroom, endpoint.allocator)
        self.directory = Directory(endpoint, name, peers)
        self.wildcards = Wildcards(endpoint, name, self.outbox.table, peers)
        # Payload bytes: received by transport, and acked by peers.
        self.from_peers: Counter[str] = Counter()
        self.from_clients: Counter[str] = Counter()
        self.bytes_sent = 0
        # Channels whose client is cut off, each with what ends it before a successor's begins.
        self.lapsing_channels: dict[QueueId, Callable[[], None]] = {}
        # Channels on which a client has credit: its producer, and what reads its connection.
        self.on_credit: dict[QueueId, tuple[object, Callable[[], None]]] = {}
        self._is_catching_up = False
        self._chunks = ChunkReader(peers)
        self.cache = ChunkCache(endpoint, peers, self._chunks, budget.headroom)
        self.versions.on_free = self.cache.drop_deltas
        self._requests: dict[Request, None] = {}
        self._steps: dict[Step, Waiters[None]] = {}  # but for the requests of step None
        self._on_close = self._forget  # one bound method for all requests

    def check_source(self, key: Key) -> None:
        if key.src.worker != self.name:
            raise InvalidArgumentError(f"the key's source is {key.src.worker}, not {self.name}")
        if key.incarnation not in (ANY_INCARNATION, self.endpoint.incarnation):
            raise PeerRestartedError(
                f"{self.name} restarted: its incarnation is {self.endpoint.incarnation:016x}, "
                f"not {key.incarnation:016x}"
            )

    def catch_up(self, queues: Iterable[QueueId], asker: object = None) -> None:
        """Hold the values whose sends have returned on credit, so that nothing overtakes them."""
        for queue in () if self._is_catching_up else queues:
            producer, read_pending = self.on_credit.get(queue, (asker, None))
            if read_pending is not None and producer is not asker:
                self._is_catching_up = True  # a connection must not be read from its own handler
                try:
                    read_pending()
                finally:
                    self._is_catching_up = False

    def request(
        self, key: Key, queue: QueueId, window: int, query: pb.Query | None = None
    ) -> Request:
        """A request to this worker's table, or to its source's. The caller starts it."""
        if len(self._requests) >= MAX_WAITERS:
            raise ResourceExhaustedError(f"{MAX_WAITERS} receives are already waiting here")
        request: Request
        if query is not None and (answer := self._answer_to(key, query)):
            request = QueryRequest(self.endpoint, key, queue, answer)
        elif queue.source == self.name or queue.receiver != self.name:
            self.check_source(key)
            if queue.receiver.task == ANY_TASK:
                raise InvalidArgumentError("a receiver must give its own name, not a wildcard")
            request = LocalRequest(self.outbox.table, self.endpoint, key, queue, window)
            request.is_optional = query is not None
        elif queue.source.task == ANY_TASK:
            request = self.wildcards.request(key, queue)
        else:
            request = self.peers[queue.source].request(key, queue, window, query)
        if queue.step is not None:
            self._join_step(queue.step, request)
        self._requests[request], request.on_close = None, self._on_close
        if self.outbox.budget.waiting:
            self._reconsider(queue)
        return request

    def _answer_to(self, key: Key, query: pb.Query) -> Answer | None:
        """How to answer a query about a published value, if this worker is the one to."""
        is_publisher, reader = key.src.worker == self.name, key.dst.worker
        if is_publisher:
            self.check_source(key)
        if query.HasField("version") and is_publisher:
            if query.version.HasField("has_read"):  # now, since its reader may leave at once
                self.versions.count_read(query.version)
            return lambda _, held: self._answers.find(key.name, query.version, held)
        if not query.HasField("read"):
            return None
        if is_publisher:
            return partial(self._serve_chunk, key, query.read)
        return lambda _, held: self.cache.get(key, query.read, held, may_load=reader == self.name)

    async def _serve_chunk(
        self, key: Key, read: pb.Read, request: Request, held: ExitStack
    ) -> Payload:
        self._answers.admit(read, request, self.peers.locate, held)
        await pace()
        delta = None
        if read.HasField("base"):
            delta = await self.cache.delta(key, read, held, self._answers.delta)
        return delta or await self._answers.chunk(read, held)

    def _forget(self, request: Request) -> None:
        del self._requests[request]
        if request.queue.step is not None:
            self._leave_step(request.queue.step, request)
        if self.outbox.budget.waiting:  # the next request may now be the one that waits
            self._reconsider(request.queue)

    def _reconsider(self, queue: QueueId) -> None:
        if queue.source.task == ANY_TASK:
            queue = queue._replace(source=self.name)
        self.outbox.budget.reconsider((queue,))

    async def read_chunk(self, key: Key, read: pb.Read, into: ChunkDestination) -> Payload:
        """For this worker's own caller, straight into whose tensors the bytes go."""
        if key.src.worker != self.name:
            return await self._chunks.read(key, read, into)
        request = self.request(key, queue_of(key, None), ONCE, pb.Query(read=read))
        came: Payload = await request.take_once(into)
        return came

    def await_value(self, key: Key, step: Step) -> asyncio.Future[None]:
        """Done once a request would get a value."""
        self.check_source(key)
        there: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        stop = self.outbox.table.observe(
            queue := queue_of(key, step), partial(resolve, there, None)
        )
        there.add_done_callback(lambda _: stop())
        self.outbox.budget.reconsider((queue,))
        return there

    def acknowledge(self, source: WorkerName, incarnation: int, sequence: int) -> None:
        """Consume a value whose lease has already ended."""
        if peer := self.peers.other(source):
            peer.acknowledge(source, incarnation, sequence)
        elif incarnation == self.endpoint.incarnation:
            self.outbox.table.acknowledge(sequence)

    @contextmanager
    def in_step(self, step: Step) -> Iterator[None]:
        """A block that fails if its step is aborted or cleaned up."""
        with Scope() as scope:
            self._join_step(step, scope)
            try:
                yield
            finally:
                self._leave_step(step, scope)

    def _join_step(self, step: Step, waiter: Waiter) -> None:
        if step is not None:
            self.aborts.check(step)
        self._steps.setdefault(step, Waiters())[waiter] = None

    def _leave_step(self, step: Step, waiter: Waiter) -> None:
        waiters = self._steps[step]
        del waiters[waiter]
        if not waiters:
            del self._steps[step]

    def cleanup(self, step: Step, asker: object = None) -> None:
        self.catch_up(list(self.on_credit), asker)
        self.aborts.forget(step)
        error = AbortedError(f"step {step!r} was cleaned up on {self.name}")
        if step is None:
            for request in reversed([each for each in self._requests if each.queue.step is None]):
                request.fail(error)
        self._end_step(step, error)
        if step is None:
            self._drop_versions()

    def _end_step(self, step: Step, error: AbortedError) -> None:
        if step in self._steps:
            self._steps[step].fail_all(error)
        self.wildcards.drop_step(step)
        for peer in self.peers:
            peer.drop_step(step, error)
        self.outbox.table.drop_step(step, error)

    def close(self) -> None:
        for request in reversed(list(self._requests)):
            request.close(ABANDONS)
        for peer in self.peers:
            peer.close(FailedPreconditionError(f"{self.name} was closed"))
        self._drop_versions()

    def _drop_versions(self) -> None:
        self.versions.drop()
        self.cache.clear()

    def waiting(self) -> tuple[int, float | None]:
        """How many requests wait, and since when the first has."""
        return len(self._requests), next((each.since for each in self._requests), None)

    def stats(self, *, in_full: bool = True) -> pb.Stats:
        """Unless it is `in_full`, its cost does not grow with what is held."""
        budget, allocator = self.outbox.budget, self.endpoint.allocator
        stats = pb.Stats(
            memory=budget.limits.memory,
            buffered_bytes=min(budget.memory - budget.set_aside, budget.limits.memory),
            headroom_bytes=budget.headroom.used,
            idle_bytes=allocator.pool.idle_bytes,
            shared_bytes=shared_bytes(),
            buffered_device_bytes=budget.device_memory,
            leases=self.relays.count + self.outbox.table.leases + self.versions.pins,
            bytes_sent=self.bytes_sent,
            cached_bytes=self.cache.nbytes,
            bytes_received=self.from_peers,
            client_bytes_received=self.from_clients,
            nic_bytes_received=self.endpoint.bytes_received_by_nic(),
            pool_bytes=allocator.pool.nbytes,
            device_pool_bytes=allocator.devices.pool_bytes,
        )
        if in_full:
            self.outbox.describe(stats, self.endpoint.incarnation)
            self.versions.describe(stats)
            add_waiters(stats, ((each.key, each.queue.step, each.since) for each in self._requests))
        self.peers.describe(stats, in_full=in_full)
        return stats
