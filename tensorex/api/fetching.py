"""One `fetch`: agrees on a version, pins it at each source, and reads the chunks that it needs."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from google.protobuf.message import DecodeError

from tensorex.concurrency import Scope, run_all
from tensorex.errors import NotFoundError, ProtocolError
from tensorex.keys import Key
from tensorex.memory.regions import Region
from tensorex.sharding.boxes import Chunk, encode_boxes
from tensorex.sharding.geometry import Move
from tensorex.sharding.plans import Assembly, Published
from tensorex.threads import waiters
from tensorex.transfer.requests import Request
from tensorex.v1 import worker_pb2 as pb
from tensorex.values.descriptors import Descriptor
from tensorex.values.destinations import Destination, RegionDestination

if TYPE_CHECKING:
    from tensorex.api.node import Node

CHUNKS_IN_FLIGHT = 3  # from each source, so that packing, moving and unpacking overlap
_NEVER_ANSWERED = pb.Query(version={"above": 2**63 - 1})


def _fail_with(scope: Scope, feed: Request, _: object) -> None:
    if feed.error is not None:
        scope.fail(feed.error)


class Fetch:
    descriptor: Descriptor
    scalars: bytes
    destination_gpu = None

    def __init__(self, node: Node, keys: list[Key], destination: Destination) -> None:
        self._node, self._destination, self.allocator = node, destination, node._endpoint.allocator
        # Bound to an incarnation by its first answer, so that nothing comes from a later one.
        self._keys = list(keys)
        self._editions = [pb.Edition() for _ in keys]

    async def run(self, version: int | None, after: int | None) -> tuple[int, Any]:
        await self._destination.prepare()
        while True:
            self._has_pinned = False
            try:
                with ExitStack() as pins:
                    await self._pin(version, after, pins)
                    value = await self._land()
                    for pin in self._pins:
                        await pin.close_and_tell()
                    return self._editions[0].version, value
            except NotFoundError:
                # A broken connection cost us the pin. Asking again finds a newer version, or
                # hears which are held instead of the one that was named.
                if version is not None and not self._has_pinned:
                    raise

    async def _pin(self, version: int | None, after: int | None, pins: ExitStack) -> None:
        self._pins: list[Request] = []
        if len(self._keys) == 1:
            return await self._ask(
                0, pb.VersionQuery(exactly=version, above=after, pin="PIN_IT"), pins
            )
        with Scope() as scope, ExitStack() as watches:
            for key in self._keys:  # so that a source's death is seen while we wait for another
                feed = self._node._query(key, _NEVER_ANSWERED)
                feed.start()
                feed.listener = partial(_fail_with, scope, feed)
                watches.callback(feed.close)
            await self._pin_common(version, after, pins)

    async def _pin_common(self, version: int | None, after: int | None, pins: ExitStack) -> None:
        everyone, editions = range(len(self._keys)), self._editions
        ask = partial(pb.VersionQuery, exactly=version, above=after)
        while True:
            # Nothing is pinned while we wait for one source, or another could wait for us.
            await run_all(self._ask(source, ask(), None) for source in everyone)
            with ExitStack() as all_pins:  # or a quick publisher could outrun us for ever
                await run_all(self._ask(each, ask(pin="PIN_ALL"), all_pins) for each in everyone)
                common = set.intersection(*(set(edition.held) for edition in editions))
                newest = version if version is not None else max(common, default=None)
                if newest is not None and (after is None or newest > after):
                    chosen = [ask(pin="PIN_IT", serial=each.held[newest]) for each in editions]
                    return await run_all(self._ask(*each, pins) for each in enumerate(chosen))
            # Versions rise, so the next common one must be new at the source that is behind.
            behind = min(everyone, key=lambda source: editions[source].version)
            await self._ask(behind, pb.VersionQuery(above=editions[behind].version), None)

    async def _ask(self, source: int, query: pb.VersionQuery, pins: ExitStack | None) -> None:
        """A pin is the lease on the answer."""
        with ExitStack() as stack:
            feed = self._node._query(self._keys[source], pb.Query(version=query))
            feed.start()
            (pins or stack).callback(feed.close)
            while not feed.arrived:
                await feed.changed()
            self._has_pinned |= query.pin in (query.PIN_IT, query.PIN_ALL)
            if query.pin == query.PIN_IT:
                self._pins.append(feed)
            (answer,) = feed.arrived.values()
            self._keys[source] = replace(self._keys[source], incarnation=answer.incarnation)
            try:
                self._editions[source] = pb.Edition.FromString(answer.scalars)
            except DecodeError as error:
                raise ProtocolError(f"{answer.source}'s answer is malformed: {error}") from None

    async def _land(self) -> Any:
        sources = [
            Published(str(key.src.worker), Descriptor(each.manifest, each.sizes[:]), each.scalars)
            for key, each in zip(self._keys, self._editions, strict=True)
        ]
        assembly = await waiters.run(partial(Assembly, sources, self._destination.out))
        self.descriptor, self.scalars, self._chunks = (
            assembly.descriptor,
            assembly.scalars,
            assembly.chunks,
        )
        return await self._destination.land(self)

    async def fill(self, targets: Sequence[Region | None]) -> list[Region]:
        regions = await self.allocator.complete(self.descriptor.sizes, targets)

        async def work(source: int, chunks: Any) -> None:
            for moves in chunks:
                await self._read(source, moves, regions)

        queues = [iter(chunks) for chunks in self._chunks]
        await run_all(work(*each) for each in enumerate(queues) for _ in range(CHUNKS_IN_FLIGHT))
        return regions

    async def _read(self, source: int, moves: list[Move], regions: list[Region]) -> None:
        chunk = await Chunk.of([move.target.within(regions) for move in moves], self.allocator)
        boxes = encode_boxes(move.source for move in moves)
        read = pb.Read(serial=self._editions[source].serial, boxes=boxes)
        await self._node._read_chunk(self._keys[source], read, RegionDestination(chunk.regions))
        await chunk.unpack(self.allocator)

    async def claim(self) -> None:
        """Each chunk was claimed as it came."""
