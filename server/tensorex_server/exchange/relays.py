"""Values on their way through this daemon, from another worker to a client."""

from __future__ import annotations

import logging
from collections.abc import Callable, Coroutine, Sequence
from contextlib import ExitStack
from typing import Any

from tensorex.concurrency import run_all
from tensorex.errors import FailedPreconditionError, ResourceExhaustedError
from tensorex.memory.allocator import SMALL_BYTES
from tensorex.memory.gpu import driver
from tensorex.memory.regions import Region, total_size
from tensorex.net.endpoint import Endpoint
from tensorex.protocol.states import BORROWED
from tensorex.transfer.leases import Lease
from tensorex.transports import GPU_TRANSPORT
from tensorex.values.payloads import SLICE_BYTES, Payload, Progress
from tensorex_server.exchange.budget import Budget

log = logging.getLogger("tensorex")


def is_worth_overlapping(lease: Lease, regions: Sequence[Region]) -> bool:
    """Whether to pass a value on while it is still being read into these regions.

    One of the two hops of a part on a GPU is a device copy, which is quicker than a round trip.
    """
    on_host = total_size(region for region in regions if region.gpu is None)
    return on_host > 2 * SLICE_BYTES and lease.state is not BORROWED


class Relays:
    def __init__(self, endpoint: Endpoint, budget: Budget) -> None:
        self._endpoint = endpoint
        self._headroom, self._device_headroom = budget.headroom, budget.device_headroom
        self.count = 0

    async def hold(
        self, lease: Lease, uuid: bytes, use: Callable[[Payload], Coroutine[Any, Any, None]]
    ) -> None:
        """Have a leased value in this worker's memory for as long as `use` runs."""
        await lease.open(b"")
        if lease.payload is not None:
            return await use(lease.payload)
        descriptor = lease.descriptor
        if taken := 0 if descriptor.nbytes <= SMALL_BYTES else descriptor.nbytes:
            await self._headroom.take("relay", taken)
        self.count += 1
        try:
            with ExitStack() as stack:
                regions = await lease.place(await self._buffers(lease, uuid, stack))
                payload = Payload(descriptor, lease.scalars, regions)
                payload.allow_handover(given=False)
                if not is_worth_overlapping(lease, regions):
                    await lease.move(regions)
                    return await use(payload)
                progress = payload.progress = Progress(descriptor)

                async def read() -> None:
                    await lease.move(regions, progress)
                    progress.end()

                await run_all([read(), use(payload)])
        finally:
            self.count -= 1
            self._headroom.give("relay", taken)

    async def _buffers(self, lease: Lease, uuid: bytes, stack: ExitStack) -> list[Region | None]:
        gpu = await self.gpu_for(lease, uuid)
        if gpu is not None and self._device_headroom.try_take("relay", lease.gpu_bytes):
            stack.callback(self._device_headroom.give, "relay", lease.gpu_bytes)
            try:
                return await lease.buffers_on(gpu)
            except (ResourceExhaustedError, FailedPreconditionError) as error:
                log.info("passing a value on through host memory: %s", error)
        return await lease.buffers_on(None)

    async def gpu_for(self, lease: Lease, uuid: bytes) -> int | None:
        """The client's GPU, if this daemon can keep a value's device parts there."""
        wanted = 0 < lease.gpu_bytes <= self._device_headroom.limit
        usable = wanted and GPU_TRANSPORT in self._endpoint.transports
        return await driver.find(uuid) if usable else None
