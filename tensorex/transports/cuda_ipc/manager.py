from __future__ import annotations

import os
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

from google.protobuf.any_pb2 import Any as Packed
from google.protobuf.message import Message

from tensorex.errors import LeaseLostError, NeedsStagingError, TransportError
from tensorex.memory.allocator import Allocator
from tensorex.memory.gpu import devices
from tensorex.memory.gpu.driver import cuda, is_installed, load
from tensorex.memory.ready_events import pending, wait_until_ready
from tensorex.memory.regions import Region
from tensorex.transports.base import ControlChannel, RemoteMemoryManager, Transport, holds, unpack
from tensorex.transports.cuda_ipc.exporter import Exporter
from tensorex.transports.cuda_ipc.importer import Importer
from tensorex.v1.cuda_ipc_pb2 import CudaIpcCensus, CudaIpcOptions, CudaIpcPlace

_PROCESS = secrets.token_bytes(16)
# A process cannot open its own handles, so two ends in one process meet here.
_own_offers: dict[int, Sequence[Region]] = {}


def _here() -> CudaIpcPlace:
    boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    # With the pid, since children that were forked after the import share the rest.
    return CudaIpcPlace(boot=boot, process=_PROCESS + os.getpid().to_bytes(4))


class CudaIpcTransport(Transport):
    name = "cuda_ipc"

    async def start(self) -> None:
        # No more than this, since a worker that never sees a GPU tensor must not load CUDA.
        if not is_installed():
            raise TransportError(
                "CuPy is not installed: it comes with the extra `cuda12` or `cuda13`"
            )

    def manager(self, line: ControlChannel) -> RemoteMemoryManager:
        return CudaIpcManager(line, self.context.allocator)


class CudaIpcManager(RemoteMemoryManager):
    window_bytes = devices.BUFFER_BYTES
    gpu_only = True

    def __init__(self, line: ControlChannel, allocator: Allocator) -> None:
        super().__init__(line)
        self._allocator = allocator
        self._exporter, self._importer = Exporter(), Importer(line)
        self._in_one_process = False

    async def start(self) -> None:
        there = unpack(await self.line.ask(_here()), CudaIpcPlace)
        if there.boot != _here().boot:
            raise TransportError("the two ends are not on one host")

    async def stop(self) -> None:
        await self._importer.close()

    async def answer(self, question: Packed) -> Message:
        if holds(question, CudaIpcPlace):
            self._in_one_process = unpack(question, CudaIpcPlace) == _here()
            return _here()
        freed = CudaIpcCensus()
        for known, address in unpack(question, CudaIpcCensus).allocations.items():
            found = cuda().allocation(address)
            if found is None or found.id != known:
                freed.allocations[known] = address
        return freed

    @asynccontextmanager
    async def transport_options_from_tensor(
        self, regions: Sequence[Region]
    ) -> AsyncIterator[CudaIpcOptions]:
        gpu = regions[0].gpu
        if gpu is None or any(region.gpu is None for region in regions):
            raise NeedsStagingError("this transport reaches GPU memory only")
        await load()
        options = CudaIpcOptions()
        with ExitStack() as stack:
            if self._in_one_process:
                options.ticket = secrets.randbits(64) or 1
                _own_offers[options.ticket] = regions
                stack.callback(_own_offers.pop, options.ticket)
            else:
                await self._exporter.describe(regions, options)
                markers = pending(regions)
                if markers and (gate := self._exporter.free_gate(gpu)):
                    options.event = stack.enter_context(self._exporter.behind(gate, markers))
                elif markers:
                    await wait_until_ready(regions)
            yield options

    async def tensor_from_transport_options(
        self, options: Packed, targets: Sequence[Region]
    ) -> None:
        offer = unpack(options, CudaIpcOptions)
        await load()
        if not offer.ticket:
            await self._allocator.copy(await self._importer.sources(offer, targets), targets)
        elif offer.ticket in _own_offers:
            await self._allocator.copy(_own_offers[offer.ticket], targets)
        else:
            raise LeaseLostError("the offer was withdrawn")
