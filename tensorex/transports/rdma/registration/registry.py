"""Registers the host memory of a transfer with one device, or says that it must be staged."""

from __future__ import annotations

import asyncio
import errno
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

from tensorex.errors import NeedsStagingError, TransportError
from tensorex.memory.regions import Region, total_size
from tensorex.memory.staging import StagingBlock
from tensorex.quantities import KIB
from tensorex.transports.rdma.device import verbs
from tensorex.transports.rdma.device.counters import Counters
from tensorex.transports.rdma.device.devices import Device
from tensorex.transports.rdma.device.handles import Handle
from tensorex.transports.rdma.device.spans import Span, append_span
from tensorex.transports.rdma.registration.cache import Cache
from tensorex.transports.rdma.registration.host import Registration, access_for
from tensorex.transports.rdma.registration.limits import pinned_size
from tensorex.transports.rdma.registration.pieces import Cut, Transient, cut_up
from tensorex.transports.rdma.registration.quotas import Pin, Quota, Quotas, fit_for, lock

# Registering less than this is taken to cost as much as copying this much.
TINY_BYTES = 64 * KIB
FEW_TINY = 8  # never worth the round trips of staging
MANY_TINY = 512  # always worth them: windows then stage these, and not their large neighbours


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
        cuts = cut_up(regions, self._quotas.piece_bytes)
        if not staged:
            self._check_worthwhile(cuts, total_size(regions))
        elif len(cuts) > 1:  # waiting for room for one piece while holding another could deadlock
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
                cut.piece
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
        """Find or make a piece's registration, and hold it. None if the quota has no room."""
        pin = fit_for(self._cache.find(cut), local=local)
        if pin is None:
            arguments = self.device, cut.piece, cut.piece_bytes, access_for(local=local)
            cost = pinned_size(cut.piece, cut.piece_bytes)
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
