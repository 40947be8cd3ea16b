"""One `fetch`: agrees on a version, pins it at each source, and reads the chunks that it needs."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from google.protobuf.message import DecodeError

from tensorex.api.backend import Backend
from tensorex.api.calls import Pending, about
from tensorex.api.runner import Runner
from tensorex.concurrency import Scope, run_all
from tensorex.errors import (
    DeadlineExceededError,
    InvalidArgumentError,
    NotFoundError,
    ProtocolError,
    TensorexError,
)
from tensorex.keys import Key, check_version, queue_of
from tensorex.memory.regions import Region
from tensorex.protocol.routes import Route
from tensorex.sharding.boxes import Chunk, encode_boxes
from tensorex.sharding.geometry import Move
from tensorex.sharding.plans import Assembly, Published
from tensorex.threads import waiters
from tensorex.transfer.requests import ONCE, Listener, Request
from tensorex.v1 import worker_pb2 as pb
from tensorex.values.descriptors import Descriptor
from tensorex.values.destinations import Destination, NewTensors, OutTree, RegionDestination
from tensorex.values.outs import Out

CHUNKS_IN_FLIGHT = 3  # from each source, so that packing, moving and unpacking overlap
_NO_VERSION = pb.Query(version={"above": 2**63 - 1})  # so only a failure can end it


def fetch(
    runner: Runner,
    route: Route,
    version: int | None,
    after: int | None,
    out: Any,
    device: Any,
    framework: str | None,
    timeout: float | None,
) -> Pending[tuple[int, Any]]:
    """Check the arguments now, and return the rest of the call."""
    if version is not None and after is not None:
        raise InvalidArgumentError(f"{route}: give `version` or `after`, not both")
    version = None if version is None else check_version("version", version)
    after = None if after is None else check_version("after", after)
    try:
        destination: Destination = NewTensors(device, framework, route.keys[0].dst.gpu, True)
        if out is not None:
            destination = OutTree(Out(out, sharded=True))
    except TensorexError as error:
        raise about(route, error) from error.__cause__

    async def run() -> tuple[int, Any]:
        try:
            with runner.call(route, timeout):
                return await Fetch(runner.backend, route.keys, destination).run(version, after)
        except DeadlineExceededError as error:
            raise await runner.with_near_misses(error, route, timeout) from None

    return runner.traced(route, run())


class _SourceWatch(Listener):
    """Fails a scope if a source dies while it waits for another."""

    def __init__(self, scope: Scope, request: Request) -> None:
        self._scope, self._request = scope, request

    def on_change(self) -> None:
        if self._request.error is not None:
            self._scope.fail(self._request.error)


class Fetch:
    """Its destination reads it as it would a leased value."""

    descriptor: Descriptor
    scalars: bytes
    destination_gpu = None

    def __init__(self, backend: Backend, keys: list[Key], destination: Destination) -> None:
        self._backend, self._destination = backend, destination
        self.allocator = backend.endpoint.allocator
        # Bound to an incarnation by its first answer, so that nothing comes from a later one.
        self._keys = list(keys)
        self._answers = [pb.Edition() for _ in keys]

    def _query(self, key: Key, query: pb.Query) -> Request:
        request = self._backend.request(key, queue_of(key, None), ONCE, query)
        request.start()
        return request

    async def run(self, version: int | None, after: int | None) -> tuple[int, Any]:
        await self._destination.prepare()
        while True:
            self._has_pinned = False
            try:
                with ExitStack() as pins:
                    await self._pin(version, after, pins)
                    value = await self._write()
                    for pin in self._pins:
                        await pin.until_can_ack()
                        pin.close()
                    return self._answers[0].version, value
            except NotFoundError:
                # A broken connection cost us the pin. Asking again finds a newer version, or
                # hears which are held instead of the one that was named.
                if version is not None and not self._has_pinned:
                    raise

    async def _pin(self, version: int | None, after: int | None, pins: ExitStack) -> None:
        self._pins: list[Request] = []
        if len(self._keys) == 1:
            query = pb.VersionQuery(exactly=version, above=after, pin="PIN_IT")
            return await self._ask(0, query, pins)
        with Scope() as scope, ExitStack() as watches:
            for key in self._keys:
                request = self._query(key, _NO_VERSION)
                request.listener = _SourceWatch(scope, request)
                watches.callback(request.close)
            await self._pin_common(version, after, pins)

    async def _pin_common(self, version: int | None, after: int | None, pins: ExitStack) -> None:
        everyone, answers = range(len(self._keys)), self._answers
        ask = partial(pb.VersionQuery, exactly=version, above=after)
        while True:
            # Nothing is pinned while we wait for one source, or another could wait for us.
            await run_all(self._ask(source, ask(), None) for source in everyone)
            with ExitStack() as all_pins:  # or a quick publisher could outrun us for ever
                await run_all(self._ask(each, ask(pin="PIN_ALL"), all_pins) for each in everyone)
                common = set.intersection(*(set(answer.held) for answer in answers))
                newest = version if version is not None else max(common, default=None)
                if newest is not None and (after is None or newest > after):
                    chosen = [ask(pin="PIN_IT", serial=each.held[newest]) for each in answers]
                    return await run_all(self._ask(*each, pins) for each in enumerate(chosen))
            # Versions rise, so the next common one must be new at the source that is behind.
            behind = min(everyone, key=lambda source: answers[source].version)
            await self._ask(behind, pb.VersionQuery(above=answers[behind].version), None)

    async def _ask(self, source: int, query: pb.VersionQuery, pins: ExitStack | None) -> None:
        """A pin is the lease on the answer."""
        with ExitStack() as stack:
            request = self._query(self._keys[source], pb.Query(version=query))
            (pins or stack).callback(request.close)
            answer = await request.next_lease()
            self._has_pinned |= query.pin in (query.PIN_IT, query.PIN_ALL)
            if query.pin == query.PIN_IT:
                self._pins.append(request)
            self._keys[source] = replace(self._keys[source], incarnation=answer.incarnation)
            try:
                self._answers[source] = pb.Edition.FromString(answer.scalars)
            except DecodeError as error:
                raise ProtocolError(f"{answer.source}'s answer is malformed: {error}") from None

    async def _write(self) -> Any:
        sources = [
            Published(str(key.src.worker), Descriptor(each.manifest, each.sizes[:]), each.scalars)
            for key, each in zip(self._keys, self._answers, strict=True)
        ]
        out = self._destination.out if isinstance(self._destination, OutTree) else None
        self._assembly = await waiters.run(partial(Assembly, sources, out))
        self.descriptor, self.scalars = self._assembly.descriptor, self._assembly.scalars
        return await self._destination.write(self)

    async def fill(self, targets: Sequence[Region | None]) -> list[Region]:
        regions = await self.allocator.complete(self.descriptor.sizes, targets)

        async def work(source: int, chunks: Any) -> None:
            for moves in chunks:
                await self._read(source, moves, regions)

        queues = [iter(chunks) for chunks in self._assembly.chunks]
        await run_all(work(*each) for each in enumerate(queues) for _ in range(CHUNKS_IN_FLIGHT))
        return regions

    async def _read(self, source: int, moves: list[Move], regions: list[Region]) -> None:
        chunk = await Chunk.of([move.target.within(regions) for move in moves], self.allocator)
        boxes = encode_boxes(move.source for move in moves)
        read = pb.Read(serial=self._answers[source].serial, boxes=boxes)
        await self._backend.read_chunk(self._keys[source], read, RegionDestination(chunk.regions))
        await chunk.unpack(self.allocator)

    async def claim(self) -> None:
        """Each chunk was claimed as it came."""
