"""Reading chunks of other workers' versions, and keeping them for clients and for other daemons."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field

from tensorex.concurrency import Scope
from tensorex.errors import (
    NotFoundError,
    RedirectError,
    SessionLostError,
    TensorexError,
    UnavailableError,
)
from tensorex.keys import Key, queue_of
from tensorex.names import DeviceName, WorkerName
from tensorex.net.addresses import Address
from tensorex.net.endpoint import Endpoint
from tensorex.sharding.boxes import chunk_sizes, decode_boxes
from tensorex.transfer.peer import Peer
from tensorex.transfer.requests import ONCE
from tensorex.v1 import worker_pb2 as pb
from tensorex.values.destinations import RegionDestination
from tensorex.values.payloads import Payload, chunk_payload
from tensorex_server.exchange.headroom import LEAST_PATIENCE, Headroom
from tensorex_server.exchange.peers import Peers

log = logging.getLogger("tensorex")
RELAY_CONNECT_SECONDS = 2.0
BLOCKLIST_SECONDS = 60.0  # how long a relay that could not be reached is passed over
MOST_FAILURES = 3  # of relays, after which the publisher must serve
KEEP_SECONDS = 60.0  # how long a chunk that nobody uses is kept


class ChunkReader:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._blocklist: dict[str, float] = {}

    async def read(
        self,
        key: Key,
        read: pb.Read,
        into: RegionDestination,
        on_ask: Callable[[WorkerName], None] = lambda _: None,
    ) -> None:
        """Ask the publisher, and then any relay that it names, until one of them serves it."""
        while True:
            now = time.monotonic()
            self._blocklist = {
                name: until for name, until in self._blocklist.items() if until > now
            }
            read.unreachable[:] = [*self._blocklist, *read.failed]
            read.direct = read.direct or len(read.unreachable) >= MOST_FAILURES
            on_ask(key.src.worker)
            try:
                return await _take(self._peers[key.src.worker], key, read, into)
            except RedirectError as redirect:
                name, address = redirect.relay
            on_ask(worker := DeviceName.parse(name).worker)
            relay = self._peers[worker]
            if not (relay.is_configured or relay.connections):
                relay.address = Address.parse("a relay's address", address)
            try:
                return await _take(relay, key, read, into, is_relay=True)
            except TensorexError as error:
                log.info("%s did not serve a chunk of %r: %s", relay, key.name, error)
                if isinstance(error, NotFoundError):
                    read.failed.append(name)
                else:
                    self._blocklist[name] = time.monotonic() + BLOCKLIST_SECONDS


async def _take(
    peer: Peer, key: Key, read: pb.Read, into: RegionDestination, *, is_relay: bool = False
) -> None:
    request = peer.request(key, queue_of(key, None), ONCE, pb.Query(read=read))
    request.start()
    with closing(request):
        if is_relay and not peer.is_connected:
            unreached = UnavailableError("it could not be reached")
            peer.give_up_after(request, RELAY_CONNECT_SECONDS, lambda: unreached)
        await request.take(into)


class _StalledError(NotFoundError):
    pass


@dataclass(eq=False)
class _Cached:
    publisher: WorkerName
    name: str
    serial: int  # of its version
    patience: float
    scope: Scope = field(default_factory=Scope)  # of its load
    loading: asyncio.Task[Payload] = field(init=False, repr=False)
    nbytes: int = 0  # taken before its publisher hears of it
    users: int = 0
    expiry: asyncio.TimerHandle | None = None

    def __post_init__(self) -> None:
        self.source = self.publisher  # or the relay that is being asked

    def on_ask(self, source: WorkerName) -> None:
        self.source = source

    def give_way(self) -> None:
        self.scope.fail(_StalledError("the relay gave up the chunk, since its source is busy"))


class ChunkCache:
    """Chunks that are not in use make way for any that are needed, and for a newer version's."""

    def __init__(
        self, endpoint: Endpoint, peers: Peers, reader: ChunkReader, headroom: Headroom
    ) -> None:
        self._endpoint, self._peers, self._reader = endpoint, peers, reader
        self._headroom, headroom.evict = headroom, self._evict
        self._chunks: dict[Hashable, _Cached] = {}
        self._idle: OrderedDict[Hashable, _Cached] = OrderedDict()  # least recently used first

    @property
    def nbytes(self) -> int:
        return self._headroom.taken["chunk"]

    def loading(self) -> list[_Cached]:
        return [cached for cached in self._chunks.values() if not cached.loading.done()]

    async def get(self, key: Key, read: pb.Read, held: ExitStack, *, may_load: bool) -> Payload:
        """One transfer serves all who ask. Only a client's asking starts it."""
        name, patience = (read.serial, read.boxes), LEAST_PATIENCE
        while may_load or (name in self._chunks and self._chunks[name].nbytes):
            with ExitStack() as attempt, suppress(_StalledError):
                cached = self._use(name, key, read, patience)
                attempt.callback(self._release, name, cached)
                payload = await asyncio.shield(cached.loading)
                held.push(attempt.pop_all())
                return payload
            if not may_load:
                break
            patience *= 2
            await self._until_awake(cached.source)
        raise NotFoundError("the relay does not have this chunk")

    def _use(self, name: Hashable, key: Key, read: pb.Read, patience: float) -> _Cached:
        cached = self._chunks.get(name)
        if cached is None:
            cached = self._chunks[name] = _Cached(key.src.worker, key.name, read.serial, patience)
            cached.loading = self._endpoint.tasks.spawn(self._load(key, read, cached))
        elif self._idle.pop(name, None) and cached.expiry is not None:
            cached.expiry.cancel()
        cached.users += 1
        return cached

    async def _until_awake(self, source: WorkerName) -> None:
        await asyncio.sleep(0)  # for the load's other users to let it go
        for connection in self._peers[source].connections[:1]:
            with suppress(SessionLostError):
                await connection.session.call(ping=pb.Nothing())

    def clear(self) -> None:
        for name in list(self._idle):
            self._drop(name)

    async def _load(self, key: Key, read: pb.Read, cached: _Cached) -> Payload:
        sizes = chunk_sizes([box.nbytes for box in decode_boxes(read.boxes)])
        nbytes = min(sum(sizes), self._headroom.limit)
        oldest = next(iter(self._idle.values()), None)
        if oldest is not None and oldest.serial != cached.serial:
            self._drop_other_versions(cached)
        with cached.scope:
            await self._headroom.take("chunk", nbytes)
            cached.nbytes = nbytes
            regions = await self._endpoint.allocator.allocate(sizes)
            own = pb.Read(serial=read.serial, boxes=read.boxes, will_serve=True)
            await self._reader.read(key, own, RegionDestination(regions), cached.on_ask)
        return chunk_payload(regions)

    def _drop_other_versions(self, wanted: _Cached) -> None:
        for name, cached in list(self._idle.items()):
            is_same_name = (cached.publisher, cached.name) == (wanted.publisher, wanted.name)
            if is_same_name and cached.serial != wanted.serial:
                self._drop(name)

    def _evict(self) -> bool:
        if has_idle := bool(self._idle):
            self._drop(next(iter(self._idle)))
        return has_idle

    def _release(self, name: Hashable, cached: _Cached) -> None:
        cached.users -= 1
        if cached.users:
            return None
        loading = cached.loading
        if not loading.done() or loading.cancelled() or loading.exception() is not None:
            return self._drop(name)
        self._idle[name] = cached
        cached.expiry = asyncio.get_running_loop().call_later(KEEP_SECONDS, self._drop, name)
        self._headroom.make_room(0)
        self._headroom.on_freed()

    def _drop(self, name: Hashable) -> None:
        cached = self._chunks.pop(name)
        self._idle.pop(name, None)
        if cached.expiry is not None:
            cached.expiry.cancel()
        cached.loading.cancel()
        del cached.loading  # a failed load's traceback leads back here, and would keep its memory
        self._headroom.give("chunk", cached.nbytes)
