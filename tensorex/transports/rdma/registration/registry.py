"""Registers the host memory of a transfer with one device, or says that it must be staged.

An allocation is registered in granules of a fixed size, counted from its start. Each registration
is cached for as long as the allocation lives. A GPU's registry is built on the same base.
"""

from __future__ import annotations

import asyncio
import errno
import weakref
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeAlias

from tensorex.errors import NeedsStagingError, TransportError
from tensorex.memory.regions import Allocation, Region, total_size
from tensorex.memory.slabs import on_death
from tensorex.memory.staging import StagingBlock
from tensorex.quantities import KIB, format_size
from tensorex.threads import call_on
from tensorex.transports.rdma.device import verbs
from tensorex.transports.rdma.device.devices import Counters, Device
from tensorex.transports.rdma.device.limits import pinned_size
from tensorex.transports.rdma.device.spans import Registration, Span, access_for, append_span
from tensorex.transports.rdma.device.tables import SpanTable
from tensorex.transports.rdma.device.verbs import Handle
from tensorex.transports.rdma.paths.matching import LEAST_STRIPE_BYTES
from tensorex.transports.rdma.registration.granules import A, CutExtents, Granule, cut_up
from tensorex.transports.rdma.registration.quotas import Pin, Quota, Quotas, lock, reuse

# Registering less than this is taken to cost as much as copying this much.
TINY_BYTES = 64 * KIB
FEW_TINY = 8  # up to this many tiny allocations are never worth the round trips of staging
MANY_TINY = 512  # more are always staged, though their large neighbours are not
# A transfer may evict registrations if it then registers at most this many times its own bytes.
MAX_OVERREACH = 2
STRIPE_BYTES = LEAST_STRIPE_BYTES * 3 // 4  # the last stripe of a read may be a little short

HostGranule: TypeAlias = Granule[Allocation]


class BaseRegistry(ABC, Generic[A]):
    """Owns the registrations that it makes with one device, until they or it are closed."""

    def __init__(
        self,
        device: Device,
        counters: Counters,
        quota: Quota,
        granule_bytes: int,
        turns: asyncio.Lock,
    ) -> None:
        """`quota` is for tensors that are registered where they lie. Registries share `turns`."""
        self._turns = turns
        self.device, self._counters = device, counters
        self._quota, self._granule_bytes = quota, granule_bytes
        self._pins: dict[int, Pin] = {}  # by local key; also those retired but still in use
        self._closed = False

    @asynccontextmanager
    async def registered(
        self, regions: Sequence[Region], *, writing: bool, local: bool
    ) -> AsyncIterator[list[Span]]:
        """Keep contiguous regions registered: as targets if `writing`, and for this end's own
        requests if `local`."""
        regions = list(_joined(regions))
        cuts: list[tuple[Granule[A], int, int]] = []
        for region, allocation in zip(regions, self._allocations_of(regions), strict=True):
            cuts += cut_up(region, allocation, self._granule_bytes)
        granules = [granule for granule, _, _ in cuts]
        held = self._hold_cached(granules, writing, local)
        spans: list[Span] = []
        try:
            if not held:
                async with self._turn(regions):
                    await self._hold(held, granules, regions, writing, local)
            for pin, (_, address, nbytes) in zip(held, cuts, strict=True):
                append_span(spans, pin.registration.span(address, nbytes, local=local))
            del cuts, granules  # which would grow old, and bring on a full garbage collection
            yield spans
        finally:
            _release(held)

    @asynccontextmanager
    async def tabulated(
        self, regions: Sequence[Region], *, writing: bool, local: bool
    ) -> AsyncIterator[list[SpanTable]]:
        """As `registered`, for any regions. It holds only the granules that their extents touch."""
        regions = list(_joined(regions))
        cuts = CutExtents(regions, self._allocations_of(regions), self._granule_bytes)
        held = self._hold_cached(cuts.granules, writing, local)
        try:
            if not held:
                if any(region.is_scattered for region in regions):
                    self._check_settles(cuts.granules, total_size(regions))
                async with self._turn(regions):
                    await self._hold(held, cuts.granules, regions, writing, local)
            yield [cuts.table([pin.registration for pin in held], local=local)]
        finally:
            _release(held)

    def _turn(self, regions: Sequence[Region]) -> AbstractAsyncContextManager[None]:
        """Stripes are registered one after another, so that the first is read meanwhile.

        Anything smaller goes in between. So does a staging buffer, which may wait for room.
        """
        is_stripe = total_size(regions) >= STRIPE_BYTES and not _are_staged(regions)
        return self._turns if is_stripe else nullcontext()

    @abstractmethod
    def _allocations_of(self, regions: Sequence[Region]) -> list[A]:
        """The allocation that holds each."""

    @abstractmethod
    def _find(self, granule: Granule[A]) -> Pin | None:
        """A granule's cached registration. The caller holds the lock."""

    @abstractmethod
    async def _hold(
        self,
        held: list[Pin],
        granules: list[Granule[A]],
        regions: Sequence[Region],
        writing: bool,
        local: bool,
    ) -> None:
        """Add a pin to `held` for each of the regions' granules. The caller releases them."""

    def _hold_cached(self, granules: list[Granule[A]], writing: bool, local: bool) -> list[Pin]:
        """Hold a pin for each if all have one that suits, as in the steady state, and else none."""
        pins = []
        with lock:
            for pin in map(self._find, granules):
                if pin is None or not (local or pin.registration.offered):
                    return []
                if writing and not pin.registration.writable:
                    return []
                pins.append(pin)
            for pin in pins:
                pin.quota.acquire(pin)
        return pins

    def _check_settles(self, granules: list[Granule[A]], nbytes: int) -> None:
        """Each layer of a cache may fit in the quota though all do not. They would then evict one
        another for ever, and register a whole granule for every few pages."""
        with lock:
            missing = [each for each in granules if self._find(each) is None]
            cost = sum(pinned_size(each.address, each.nbytes) for each in missing)
            fits = self._quota.has_room(cost, len(missing))
        if not fits and cost > MAX_OVERREACH * nbytes:
            raise NeedsStagingError("there is no room to register the memory around these blocks")

    def close(self) -> None:
        with lock:
            self._closed = True
            for pin in list(self._pins.values()):
                pin.quota.retire(pin)
                pin.quota.close(pin)

    def _add(self, registration: Registration, cost: int, quota: Quota) -> Pin:
        """The caller holds the lock, and has made room in the quota."""
        pin = self._pins[registration.local_key] = Pin(registration, cost, quota, self._note_closed)
        quota.add(pin)
        self._counters.registrations += 1
        return pin

    def _note_closed(self, pin: Pin) -> None:
        del self._pins[pin.registration.local_key]
        self._counters.deregistrations += 1

    def _check_open(self) -> None:
        if self._closed:
            raise TransportError("the transport was stopped")


def _are_staged(regions: Sequence[Region]) -> bool:
    return all(isinstance(region.owner, StagingBlock) for region in regions)


def _release(pins: list[Pin]) -> None:
    with lock:
        for pin in pins:
            pin.quota.release(pin)


def register_host(device: Device, address: int, nbytes: int, access: int) -> Registration:
    """The registration is read-only if the pages are."""
    try:
        return _register(device, address, nbytes, access)
    except TransportError as error:
        if verbs.errno_of(error) == errno.ENOMEM:
            raise
        return _register(device, address, nbytes, access & ~verbs.IBV_ACCESS_LOCAL_WRITE)


def expose_host(device: Device, address: int, nbytes: int, access: int) -> Registration:
    """Register memory so that wires can bind memory windows to it."""
    return _register(device, address, nbytes, access | verbs.IBV_ACCESS_MW_BIND)


def _register(device: Device, address: int, nbytes: int, access: int) -> Registration:
    with verbs.attempting(f"register {format_size(nbytes)} with {device.name}"):
        handle = verbs.library().MR(device.domain, nbytes, access, address=address)
    return Registration(handle, 0, access)


class Transient:
    """The anchor of memory whose life cannot be followed: it is registered for one transfer."""


def _joined(regions: Sequence[Region]) -> Iterator[Region]:
    """Join neighbours, such as the parts of a staged window."""
    last = None
    for region in regions:
        if region.is_scattered:
            yield from (last, region) if last else (region,)
            last = None
            continue
        if last and region.owner is last.owner and region.address == last.address + last.nbytes:
            last.nbytes += region.nbytes
            continue
        if last:
            yield last
        last = region.slice(0, region.nbytes)
    if last:
        yield last


def _allocation_of(region: Region) -> Allocation:
    found, (start, end) = region.owner.allocation(), region.bounds()
    if found is not None and found.address <= start and end <= found.address + found.nbytes:
        return found
    if region.is_scattered:  # every transfer would register what lies between its extents too
        raise NeedsStagingError("the registration of this memory could not be kept")
    return Allocation(Transient(), start, region.nbytes)


@dataclass(eq=False)
class _CachedAllocation:
    key: int
    anchor: weakref.ref[object]
    extent: tuple[int, int]
    pins: dict[int, Pin] = field(default_factory=dict)  # by the granule's address
    stop_watching: Callable[[], object] = lambda: None


class Cache:
    """Keyed by the anchor and never by address, which a new allocation may reuse.

    Callers hold the lock.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._entries: dict[int, _CachedAllocation] = {}

    def find(self, granule: HostGranule) -> Pin | None:
        entry = self._entry(granule)
        return entry.pins.get(granule.address) if entry else None

    def add(self, granule: HostGranule, pin: Pin) -> None:
        entry = self._entry(granule)
        if entry is None:
            anchor, address, nbytes = granule.allocation
            entry = _CachedAllocation(id(anchor), weakref.ref(anchor), (address, nbytes))
            # A finaliser runs on any thread and inside any statement, so it defers to the loop.
            entry.stop_watching = on_death(anchor, call_on, self._loop, self._drain, entry)
            self._entries[entry.key] = entry
        entry.pins[granule.address] = pin
        pin.on_retire = partial(self._remove, entry, granule.address)
        pin.anchor = entry.anchor

    def _remove(self, entry: _CachedAllocation, address: int) -> None:
        del entry.pins[address]
        if not entry.pins:
            self._unlist(entry)

    def _entry(self, granule: HostGranule) -> _CachedAllocation | None:
        anchor, address, nbytes = granule.allocation
        entry = self._entries.get(id(anchor))
        if entry is None or (entry.anchor() is anchor and entry.extent == (address, nbytes)):
            return entry
        # Either the id has passed to a new object, or the anchor's memory has moved.
        self._unlist(entry)
        self._loop.call_soon(self._drain, entry)
        return None

    def _unlist(self, entry: _CachedAllocation) -> None:
        entry.stop_watching()
        if self._entries.get(entry.key) is entry:
            del self._entries[entry.key]

    def _drain(self, entry: _CachedAllocation) -> None:
        """One granule in each turn of the loop, because deregistering holds the GIL too."""
        with lock:
            if entry.pins:
                pin = next(iter(entry.pins.values()))
                pin.quota.retire(pin)
                self._loop.call_soon(self._drain, entry)


class Registry(BaseRegistry[Allocation]):
    def __init__(
        self,
        device: Device,
        register: Callable[[Device, int, int, int], Registration],
        quotas: Quotas,
        counters: Counters,
        turns: asyncio.Lock,
    ) -> None:
        super().__init__(device, counters, quotas.direct, quotas.granule_bytes, turns)
        self._register, self._quotas = register, quotas
        self._cache = Cache()

    def handle(self, local_key: int) -> Handle:
        """The registration behind a span that is still held."""
        return self._pins[local_key].registration.handle

    def _allocations_of(self, regions: Sequence[Region]) -> list[Allocation]:
        return list(map(_allocation_of, regions))

    def _find(self, granule: HostGranule) -> Pin | None:
        return self._cache.find(granule)

    async def _hold(
        self,
        held: list[Pin],
        granules: list[HostGranule],
        regions: Sequence[Region],
        writing: bool,
        local: bool,
    ) -> None:
        if _are_staged(regions):
            return await self._hold_staged(held, granules, writing, local)
        self._check_worthwhile(granules, total_size(regions))
        for granule in granules:
            known = self._counters.registrations
            held.append(pin := self._pin_direct(granule, local))
            if writing and not pin.registration.writable:
                raise NeedsStagingError("the device may not write to this memory")
            if self._counters.registrations != known:
                await asyncio.sleep(0)  # pyverbs held the GIL, and so the whole process

    def _check_worthwhile(self, granules: list[HostGranule], nbytes: int) -> None:
        # Parts of an allocation that cannot stay registered would only evict one another.
        capacity = self._quota.capacity
        if max(nbytes, *(each.allocation.nbytes for each in granules)) > capacity:
            raise NeedsStagingError("this memory does not fit in the locked-memory limit")
        with lock:
            tiny = {
                granule.address
                for granule in granules
                if granule.allocation.nbytes < TINY_BYTES and self._cache.find(granule) is None
            }
        if len(tiny) > max(FEW_TINY, min(MANY_TINY, nbytes // TINY_BYTES)):
            raise NeedsStagingError("copying these small tensors costs less than registering them")

    def _pin_direct(self, granule: HostGranule, local: bool) -> Pin:
        quota = self._quota
        with lock:
            self._check_open()
            try:
                pin = self._pin(granule, local, quota, quota)
            except TransportError as error:
                raise NeedsStagingError(str(error)) from None
            if pin is None:
                raise NeedsStagingError("other transfers have used up the locked-memory limit")
            if isinstance(granule.allocation.anchor, Transient):
                quota.retire(pin)
            return pin

    async def _hold_staged(
        self, held: list[Pin], granules: list[HostGranule], writing: bool, local: bool
    ) -> None:
        """All or none, because waiting for room for one while holding another could deadlock."""
        quota = self._quotas.inbound if writing else self._quotas.outbound
        cost = sum(pinned_size(granule.address, granule.nbytes) for granule in granules)
        if cost > quota.capacity:
            raise TransportError("the window is larger than the two ends agreed")
        while True:
            with lock:
                self._check_open()
                try:
                    if quota.could_hold(cost, len(granules)):
                        for granule in granules:
                            pin = self._pin(granule, local, quota, self._quotas)
                            assert pin is not None
                            held.append(pin)
                        return
                except TransportError as error:
                    _release(held)
                    held.clear()
                    if verbs.errno_of(error) != errno.ENOMEM or not quota.busy:
                        raise
                released = quota.next_release()
            await released

    def _pin(
        self, granule: HostGranule, local: bool, quota: Quota, evictable: Quota | Quotas
    ) -> Pin | None:
        """Find or make a granule's registration, and hold it. None if the quota has no room."""
        if pin := reuse(self._cache.find(granule), local=local):
            return pin
        cost = pinned_size(granule.address, granule.nbytes)
        if not quota.make_room(cost):
            return None
        arguments = self.device, granule.address, granule.nbytes, access_for(local=local)
        try:
            registration = self._register(*arguments)
        except TransportError as error:
            if verbs.errno_of(error) != errno.ENOMEM:
                raise
            evictable.evict_idle()  # something else in the process has pinned memory too
            registration = self._register(*arguments)
        pin = self._add(registration, cost, quota)
        self._cache.add(granule, pin)
        return pin
