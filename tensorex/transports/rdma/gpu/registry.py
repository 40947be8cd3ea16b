"""Registers the memory of one GPU with one device, or says that it must be staged.

There are two methods, dma-buf and peer memory. Each makes its CUDA calls first, off the event loop.
"""

from __future__ import annotations

import asyncio
import errno
import mmap
import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from functools import partial
from typing import NamedTuple, TypeAlias

from tensorex.errors import (
    FailedPreconditionError,
    NeedsStagingError,
    ResourceExhaustedError,
    TransportError,
)
from tensorex.memory.gpu.cuda import DeviceAllocation
from tensorex.memory.gpu.driver import cuda
from tensorex.memory.regions import Region, total_size
from tensorex.quantities import MIB, format_size
from tensorex.threads import waiters
from tensorex.transports.rdma.device import verbs
from tensorex.transports.rdma.device.devices import Counters, Device
from tensorex.transports.rdma.device.limits import pinned_size
from tensorex.transports.rdma.device.spans import Registration, access_for
from tensorex.transports.rdma.registration.granules import Granule
from tensorex.transports.rdma.registration.quotas import Pin, Quota, lock, reuse
from tensorex.transports.rdma.registration.registry import FEW_TINY, TINY_BYTES, BaseRegistry

Register: TypeAlias = Callable[[Device, int], Registration]  # with these access flags
# Not whole allocations: a framework's may be most of the GPU, and pyverbs holds the GIL.
GRANULE_BYTES = 32 * MIB
CENSUS_SECONDS = 1.0
# Its allocation has CUDA's buffer id, since a new one may reuse the address.
_Granule: TypeAlias = Granule[DeviceAllocation]


class Method(NamedTuple):
    name: str
    needs: str
    prepare: Callable[[int, int, int], AbstractAsyncContextManager[Register]]  # GPU, address, size


@asynccontextmanager
async def _dma_buf(gpu: int, address: int, nbytes: int) -> AsyncIterator[Register]:
    offset = address % mmap.PAGESIZE
    origin = address - offset

    def export() -> int:
        fd = cuda().export_dma_buf(gpu, origin, pinned_size(address, nbytes))
        exported.callback(os.close, fd)  # here, as a cancelled caller never sees it
        return fd

    def register(fd: int, device: Device, access: int) -> Registration:
        with verbs.attempting(f"register a dma-buf of {format_size(nbytes)} with {device.name}"):
            try:
                handle = verbs.library().DmaBufMR(device.domain, nbytes, access, fd, offset)
            except TypeError:
                raise TransportError("pyverbs takes a dma-buf only from release 44") from None
        return Registration(handle, origin, access)

    with ExitStack() as exported:  # a registration has its own reference to the dma-buf
        yield partial(register, await waiters.run(export))


@asynccontextmanager
async def _peer_memory(gpu: int, address: int, nbytes: int) -> AsyncIterator[Register]:
    def register(device: Device, access: int) -> Registration:
        with verbs.attempting(f"register {format_size(nbytes)} of cuda:{gpu} with {device.name}"):
            handle = verbs.library().MR(device.domain, nbytes, access, address=address)
        return Registration(handle, 0, access)

    await waiters.run(partial(cuda().sync_memory_operations, gpu, address))
    yield register


METHODS = (
    Method(
        "dma-buf",
        "Linux 5.12 or later, NVIDIA's open kernel modules and a NIC whose driver takes dma-bufs",
        _dma_buf,
    ),
    Method("peer memory", "`modprobe nvidia-peermem`, on NVIDIA's OFED drivers", _peer_memory),
)


class GpuRegistry(BaseRegistry[DeviceAllocation]):
    def __init__(
        self,
        device: Device,
        gpu: int,
        method: Method,
        quota: Quota,
        counters: Counters,
        turns: asyncio.Lock,
    ) -> None:
        super().__init__(device, counters, quota, GRANULE_BYTES, turns)
        self._gpu, self._method = gpu, method
        self._cache: dict[_Granule, Pin] = {}
        self._census: asyncio.TimerHandle | None = None

    def close(self) -> None:
        if self._census is not None:
            self._census.cancel()
        super().close()

    def _allocations_of(self, regions: Sequence[Region]) -> list[DeviceAllocation]:
        allocations, found = [], None
        for region in regions:
            start, end = region.bounds()
            if found is None or not 0 <= start - found.address < found.nbytes:
                found = cuda().allocation(start)
            # Managed, stream-ordered and cuMemMap memory can change its pages under a registration.
            if found is None or not found.exportable or end > found.address + found.nbytes:
                raise NeedsStagingError("only memory from cudaMalloc is registered")
            allocations.append(found)
        return allocations

    def _find(self, granule: _Granule) -> Pin | None:
        return self._cache.get(granule)

    async def _hold(
        self,
        held: list[Pin],
        granules: list[_Granule],
        regions: Sequence[Region],
        writing: bool,
        local: bool,
    ) -> None:
        self._check_worthwhile(list(dict.fromkeys(granules)), total_size(regions))
        for granule in granules:
            held.append(self._acquire(granule, local) or await self._pin(granule, local))

    def _check_worthwhile(self, granules: list[_Granule], nbytes: int) -> None:
        # Parts of an allocation that cannot stay registered would only evict one another.
        if max(nbytes, *(granule.allocation.nbytes for granule in granules)) > self._quota.capacity:
            raise NeedsStagingError("this memory does not fit in the GPU's BAR space")
        tiny = sum(
            granule.nbytes < TINY_BYTES and granule not in self._cache for granule in granules
        )
        if tiny > max(FEW_TINY, nbytes // TINY_BYTES):
            raise NeedsStagingError("copying these small tensors costs less than registering them")

    def _acquire(self, granule: _Granule, local: bool) -> Pin | None:
        with lock:
            self._check_open()
            return reuse(self._cache.get(granule), local=local)

    async def _pin(self, granule: _Granule, local: bool) -> Pin:
        try:
            try:
                return await self._register(granule, local)
            except (TransportError, ResourceExhaustedError) as error:
                if isinstance(error, TransportError) and verbs.errno_of(error) != errno.ENOMEM:
                    raise
            with lock:
                self._quota.evict_idle()  # other processes use the BAR too
            return await self._register(granule, local)
        except (TransportError, ResourceExhaustedError, FailedPreconditionError) as error:
            raise NeedsStagingError(str(error)) from None

    async def _register(self, granule: _Granule, local: bool) -> Pin:
        async with self._method.prepare(self._gpu, granule.address, granule.nbytes) as register:
            with lock:
                if known := self._acquire(granule, local):  # another transfer got there first
                    return known
                if not self._quota.make_room(granule.nbytes):
                    raise NeedsStagingError("other transfers have used up the GPU's BAR space")
                registration = register(self.device, access_for(local=local))
                pin = self._cache[granule] = self._add(registration, granule.nbytes, self._quota)
                pin.on_retire = partial(self._cache.pop, granule)
        self._plan_census()
        return pin

    def _plan_census(self) -> None:
        if self._census is None and self._cache:
            self._census = asyncio.get_running_loop().call_later(CENSUS_SECONDS, self._drop_freed)

    def _drop_freed(self) -> None:
        """CUDA tells nobody of a free, and registered memory cannot go back to the device."""
        self._census = None
        with lock:
            known = {granule.allocation for granule in self._cache}
            freed = {each for each in known if cuda().allocation(each.address) != each}
            for pin in [pin for granule, pin in self._cache.items() if granule.allocation in freed]:
                self._quota.retire(pin)
        self._plan_census()
