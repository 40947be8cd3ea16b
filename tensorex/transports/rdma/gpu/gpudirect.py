"""Whether a NIC can reach a GPU. Nothing runs until a GPU is named.

A trial decides: the NIC reads a pattern from the GPU, and another into it.
"""

from __future__ import annotations

import asyncio
import logging
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial

import numpy as np

from tensorex.concurrency import Tasks
from tensorex.errors import (
    FailedPreconditionError,
    NeedsStagingError,
    TensorexError,
    TransportError,
)
from tensorex.memory.allocator import Allocator
from tensorex.memory.gpu.cuda import RemoteWrites
from tensorex.memory.gpu.driver import cuda, load, release_later
from tensorex.memory.layouts import region_of
from tensorex.memory.regions import Region
from tensorex.memory.slabs import Block, Slab
from tensorex.quantities import KIB, MIB
from tensorex.threads import waiters
from tensorex.transports.rdma.device import topology
from tensorex.transports.rdma.device.devices import Counters, Device
from tensorex.transports.rdma.device.queues import QueuePair
from tensorex.transports.rdma.device.spans import Registration, access_for, pair_up
from tensorex.transports.rdma.device.verbs import ReadColumns
from tensorex.transports.rdma.gpu.registry import METHODS, GpuRegistry, Method
from tensorex.transports.rdma.paths.reads import ReadQueue, Reads
from tensorex.transports.rdma.registration.quotas import Quotas
from tensorex.transports.rdma.registration.registry import register_host

log = logging.getLogger("tensorex")
BUFFER_BYTES = 2 * MIB  # smaller allocations share their GPU pages
PATTERN_BYTES = 4 * KIB  # fits under any locked-memory limit


class GpuDirect:
    def __init__(
        self, devices: Sequence[Device], quotas: Quotas, counters: Counters, allocator: Allocator
    ) -> None:
        self._devices, self._quotas = devices, quotas
        self._counters, self._allocator = counters, allocator
        # By GPU and device. A registry is None if its trial failed.
        self._registries: dict[tuple[int, int], GpuRegistry | None] = {}
        self._trials: dict[tuple[int, int], asyncio.Task[None]] = {}
        self._tasks, self._turns = Tasks(), asyncio.Lock()
        self._closed = False

    async def registry(self, gpu: int, device: int, *, writing: bool) -> GpuRegistry:
        """Raises NeedsStagingError unless a trial has shown that the device reaches the GPU."""
        if self._closed:
            raise TransportError("the transport was stopped")
        if not self._devices[device].settings.gpudirect:
            raise NeedsStagingError("RDMA_GPUDIRECT is 0")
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

    async def _try(self, gpu: int, number: int, *, first: bool) -> None:
        device = self._devices[number]
        try:
            await load()
            device.current_port()
            method = await working_method(device, gpu, self._allocator)
        except TensorexError as error:
            # A full GPU or a port that is down proves nothing: try again with the next transfer.
            if first:
                log.info("GPUDirect cannot be tried on cuda:%d yet: %s", gpu, error)
            return
        registry = None
        if method is not None:
            aperture = topology.aperture_bytes(cuda().pci_bus_id(gpu))
            quota = self._quotas.of_gpu(gpu, aperture or sys.maxsize)
            registry = GpuRegistry(device, gpu, method, quota, self._counters, self._turns)
        self._registries[gpu, number] = registry


async def working_method(device: Device, gpu: int, allocator: Allocator) -> Method | None:
    """The first method that passes its trial, which is logged. Raises if the GPU is too full."""

    def allocate() -> Region:
        address = cuda().allocate(gpu, BUFFER_BYTES)
        allocated.callback(release_later, cuda().free, gpu, address)
        return Block(Slab(address, BUFFER_BYTES, gpu), 0, BUFFER_BYTES, lambda _: None).region()

    problems = []
    with ExitStack() as allocated:
        buffer = await waiters.run(allocate)
        for method in METHODS:
            try:
                await _exchange_patterns(method, device, gpu, buffer, allocator)
            except (TransportError, FailedPreconditionError) as error:
                problems.append(f"By {method.name}: {error}. That needs {method.needs}.")
            else:
                log.info(
                    "GPUDirect works between cuda:%d and %s by %s", gpu, device.name, method.name
                )
                if cuda().remote_writes(gpu) is RemoteWrites.UNORDERED:
                    log.info(
                        "cuda:%d cannot order or flush a NIC's writes, so those are staged", gpu
                    )
                return method
    log.info(
        "GPUDirect is unavailable between cuda:%d and %s, so its tensors are staged. %s",
        gpu,
        device.name,
        " ".join(problems),
    )
    return None


async def make_visible(gpu: int) -> None:
    """Have kernels see what completed READs have written."""
    if cuda().remote_writes(gpu) is RemoteWrites.AFTER_FLUSH:
        await waiters.run(partial(cuda().flush_remote_writes, gpu))


async def _exchange_patterns(
    method: Method, device: Device, gpu: int, buffer: Region, allocator: Allocator
) -> None:
    outward, inward = np.random.default_rng().integers(0, 256, (2, PATTERN_BYTES), np.uint8)
    on_host = np.zeros(PATTERN_BYTES, np.uint8)
    here, there = region_of(on_host), buffer.slice(0, PATTERN_BYTES)
    access = access_for(local=False)  # each side is read from, and into
    with ExitStack() as opened:
        async with method.prepare(gpu, buffer.address, buffer.nbytes) as register:
            gpu_side = opened.enter_context(closing(register(device, access)))
        host_side = register_host(device, here.address, here.nbytes, access)
        opened.callback(host_side.close)
        holder = opened.enter_context(closing(QueuePair(device)))
        queue = opened.enter_context(closing(ReadQueue(device, Counters())))
        holder.connect(queue.address)  # a loopback
        queue.connect(holder.address)

        async def read(origin: Registration, source: int, into: Registration, target: int) -> None:
            local = into.span(target, PATTERN_BYTES, local=True)
            remote = origin.span(source, PATTERN_BYTES, local=False)
            try:
                await queue.run(Reads(ReadColumns.of(pair_up([local], [remote]))))
            except TransportError as error:
                raise _blocked(str(error)) from None

        await allocator.copy([region_of(outward)], [there])
        await read(gpu_side, there.address, host_side, here.address)
        if not np.array_equal(on_host, outward):
            raise _blocked("a READ from the GPU brought the wrong bytes")
        if cuda().remote_writes(gpu) is RemoteWrites.UNORDERED:
            return
        on_host[:] = inward
        await read(host_side, here.address, gpu_side, there.address)
        await make_visible(gpu)
        await allocator.copy([there], [region_of(outward)])
        if not np.array_equal(outward, inward):
            raise _blocked("a READ into the GPU left the wrong bytes")


def _blocked(symptom: str) -> TransportError:
    return TransportError(f"{symptom} (PCIe ACS or the IOMMU may be diverting peer traffic)")
