"""The two ways to register device memory. Each does its CUDA half first, off the event loop."""

from __future__ import annotations

import mmap
import os
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from functools import partial
from typing import NamedTuple, TypeAlias

from tensorex.memory.gpu.driver import cuda
from tensorex.quantities import format_size
from tensorex.threads import waiters
from tensorex.transports.rdma.device import verbs
from tensorex.transports.rdma.device.devices import Device
from tensorex.transports.rdma.registration.host import Registration
from tensorex.transports.rdma.registration.limits import pinned_size

Register: TypeAlias = Callable[[Device, int], Registration]  # with these access flags


class Method(NamedTuple):
    name: str
    needs: str
    prepare: Callable[[int, int, int], AbstractAsyncContextManager[Register]]  # GPU, address, size


@asynccontextmanager
async def _dma_buf(gpu: int, address: int, nbytes: int) -> AsyncIterator[Register]:
    offset = address % mmap.PAGESIZE
    origin = address - offset

    def export() -> int:
        descriptor = cuda().export_dma_buf(gpu, origin, pinned_size(address, nbytes))
        exported.callback(os.close, descriptor)  # here, as a cancelled caller never sees it
        return descriptor

    def register(descriptor: int, device: Device, access: int) -> Registration:
        with verbs.attempting(f"register a dma-buf of {format_size(nbytes)} with {device.name}"):
            handle = verbs.library().DmaBufMR(device.domain, nbytes, access, descriptor, offset)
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
