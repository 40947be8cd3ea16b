"""Keeps the registrations of every worker in this process within its locked-memory limit."""

from __future__ import annotations

import asyncio
import mmap
import os
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from tensorex.concurrency import resolve
from tensorex.errors import TransportError
from tensorex.memory.slabs import SharedSlab
from tensorex.memory.staging import BUFFER_BYTES, BUFFERS, READ_WINDOW_BYTES
from tensorex.threads import call_on
from tensorex.transports.rdma.device.limits import describe_limit, lockable_bytes
from tensorex.transports.rdma.device.spans import Registration

MAX_REGISTRATIONS = 1 << 16  # in each quota
_WINDOWS_IN_SHARE = 4  # what one transfer has in flight

# Guards the quotas and the registries, since workers may run on several threads and evict each
# other's registrations. It is never held across an await.
lock = threading.RLock()


@dataclass(eq=False, slots=True)
class Pin:
    """A registration, with its place in a quota."""

    registration: Registration
    cost: int
    quota: Quota
    on_close: Callable[[Pin], None]
    on_retire: Callable[[], object] = lambda: None  # its cache must not hand it out again
    anchor: Callable[[], object] = lambda: None  # of its allocation, by a weak reference
    users: int = 1  # at first, the transfer that made it
    retired: bool = False

    def is_shared(self) -> bool:
        """Whether a fork leaves its pages where they are."""
        return isinstance(slab := self.anchor(), SharedSlab) and not slab.is_private


def reuse(pin: Pin | None, *, local: bool) -> Pin | None:
    """Hold a cached pin, if it suits this use. One that must be offered but that peers may not
    read is retired, and its replacement serves both uses."""
    if pin is None:
        return None
    if local or pin.registration.offered:
        pin.quota.acquire(pin)
        return pin
    pin.quota.retire(pin)
    return None


class Quota:
    """Some of the limit. Idle registrations stay in it until their room is needed."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self._used = capacity, 0
        self._pins: set[Pin] = set()
        self._idle: OrderedDict[Pin, None] = OrderedDict()  # the longest idle first
        self._waiters: set[asyncio.Future[None]] = set()

    @property
    def busy(self) -> bool:
        return len(self._pins) > len(self._idle)

    def has_room(self, cost: int, count: int) -> bool:
        """Whether some more registrations fit with no eviction."""
        return self._used + cost <= self.capacity and len(self._pins) + count <= MAX_REGISTRATIONS

    def could_hold(self, cost: int, count: int) -> bool:
        """Whether they would fit once the idle ones had been evicted."""
        idle_cost = sum(pin.cost for pin in self._idle)
        return self.has_room(cost - idle_cost, count - len(self._idle))

    def make_room(self, cost: int) -> bool:
        while not self.has_room(cost, 1):
            if not self._idle:
                return False
            self.retire(next(iter(self._idle)))
        return True

    def add(self, pin: Pin) -> None:
        self._pins.add(pin)
        self._used += pin.cost

    def acquire(self, pin: Pin) -> None:
        pin.users += 1
        self._idle.pop(pin, None)

    def release(self, pin: Pin) -> None:
        pin.users -= 1
        if pin.users or pin not in self._pins:
            return
        if pin.retired:
            self.close(pin)
        else:
            self._idle[pin] = None
            self._wake()

    def retire(self, pin: Pin) -> None:
        """Close a registration as soon as no transfer uses it."""
        if not pin.retired:
            pin.retired = True
            pin.on_retire()
        if not pin.users:
            self.close(pin)

    def retire_private(self) -> None:
        for pin in [pin for pin in self._pins if not pin.is_shared()]:
            self.retire(pin)

    def evict_idle(self) -> None:
        for pin in list(self._idle):
            self.retire(pin)

    def close(self, pin: Pin) -> None:
        if pin in self._pins:
            self._pins.remove(pin)
            self._idle.pop(pin, None)
            self._used -= pin.cost
            pin.registration.close()
            pin.on_close(pin)
            self._wake()

    def next_release(self) -> asyncio.Future[None]:
        """Ends when there may be room again."""
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.add(waiter)
        return waiter

    def _wake(self) -> None:
        while self._waiters:
            waiter = self._waiters.pop()
            call_on(waiter.get_loop(), resolve, waiter, None)


class Quotas:
    """Tensors, outbound staging and inbound staging have a quota each, so waits cannot deadlock.

    An offer uses quota until the peer has read it, and that read needs quota at the peer. But a
    read waits only for other reads, and a tensor that is registered where it lies never waits.
    """

    def __init__(self, limit: int) -> None:
        quarter = limit // 4  # the last one is left to the device's queues and to other libraries
        # Where there is plenty, every buffer can stay registered with every device.
        staging = min(quarter, max(BUFFERS * READ_WINDOW_BYTES, quarter // 16))
        pages = staging // _WINDOWS_IN_SHARE // mmap.PAGESIZE
        if pages == 0:
            raise TransportError(f"too little memory can be registered: {describe_limit()}")
        self.granule_bytes = min(READ_WINDOW_BYTES, pages * mmap.PAGESIZE)
        granules = min(BUFFER_BYTES, pages * mmap.PAGESIZE) // self.granule_bytes
        self.window_bytes = granules * self.granule_bytes  # the largest that can be staged
        self.direct = Quota(3 * quarter - 2 * staging)  # for tensors, where they lie
        self.outbound, self.inbound = Quota(staging), Quota(staging)
        self._gpus: dict[int, Quota] = {}

    def of_gpu(self, gpu: int, aperture_bytes: int) -> Quota:
        """Device memory takes BAR space and no locked memory. A quarter is left to the driver."""
        with lock:
            return self._gpus.setdefault(gpu, Quota(aperture_bytes // 4 * 3))

    def evict_idle(self) -> None:
        for quota in (self.direct, self.outbound, self.inbound):
            quota.evict_idle()


_by_limit: dict[int, Quotas] = {}


def process_quotas() -> Quotas:
    """The same for every worker that starts under the same limit."""
    limit = lockable_bytes()
    with lock:
        return _by_limit.setdefault(limit, Quotas(limit))


def _before_fork() -> None:
    """Unpin private memory. Newer kernels would copy every pinned page for the child, and older
    ones could give the parent new pages while the device kept reading the old."""
    lock.acquire()
    _retire_private()


def _in_parent() -> None:
    try:
        _retire_private()  # the slabs that hold results have become private meanwhile
    finally:
        lock.release()


def _retire_private() -> None:
    for quotas in _by_limit.values():
        quotas.direct.retire_private()


def _in_child() -> None:
    _by_limit.clear()
    lock.release()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
