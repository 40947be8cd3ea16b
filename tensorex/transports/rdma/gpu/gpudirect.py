"""Which NIC serves each GPU, and whether it can reach it. Nothing runs until a GPU is named."""

from __future__ import annotations

import asyncio
import logging
import sys
from collections.abc import Sequence

from tensorex.concurrency import Tasks
from tensorex.errors import NeedsStagingError, TensorexError, TransportError
from tensorex.memory.allocator import Allocator
from tensorex.memory.gpu.cuda import RemoteWrites
from tensorex.memory.gpu.driver import cuda, load
from tensorex.threads import waiters
from tensorex.transports.rdma.device import topology
from tensorex.transports.rdma.device.counters import Counters
from tensorex.transports.rdma.device.devices import Device
from tensorex.transports.rdma.gpu.registry import GpuRegistry
from tensorex.transports.rdma.gpu.trial import working_method
from tensorex.transports.rdma.registration.quotas import Quotas

log = logging.getLogger("tensorex")


class GpuDirect:
    def __init__(
        self, devices: Sequence[Device], quotas: Quotas, counters: Counters, allocator: Allocator
    ) -> None:
        self._devices, self._quotas, self._counters, self._allocator = (
            devices,
            quotas,
            counters,
            allocator,
        )
        self._nearest: dict[int, int] = {}
        # By GPU and device. A registry is None if its trial failed.
        self._registries: dict[tuple[int, int], GpuRegistry | None] = {}
        self._trials: dict[tuple[int, int], asyncio.Task[None]] = {}
        self._tasks = Tasks()
        self._closed = False

    async def nearest_device(self, gpu: int) -> int:
        if gpu not in self._nearest:
            await load()
            self._nearest[gpu] = await waiters.run(lambda: self._find_nearest(gpu))
        return self._nearest[gpu]

    async def registry(self, gpu: int, device: int, *, writing: bool) -> GpuRegistry:
        """Raises NeedsStagingError unless a trial has shown that the device reaches the GPU."""
        if self._closed:
            raise TransportError("the transport was stopped")
        pair = gpu, device
        if pair not in self._registries:
            first = pair not in self._trials
            if first or self._trials[pair].done():
                self._trials[pair] = self._tasks.spawn(self._try(gpu, device, first=first))
            await asyncio.wait([self._trials[pair]])  # which a cancelled transfer leaves running
        registry = self._registries.get(pair)
        if registry is None:
            raise NeedsStagingError(f"{self._devices[device].name} cannot reach cuda:{gpu}")
        if writing and cuda().remote_writes(gpu) is RemoteWrites.UNORDERED:
            raise NeedsStagingError(f"kernels on cuda:{gpu} might miss a NIC's writes")
        return registry

    async def close(self) -> None:
        self._closed = True
        await self._tasks.close()
        for registry in filter(None, self._registries.values()):
            registry.close()

    def _find_nearest(self, gpu: int) -> int:
        # A port of the other kind than the default is on another network.
        infiniband = self._devices[0].port.infiniband
        numbers = {
            device.name: number
            for number, device in enumerate(self._devices)
            if device.port.infiniband == infiniband
        }
        return numbers[topology.nearest_nic(topology.SYSFS, cuda().pci_bus_id(gpu), list(numbers))]

    async def _try(self, gpu: int, number: int, *, first: bool) -> None:
        device = self._devices[number]
        try:
            method = await working_method(device, gpu, self._allocator)
        except TensorexError as error:
            # A full GPU proves nothing: stage for now, and try again with the next transfer.
            if first:
                log.info("GPUDirect cannot be tried on cuda:%d yet: %s", gpu, error)
            return
        registry = None
        if method is not None:
            aperture = topology.aperture_bytes(topology.SYSFS, cuda().pci_bus_id(gpu))
            quota = self._quotas.of_gpu(gpu, aperture or sys.maxsize)
            registry = GpuRegistry(device, gpu, method, quota, self._counters)
        self._registries[gpu, number] = registry
