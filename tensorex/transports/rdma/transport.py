"""What the managers of one worker share: its devices, and the memory registered with them."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

from tensorex.memory.ready_events import wait_until_ready
from tensorex.memory.regions import Region
from tensorex.transports.base import (
    ControlChannel,
    RemoteMemoryManager,
    Transport,
    TransportContext,
)
from tensorex.transports.rdma.device.devices import Counters
from tensorex.transports.rdma.device.nics import nic_names
from tensorex.transports.rdma.device.queues import ChannelGroup
from tensorex.transports.rdma.device.settings import RdmaSettings
from tensorex.transports.rdma.device.spans import Span
from tensorex.transports.rdma.device.tables import SpanTable
from tensorex.transports.rdma.gpu.gpudirect import GpuDirect
from tensorex.transports.rdma.host import HostDevices, check_for_devices
from tensorex.transports.rdma.manager import RdmaManager, Shared
from tensorex.transports.rdma.paths.reads import ReadQueue
from tensorex.transports.rdma.registration.quotas import process_quotas
from tensorex.transports.rdma.registration.registry import (
    BaseRegistry,
    Registry,
    expose_host,
    register_host,
)
from tensorex.transports.rdma.wire.eager import RdmaContext

S = TypeVar("S", Span, SpanTable)


class RdmaTransport(Transport):
    name = "rdma"
    host: HostDevices  # once it has started
    _gpus: GpuDirect
    _channels: ChannelGroup

    def __init__(self, context: TransportContext) -> None:
        super().__init__(context)
        self.counters = Counters()
        self.registries: list[Registry] = []  # one for each device
        self.wire_contexts: list[RdmaContext] = []  # likewise
        self.window_bytes = 0

    @staticmethod
    def has_device() -> bool:
        return bool(nic_names())

    async def start(self) -> None:
        settings, allocator = RdmaSettings(), self.context.allocator
        nics = check_for_devices(settings)
        quotas = process_quotas()
        self.window_bytes = quotas.window_bytes
        self.host = HostDevices(nics, settings, self.context.listen_ip)
        self._gpus = GpuDirect(self.host.devices, quotas, self.counters, allocator)
        self._channels, turns = ChannelGroup(), asyncio.Lock()
        for number, device in enumerate(self.host.devices):
            self.registries.append(Registry(device, register_host, quotas, self.counters, turns))
            sources = partial(self.registered, BaseRegistry.registered, number)
            self.wire_contexts.append(
                RdmaContext(
                    allocator=allocator,
                    counters=self.counters,
                    exposed=Registry(device, expose_host, quotas, self.counters, turns),
                    sources=partial(sources, writing=False, local=True),
                    quota_bytes=quotas.direct.capacity,
                    serves_gpus=len(self.host.up()) == 1,
                )
            )

    async def stop(self) -> None:
        if self.registries:
            await self._gpus.close()
            for registry in (*(each.exposed for each in self.wire_contexts), *self.registries):
                registry.close()
            self._channels.close()
            self.host.close()

    def manager(self, control: ControlChannel) -> RemoteMemoryManager:
        new_queue = partial(ReadQueue, counters=self.counters, group=self._channels)
        shared = Shared(
            self.host, self.registered, new_queue, self.wire_contexts, self.window_bytes
        )
        return RdmaManager(control, shared)

    def bytes_received_by_nic(self) -> dict[str, int]:
        return {device.name: device.bytes_received for device in self.host.devices}

    @asynccontextmanager
    async def registered(
        self,
        register: Callable[..., AbstractAsyncContextManager[list[S]]],
        device: int,
        regions: Sequence[Region],
        *,
        writing: bool,
        local: bool,
    ) -> AsyncIterator[list[S]]:
        """The spans of some regions on a device, once it may touch them.

        `register` is the method of a registry that gives spans in the form that is wanted.
        """
        if all(region.gpu is None for region in regions):  # the commonest case needs no stack
            host = self.registries[device]
            async with register(host, regions, writing=writing, local=local) as on_host:
                await wait_until_ready(regions)
                yield on_host
            return
        spans: list[S] = []
        async with AsyncExitStack() as held:
            for gpu, group in groupby(regions, lambda region: region.gpu):
                registry: BaseRegistry[Any] = (
                    self.registries[device]
                    if gpu is None
                    else await self._gpus.registry(gpu, device, writing=writing)
                )
                spans += await held.enter_async_context(
                    register(registry, list(group), writing=writing, local=local)
                )
            await wait_until_ready(regions)  # last, so that registering overlaps the kernels
            yield spans
