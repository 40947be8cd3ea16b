"""Registers the host memory of a transfer with one device, or says that it must be staged.

An allocation is registered in granules of a fixed size, counted from its start. Each registration
is cached for as long as the allocation lives.
"""

from __future__ import annotations

import asyncio
import errno
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorex.errors import NeedsStagingError, TransportError
from tensorex.memory.regions import Allocation, Region, total_size
from tensorex.memory.slabs import on_death
from tensorex.memory.staging import StagingBlock
from tensorex.quantities import KIB
from tensorex.threads import call_on
from tensorex.transports.rdma.device import verbs
from tensorex.transports.rdma.device.devices import Counters, Device
from tensorex.transports.rdma.device.limits import pinned_size
from tensorex.transports.rdma.device.spans import Span, append_span
from tensorex.transports.rdma.device.verbs import Handle
from tensorex.transports.rdma.registration.host import Registration, access_for
from tensorex.transports.rdma.registration.quotas import Pin, Quota, Quotas, fit_for, lock


class Cut(NamedTuple):
    """Some bytes of one granule of an allocation."""

    allocation: Allocation
    granule: int  # the granule's address
    granule_bytes: int
    address: int
    nbytes: int


class Transient:
    """The anchor of memory whose life cannot be followed: it is registered for one transfer."""


def cut_up(regions: Sequence[Region], granule_bytes: int) -> list[Cut]:
    cuts = []
    for joined in _joined(regions):
        allocation = _allocation_of(joined)
        limit = allocation.address + allocation.nbytes
        address, end = joined.address, joined.address + joined.nbytes
        while address < end:
            granule = address - (address - allocation.address) % granule_bytes
            size = min(granule_bytes, limit - granule)
            nbytes = min(end, granule + size) - address
            cuts.append(Cut(allocation, granule, size, address, nbytes))
            address += nbytes
    return cuts


def _joined(regions: Sequence[Region]) -> Iterator[Region]:
    """Join neighbours, such as the parts of a staged window."""
    last = None
    for region in regions:
        if last and region.owner is last.owner and region.address == last.address + last.nbytes:
            last.nbytes += region.nbytes
            continue
        if last:
            yield last
        last = region.slice(0, region.nbytes)
    if last:
        yield last


def _allocation_of(region: Region) -> Allocation:
    found = region.owner.allocation()
    if found is not None and 0 <= region.address - found.address <= found.nbytes - region.nbytes:
        return found
    return Allocation(Transient(), region.address, region.nbytes)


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
        self._homes: dict[Pin, tuple[_CachedAllocation, int]] = {}

    def find(self, cut: Cut) -> Pin | None:
        entry = self._entry(cut)
        return entry.pins.get(cut.granule) if entry else None

    def add(self, cut: Cut, pin: Pin) -> None:
        entry = self._entry(cut)
        if entry is None:
            anchor, address, nbytes = cut.allocation
            entry = _CachedAllocation(id(anchor), weakref.ref(anchor), (address, nbytes))
            # A finaliser runs on any thread and inside any statement, so it defers to the loop.
            entry.stop_watching = on_death(anchor, call_on, self._loop, self._drain, entry)
            self._entries[entry.key] = entry
        entry.pins[cut.granule] = pin
        self._homes[pin] = entry, cut.granule

    def remove(self, pin: Pin) -> None:
        entry, granule = self._homes.pop(pin)
        del entry.pins[granule]
        if not entry.pins:
            self._unlist(entry)

    def _entry(self, cut: Cut) -> _CachedAllocation | None:
        anchor, address, nbytes = cut.allocation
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


# Registering less than this is taken to cost as much as copying this much.
TINY_BYTES = 64 * KIB
FEW_TINY = 8  # up to this many tiny allocations are never worth the round trips of staging
MANY_TINY = 512  # more are always staged, though their large neighbours are not


class Registry:
    def __init__(
        self,
        device: Device,
        register: Callable[[Device, int, int, int], Registration],
        quotas: Quotas,
        counters: Counters,
    ) -> None:
        self.device, self._quotas, self._counters = device, quotas, counters
        self._register = register
        self._cache = Cache()
        self._pins: dict[int, Pin] = {}  # by local key
        self._closed = False

    @asynccontextmanager
    async def registered(
        self, regions: Sequence[Region], *, writing: bool, local: bool
    ) -> AsyncIterator[list[Span]]:
        """Keep regions registered: as targets if `writing`, for this end's requests if `local`."""
        staged = all(isinstance(region.owner, StagingBlock) for region in regions)
        cuts = cut_up(regions, self._quotas.granule_bytes)
        if not staged:
            self._check_worthwhile(cuts, total_size(regions))
        elif len(cuts) > 1:  # waiting for room for one granule while holding another could deadlock
            raise TransportError("the window is larger than the two ends agreed")
        held: list[Pin] = []
        spans: list[Span] = []
        try:
            for cut in cuts:
                known = self._counters.registrations
                if staged:
                    pin = await self._pin_staged(cut, writing, local)
                else:
                    pin = self._pin_direct(cut, local)
                held.append(pin)
                if writing and not pin.registration.writable:
                    raise NeedsStagingError("the device may not write to this memory")
                append_span(spans, pin.registration.span(cut.address, cut.nbytes, local=local))
                if self._counters.registrations != known:
                    await asyncio.sleep(0)  # pyverbs held the GIL, and so the whole process
            yield spans
        finally:
            with lock:
                for pin in held:
                    pin.quota.release(pin)

    def handle(self, local_key: int) -> Handle:
        """The registration behind a span that is still held."""
        return self._pins[local_key].registration.handle

    def close(self) -> None:
        with lock:
            self._closed = True
            for pin in list(self._pins.values()):
                pin.quota.retire(pin)
                pin.quota.close(pin)

    def _check_worthwhile(self, cuts: list[Cut], nbytes: int) -> None:
        # Parts of an allocation that cannot stay registered would only evict one another.
        if max(nbytes, *(cut.allocation.nbytes for cut in cuts)) > self._quotas.direct.capacity:
            raise NeedsStagingError("this memory does not fit in the locked-memory limit")
        with lock:
            tiny = {
                cut.granule
                for cut in cuts
                if cut.allocation.nbytes < TINY_BYTES and self._cache.find(cut) is None
            }
        if len(tiny) > max(FEW_TINY, min(MANY_TINY, nbytes // TINY_BYTES)):
            raise NeedsStagingError("copying these small tensors costs less than registering them")

    def _pin_direct(self, cut: Cut, local: bool) -> Pin:
        quota = self._quotas.direct
        with lock:
            self._check_open()
            try:
                pin = self._pin(cut, local, quota, quota)
            except TransportError as error:
                raise NeedsStagingError(str(error)) from None
            if pin is None:
                raise NeedsStagingError("other transfers have used up the locked-memory limit")
            if isinstance(cut.allocation.anchor, Transient):
                quota.retire(pin)
            return pin

    async def _pin_staged(self, cut: Cut, writing: bool, local: bool) -> Pin:
        quota = self._quotas.inbound if writing else self._quotas.outbound
        while True:
            with lock:
                self._check_open()
                try:
                    if pin := self._pin(cut, local, quota, self._quotas):
                        return pin
                except TransportError as error:
                    if verbs.errno_of(error) != errno.ENOMEM or not quota.busy:
                        raise
                released = quota.next_release()
            await released

    def _pin(self, cut: Cut, local: bool, quota: Quota, evictable: Quota | Quotas) -> Pin | None:
        """Find or make a granule's registration, and hold it. None if the quota has no room."""
        pin = fit_for(self._cache.find(cut), local=local)
        if pin is None:
            arguments = self.device, cut.granule, cut.granule_bytes, access_for(local=local)
            cost = pinned_size(cut.granule, cut.granule_bytes)
            if not quota.make_room(cost):
                return None
            try:
                registration = self._register(*arguments)
            except TransportError as error:
                if verbs.errno_of(error) != errno.ENOMEM:
                    raise
                evictable.evict_idle()  # something else in the process has pinned memory too
                registration = self._register(*arguments)
            pin = Pin(registration, cost, quota, self._cache.remove, self._note_closed)
            quota.add(pin)
            self._cache.add(cut, pin)
            self._pins[registration.local_key] = pin
            self._counters.registrations += 1
        pin.quota.acquire(pin)
        return pin

    def _note_closed(self, pin: Pin) -> None:
        del self._pins[pin.registration.local_key]
        self._counters.deregistrations += 1

    def _check_open(self) -> None:
        if self._closed:
            raise TransportError("the transport was stopped")
