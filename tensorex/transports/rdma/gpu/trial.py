"""Finds out whether a NIC can reach a GPU, by having it read from and into the GPU."""

from __future__ import annotations

import logging
from contextlib import ExitStack
from functools import partial

import numpy as np

from tensorex.errors import FailedPreconditionError, TransportError
from tensorex.memory.allocator import Allocator
from tensorex.memory.gpu.cuda import RemoteWrites
from tensorex.memory.gpu.driver import cuda, release_later
from tensorex.memory.layouts import region_of
from tensorex.memory.regions import Region
from tensorex.memory.slabs import Block, Slab
from tensorex.quantities import KIB, MIB
from tensorex.threads import waiters
from tensorex.transports.rdma.device.counters import Counters
from tensorex.transports.rdma.device.devices import Device
from tensorex.transports.rdma.device.queue_pair import QueuePair
from tensorex.transports.rdma.device.spans import pair_up
from tensorex.transports.rdma.gpu.methods import METHODS, Method
from tensorex.transports.rdma.reads import ReadQueue
from tensorex.transports.rdma.registration.host import Registration, access_for, register_host

log = logging.getLogger("tensorex")
BUFFER_BYTES = 2 * MIB  # smaller allocations share their GPU pages
PATTERN_BYTES = 4 * KIB  # fits under any locked-memory limit


async def working_method(device: Device, gpu: int, allocator: Allocator) -> Method | None:
    """The first that passes, with the outcome logged. Raises if the GPU has no room to try."""

    def allocate() -> Region:
        address = cuda().allocate(gpu, BUFFER_BYTES)
        allocated.callback(release_later, cuda().free, gpu, address)
        return Block(Slab(address, BUFFER_BYTES, gpu), 0, BUFFER_BYTES, lambda _: None).region()

    problems = []
    with ExitStack() as allocated:
        buffer = await waiters.run(allocate)
        for method in METHODS:
            try:
                await _try(method, device, gpu, buffer, allocator)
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


async def _try(
    method: Method, device: Device, gpu: int, buffer: Region, allocator: Allocator
) -> None:
    outward, inward = np.random.default_rng().integers(0, 256, (2, PATTERN_BYTES), np.uint8)
    on_host = np.zeros(PATTERN_BYTES, np.uint8)
    here, there = region_of(on_host), buffer.slice(0, PATTERN_BYTES)
    access = access_for(local=False)  # each side is read from, and into
    with ExitStack() as opened:
        async with method.prepare(gpu, buffer.address, buffer.nbytes) as register:
            gpu_side = register(device, access)
            opened.callback(gpu_side.close)
        host_side = register_host(device, here.address, here.nbytes, access)
        opened.callback(host_side.close)
        queue = _loopback(device, opened)

        async def read(origin: Registration, source: int, into: Registration, target: int) -> None:
            local = into.span(target, PATTERN_BYTES, local=True)
            try:
                await queue.run(pair_up([local], [origin.span(source, PATTERN_BYTES, local=False)]))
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


def _loopback(device: Device, opened: ExitStack) -> ReadQueue:
    holder = QueuePair(device)
    opened.callback(holder.close)
    queue = ReadQueue(device, Counters())
    opened.callback(queue.close)
    holder.connect(queue.address)
    queue.connect(holder.address)
    return queue


def _blocked(symptom: str) -> TransportError:
    return TransportError(f"{symptom} (PCIe ACS or the IOMMU may be diverting peer traffic)")
