"""Values on their way through this daemon, from another worker to a client."""

from __future__ import annotations

import logging
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from typing import Any

from tensorex.concurrency import CapacityLimiter, run_all
from tensorex.errors import FailedPreconditionError, ResourceExhaustedError
from tensorex.memory.allocator import SMALL_BYTES
from tensorex.memory.gpu import driver
from tensorex.memory.regions import Region
from tensorex.net.endpoint import Endpoint
from tensorex.transfer.leases import Lease
from tensorex.values.payloads import SLICE_BYTES, Payload, Progress
from tensorex_server.exchange.budget import Footprint

log = logging.getLogger("tensorex")


def is_worth_overlapping(delivery: Lease) -> bool:
    """Whether to pass a value on while it is still being read."""
    return delivery.descriptor.nbytes > 2 * SLICE_BYTES and not delivery.adopted


class Relays:
    def __init__(self, endpoint: Endpoint, limits: Footprint) -> None:
        self._endpoint = endpoint
        self._headroom, self._device_headroom = map(CapacityLimiter, limits)
        self.count = 0

    async def hold(
        self, delivery: Lease, uuid: bytes, use: Callable[[Payload], Coroutine[Any, Any, None]]
    ) -> None:
        """Have a leased value in this worker's memory for as long as `use` runs."""
        await delivery.open(b"")
        if delivery.payload is not None:
            return await use(delivery.payload)
        # Its sender's `memory` admitted it, so a value above our headroom passes, but alone.
        descriptor = delivery.descriptor
        room = (
            0 if descriptor.nbytes <= SMALL_BYTES else min(descriptor.nbytes, self._headroom.limit)
        )
        await self._headroom.take(room)
        self.count += 1
        try:
            with ExitStack() as stack:
                regions = await delivery.place(await self._buffers(delivery, uuid, stack))
                payload = Payload(descriptor, delivery.scalars, regions)
                payload.exclusive = True
                if not is_worth_overlapping(delivery):
                    await delivery.move(regions)
                    return await use(payload)
                arrival = payload.arrival = Progress(descriptor)

                async def read() -> None:
                    await delivery.move(regions, arrival)
                    arrival.end()

                await run_all([read(), use(payload)])
        finally:
            self.count -= 1
            self._headroom.give(room)

    async def _buffers(self, delivery: Lease, uuid: bytes, stack: ExitStack) -> list[Region | None]:
        gpu = await self.gpu_for(delivery, uuid)
        if gpu is not None and self._device_headroom.try_take(delivery.gpu_bytes):
            stack.callback(self._device_headroom.give, delivery.gpu_bytes)
            try:
                return await delivery.buffers_on(gpu)
            except (ResourceExhaustedError, FailedPreconditionError) as error:
                log.info("passing a value on through host memory: %s", error)
        return await delivery.buffers_on(None)

    async def gpu_for(self, delivery: Lease, uuid: bytes) -> int | None:
        """The client's GPU, if this daemon can keep a value's device parts there."""
        wanted = 0 < delivery.gpu_bytes <= self._device_headroom.limit
        usable = wanted and "cuda_ipc" in self._endpoint.transports
        return await driver.find(uuid) if usable else None
