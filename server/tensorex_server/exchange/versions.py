"""The versions that this worker has published, and which daemons have each chunk of them."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

from tensorex.errors import InvalidArgumentError, NotFoundError, RedirectError
from tensorex.memory.allocator import Allocator
from tensorex.names import WorkerName
from tensorex.protocol.routes import Route
from tensorex.sharding.boxes import Chunk, decode_boxes
from tensorex.v1 import worker_pb2 as pb
from tensorex.values.payloads import Payload, answer_payload, chunk_payload
from tensorex_server.exchange.budget import NO_BYTES, Footprint, Reservation
from tensorex_server.exchange.outbox import Outbox

CHILDREN = 2  # of a relay
MAX_CHUNKS = 65_536  # of one version, whose relays are remembered


@dataclass(slots=True)
class _Relay:
    children: int = 0
    has_failed: bool = False


class Fanout:
    """The daemons that ask for a chunk form a binary tree, in the order in which they first did.

    A reader is only ever sent to one that is before it, so no two can wait for each other.
    """

    def __init__(self) -> None:
        self._chunks: dict[int, dict[str, _Relay]] = {}

    def direct(self, read: pb.Read, reader: str, locate: Callable[[str], str | None]) -> None:
        """Raise RedirectError, unless the publisher must serve the read itself."""
        chunk = hash(read.boxes)  # a collision costs a retry
        relays = self._chunks.get(chunk, {})
        if read.will_serve and (relays or len(self._chunks) < MAX_CHUNKS):
            relays = self._chunks.setdefault(chunk, relays)
            relays.setdefault(reader, _Relay()).has_failed = False
        for name in read.failed:
            if name in relays:
                relays[name].has_failed = True
        best, redirect = None, None
        for name, relay in relays.items():
            if name == reader or (best is not None and best.children < CHILDREN):
                break
            is_usable = not relay.has_failed and name not in read.unreachable
            is_better = best is None or relay.children < best.children
            if is_usable and is_better and (address := locate(name)) is not None:
                best, redirect = relay, RedirectError.to(name, address)
        if best is not None and redirect is not None and not read.direct:
            best.children += 1
            raise redirect.reworded()


@dataclass(eq=False)
class _Version:
    name: str
    number: int
    payload: Payload
    reservation: Reservation
    # Tells it from a version of the same number that was published before, or elsewhere.
    serial: int = field(default_factory=lambda: secrets.randbits(64))
    fanout: Fanout = field(default_factory=Fanout)
    pins: int = 0
    is_kept: bool = True
    is_being_replaced: bool = False  # by a version that counts on its budget


class VersionStore:
    def __init__(self, own: WorkerName, outbox: Outbox, allocator: Allocator) -> None:
        self._own, self._outbox, self._allocator = own, outbox, allocator
        self._kept: dict[str, dict[int, _Version]] = {}  # oldest first
        self._by_serial: dict[int, _Version] = {}  # those that are kept or pinned
        self._changed = asyncio.Event()
        self.pins = 0

    def __len__(self) -> int:
        return len(self._by_serial)

    async def publish(
        self, route: Route, size: Footprint, fill: Callable[[], Awaitable[Payload]]
    ) -> None:
        """Add a version. Those that it pushes out go only once it is whole.

        If it fits only in their place, it takes headroom, and new readers wait meanwhile.
        """
        assert route.publication is not None
        name, (number, keep), budget = route.keys[0].name, route.publication, self._outbox.budget
        replaced = await self._until_it_fits(name, number, keep, size)
        with ExitStack() as stack:
            for version in replaced:
                version.is_being_replaced = True
                stack.callback(self._end_replacing, version)
            if replaced:  # in line it could wait for a receiver that waits for these versions
                growth = Footprint(*(max(0, n) for n in size.less(_sizes(replaced))))
                reservation = budget.charge(Reservation(budget, growth, ()))
                rooms = budget.headroom, budget.device_headroom
                for room, nbytes in zip(rooms, size.less([growth]), strict=True):
                    room.take_now("version", nbytes)
                    stack.callback(room.give, "version", nbytes)
            else:
                reservation = await self._outbox.reserve(size, route)
            stack.callback(budget.release, reservation)
            payload = await fill()
            while any(version.pins for version in replaced):
                await self._change()
            self._check_order(name, number)  # another client may have been quicker
        version = _Version(name, number, payload, budget.charge(Reservation(budget, size, ())))
        self._kept.setdefault(name, {})[number] = self._by_serial[version.serial] = version
        self._evict(self._surplus(name, keep), added=size)

    async def _until_it_fits(
        self, name: str, number: int, keep: int, size: Footprint
    ) -> list[_Version]:
        """Returns the versions in whose place it must go, if any."""
        outbox = self._outbox
        while True:
            self._check_order(name, number)
            leaving = self._surplus(name, keep - 1)
            outbox.check_fits(size, outbox.published.less(_sizes(leaving)))
            if outbox.budget.fits(size):
                return []
            leaving = [version for version in leaving if not version.is_being_replaced]
            if outbox.budget.fits(size.less(_sizes(leaving))):
                return leaving
            await outbox.budget.until_freed()

    def _end_replacing(self, version: _Version) -> None:
        version.is_being_replaced = False
        self._free_if_unused(version)
        self._outbox.budget.wake()
        self._changed.set()

    def numbers(self, name: str) -> list[int]:
        return list(self._kept.get(name, ()))

    def drop(self, name: str | None = None) -> None:
        """Evict every version of a name, or of all."""
        for each in list(self._kept) if name is None else [name]:
            self._evict(self._surplus(each, 0))

    async def until_unpinned(self) -> None:
        while self.pins:
            await self._change()

    async def find(self, name: str, query: pb.VersionQuery, held: ExitStack) -> Payload:
        """Wait for a version, and say what it is and which others are kept."""
        while (version := self._look_up(name, query)) is None or self._must_wait(version, query):
            await self._change()
        kept = self._kept.get(name, {}).values()
        answer = pb.Edition(version=version.number, serial=version.serial)
        answer.held.update({each.number: each.serial for each in kept})
        for each in kept if query.pin == query.PIN_ALL else ():
            self._pin(each, held)
        if query.pin == query.PIN_IT:
            self._pin(version, held)
            descriptor = version.payload.descriptor
            answer.manifest, answer.scalars = descriptor.manifest, version.payload.scalars
            answer.sizes.extend(descriptor.sizes)
        return answer_payload(answer)

    async def read(
        self,
        read: pb.Read,
        reader: WorkerName,
        locate: Callable[[str], str | None],
        held: ExitStack,
    ) -> Payload:
        """Some boxes of a version. Raises RedirectError if a relay is to serve them instead."""
        version = self._pinned(read.serial)
        boxes = [box.within(version.payload.regions) for box in decode_boxes(read.boxes)]
        if reader != self._own:
            version.fanout.direct(read, str(reader), locate)
        self._pin(version, held)
        chunk = await Chunk.of(boxes, self._allocator)
        await chunk.pack(self._allocator)
        return chunk_payload(chunk.regions)

    def describe(self, stats: pb.Stats) -> None:
        for each in self._by_serial.values():
            nbytes = each.payload.descriptor.nbytes
            stats.versions.add(name=each.name, version=each.number, nbytes=nbytes, pins=each.pins)

    def _pinned(self, serial: int) -> _Version:
        if serial not in self._by_serial:
            raise NotFoundError(f"{self._own} evicted the version while its reader was cut off")
        return self._by_serial[serial]

    def _look_up(self, name: str, query: pb.VersionQuery) -> _Version | None:
        if query.HasField("serial"):
            return self._pinned(query.serial)
        kept = self._kept.get(name)
        if kept is None:
            return None
        newest = next(reversed(kept.values()))
        if not query.HasField("exactly"):
            return None if query.HasField("above") and newest.number <= query.above else newest
        if query.exactly not in kept and query.exactly < newest.number:
            raise NotFoundError(
                f"version {query.exactly} was evicted or never published: {self._own} holds "
                f"{', '.join(map(str, kept))}"
            )
        return kept.get(query.exactly)

    def _must_wait(self, version: _Version, query: pb.VersionQuery) -> bool:
        """New readers wait while a version is replaced, or they could hold it up for ever.

        One that already pins something goes on, since another publisher may be waiting for it.
        """
        if query.pin == query.PIN_NONE:  # a reader of several sources, which may choose any
            return any(each.is_being_replaced for each in self._kept.get(version.name, {}).values())
        has_pins = query.HasField("serial") or query.pin == query.PIN_ALL
        return version.is_being_replaced and not has_pins

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _check_order(self, name: str, number: int) -> None:
        newest = next(reversed(self._kept.get(name, {})), None)
        if newest is not None and number <= newest:
            raise InvalidArgumentError(f"versions must rise, and {newest} is already published")

    def _surplus(self, name: str, keep: int) -> list[_Version]:
        kept = list(self._kept.get(name, {}).values())
        return kept[: max(0, len(kept) - keep)]

    def _evict(self, versions: list[_Version], added: Footprint = NO_BYTES) -> None:
        for version in versions:
            del self._kept[version.name][version.number]
            if not self._kept[version.name]:
                del self._kept[version.name]
            version.is_kept = False
            self._free_if_unused(version)
        published = Footprint(*map(sum, zip(self._outbox.published, added, strict=True)))
        self._outbox.set_published(published.less(_sizes(versions)))
        self._changed.set()

    def _pin(self, version: _Version, held: ExitStack) -> None:
        def unpin() -> None:
            version.pins -= 1
            self.pins -= 1
            self._free_if_unused(version)
            self._changed.set()

        version.pins += 1
        self.pins += 1
        held.callback(unpin)

    def _free_if_unused(self, version: _Version) -> None:
        if not (version.is_kept or version.pins or version.is_being_replaced):
            del self._by_serial[version.serial]
            self._outbox.budget.release(version.reservation)


def _sizes(versions: list[_Version]) -> list[Footprint]:
    return [version.reservation.size for version in versions]
