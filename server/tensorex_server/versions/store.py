"""The versions that this worker has published."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

from tensorex.errors import InvalidArgumentError, NotFoundError
from tensorex.memory.allocator import Allocator
from tensorex.memory.regions import Region
from tensorex.names import WorkerName
from tensorex.protocol.routes import Publication
from tensorex.sharding.boxes import Chunk, decode_boxes
from tensorex.v1 import worker_pb2 as pb
from tensorex.values.descriptors import Descriptor
from tensorex.values.payloads import Payload
from tensorex_server.exchange.budget import Footprint
from tensorex_server.exchange.outbox import Outbox
from tensorex_server.versions.fanout import Fanout

_EDITION = Descriptor(b"an Edition, in place of scalars", ())


def chunk_payload(chunk_regions: list[Region]) -> Payload:
    return Payload(
        Descriptor(b"a chunk", [each.nbytes for each in chunk_regions]), b"", chunk_regions
    )


@dataclass(eq=False)
class _Edition:
    name: str
    version: int
    payload: Payload
    cost: tuple[int, int]
    # Tells it from a version of the same number that was published before, or elsewhere.
    serial: int = field(default_factory=lambda: secrets.randbits(64))
    fanout: Fanout = field(default_factory=Fanout)
    pins: int = 0
    is_kept: bool = True


class VersionStore:
    def __init__(self, own: WorkerName, outbox: Outbox, allocator: Allocator) -> None:
        self._own, self._outbox, self._allocator = own, outbox, allocator
        self._kept: dict[str, dict[int, _Edition]] = {}  # oldest first
        self._editions: dict[int, _Edition] = {}  # those that are kept or pinned
        self._changed = asyncio.Event()
        self.pins = 0

    @property
    def versions(self) -> int:
        return len(self._editions)

    async def make_room(self, name: str, publication: Publication, cost: tuple[int, int]) -> None:
        """Wait until a version fits, if need be in the place of those that it will push out.

        They go only then, so that a call that fails here leaves them.
        """
        outbox = self._outbox
        while True:
            self._check_order(name, publication.version)
            leaving = self._surplus(name, publication.keep - 1)
            freed = [sum(each.cost[kind] for each in leaving) for kind in (0, 1)]
            outbox.check_fits(cost, [outbox.kept[kind] - freed[kind] for kind in (0, 1)])
            if outbox.room.fits(cost):
                return None
            if outbox.room.fits((cost[0] - freed[0], cost[1] - freed[1])):
                return self._evict(leaving)
            await outbox.changed()

    def add(
        self, name: str, publication: Publication, payload: Payload, cost: tuple[int, int]
    ) -> None:
        """Take a version, and the room that has been reserved for it."""
        try:
            self._check_order(name, publication.version)  # another client may have been quicker
        except InvalidArgumentError:
            self._outbox.unreserve(cost)
            raise
        edition = _Edition(name, publication.version, payload, cost)
        self._kept.setdefault(name, {})[edition.version] = self._editions[edition.serial] = edition
        self._count(edition, 1)
        self._evict(self._surplus(name, publication.keep))
        self._outbox.reconsider()
        self._changed.set()

    def versions_of(self, name: str) -> list[int]:
        return list(self._kept.get(name, ()))

    def drop(self, name: str | None = None) -> None:
        """Evict every version of a name, or of all."""
        for each in list(self._kept) if name is None else [name]:
            self._evict(self._surplus(each, 0))

    async def unpinned(self) -> None:
        while self.pins:
            await self._change()

    async def find(self, name: str, query: pb.VersionQuery, held: ExitStack) -> Payload:
        """Wait for a version, and say what it is and which others are kept."""
        while (edition := self._look_up(name, query)) is None:
            await self._change()
        kept = self._kept.get(name, {}).values()
        answer = pb.Edition(version=edition.version, serial=edition.serial)
        answer.held.update({each.version: each.serial for each in kept})
        for each in kept if query.pin == query.PIN_ALL else ():
            self._pin(each, held)
        if query.pin == query.PIN_IT:
            self._pin(edition, held)
            answer.manifest, answer.scalars = (
                edition.payload.descriptor.manifest,
                edition.payload.scalars,
            )
            answer.sizes.extend(edition.payload.descriptor.sizes)
        return Payload(_EDITION, answer.SerializeToString(), b"")

    async def read(
        self,
        read: pb.Read,
        reader: WorkerName,
        locate: Callable[[str], str | None],
        held: ExitStack,
    ) -> Payload:
        """Some boxes of a version. Raises RedirectError if a relay is to serve them instead."""
        edition = self._pinned(read.serial)
        boxes = [box.within(edition.payload.regions) for box in decode_boxes(read.boxes)]
        if reader != self._own:
            edition.fanout.direct(read, str(reader), locate)
        self._pin(edition, held)
        chunk = await Chunk.of(boxes, self._allocator)
        await chunk.pack(self._allocator)
        return chunk_payload(chunk.regions)

    def describe(self, stats: pb.Stats) -> None:
        for each in self._editions.values():
            nbytes = each.payload.descriptor.nbytes
            stats.versions.add(name=each.name, version=each.version, nbytes=nbytes, pins=each.pins)

    def _pinned(self, serial: int) -> _Edition:
        if serial not in self._editions:
            raise NotFoundError(f"{self._own} evicted the version while its reader was cut off")
        return self._editions[serial]

    def _look_up(self, name: str, query: pb.VersionQuery) -> _Edition | None:
        if query.HasField("serial"):
            return self._pinned(query.serial)
        kept = self._kept.get(name)
        if kept is None:
            return None
        newest = next(reversed(kept.values()))
        if not query.HasField("exactly"):
            return None if query.HasField("above") and newest.version <= query.above else newest
        if query.exactly not in kept and query.exactly < newest.version:
            raise NotFoundError(
                f"version {query.exactly} was evicted or never published: {self._own} holds "
                f"{', '.join(map(str, kept))}"
            )
        return kept.get(query.exactly)

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _check_order(self, name: str, version: int) -> None:
        newest = next(reversed(self._kept.get(name, {})), None)
        if newest is not None and version <= newest:
            raise InvalidArgumentError(f"versions must rise, and {newest} is already published")

    def _surplus(self, name: str, keep: int) -> list[_Edition]:
        kept = list(self._kept.get(name, {}).values())
        return kept[: max(0, len(kept) - keep)]

    def _evict(self, editions: list[_Edition]) -> None:
        for edition in editions:
            del self._kept[edition.name][edition.version]
            if not self._kept[edition.name]:
                del self._kept[edition.name]
            edition.is_kept = False
            self._count(edition, -1)
            self._free_if_unused(edition)

    def _count(self, edition: _Edition, sign: int) -> None:
        totals = zip(self._outbox.kept, edition.cost, strict=True)
        self._outbox.kept = Footprint(*(total + sign * own for total, own in totals))

    def _pin(self, edition: _Edition, held: ExitStack) -> None:
        def unpin() -> None:
            edition.pins -= 1
            self.pins -= 1
            self._free_if_unused(edition)
            self._changed.set()

        edition.pins += 1
        self.pins += 1
        held.callback(unpin)

    def _free_if_unused(self, edition: _Edition) -> None:
        if not (edition.is_kept or edition.pins):
            del self._editions[edition.serial]
            self._outbox.unreserve(edition.cost)
