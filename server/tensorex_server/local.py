"""Receiving from this worker's own table, with no RPC."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import TypeVar

from tensorex.concurrency import resolve
from tensorex.errors import LeaseLostError, TensorexError
from tensorex.keys import Slot
from tensorex.memory.regions import Region
from tensorex.memory.slabs import shared_block
from tensorex.rendezvous import Lease, Table
from tensorex.v1 import worker_pb2 as pb
from tensorex.values import EXPIRED
from tensorex_client.delivery import Delivery, Use
from tensorex_client.endpoint import Endpoint
from tensorex_client.export import memory_of
from tensorex_server.outbox import Held

T = TypeVar("T")


class LocalDelivery(Delivery):
    def __init__(self, lease: Lease[Held], endpoint: Endpoint) -> None:
        self._lease, self.space = lease, endpoint.space
        held = lease.entry.value
        self.payload = held.payload if held else EXPIRED
        self.manifest = self.payload.manifest
        self.sizes = [region.nbytes for region in self.payload.regions]
        self.memories = [memory_of(region) for region in self.payload.regions]
        self.destination_gpu = held.key.dst.gpu if held else None
        self.receipt = pb.Receipt(
            source=endpoint.name, incarnation=endpoint.incarnation, sequence=lease.entry.sequence
        )

    async def fill(self, targets: Sequence[Region | None]) -> list[Region]:
        sources = self.payload.regions
        if self.payload.exclusive:
            pairs = zip(sources, targets, strict=True)
            targets = [t or (source if shared_block(source) else None) for source, t in pairs]
        regions = await self._complete(targets)
        moved = [index for index, region in enumerate(regions) if region is not sources[index]]
        await self.space.copy([sources[i] for i in moved], [regions[i] for i in moved])
        return regions

    async def claim(self, *, kept: bool = True) -> None:
        self._lease.claim()

    def on_lost(self, callback: Callable[[TensorexError], None]) -> None:
        self._lease.on_lost = callback


class _Waiter:
    """Keeps its lease beside the future, which is cancelled a moment before its task learns so."""

    def __init__(self) -> None:
        self.lease: Lease[Held] | None = None
        self.granted: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def __call__(self, lease: Lease[Held]) -> None:
        self.lease = lease
        resolve(self.granted, None)


async def receive_locally(table: Table[Held], slot: Slot, endpoint: Endpoint, use: Use[T]) -> T:
    """Lease the next value in a slot and `use` it, or the one after if it is withdrawn."""
    while True:
        waiter, delivery = _Waiter(), None
        try:
            table.wait(slot, waiter)
            await waiter.granted
            if waiter.lease is not None and waiter.lease.lost is None:
                delivery = LocalDelivery(waiter.lease, endpoint)
                return await use(delivery)
        except LeaseLostError:
            pass
        finally:
            table.stop_waiting(slot, waiter)
            if lease := waiter.lease:
                lease.on_lost = None
                if delivery is not None and delivery.consumed:
                    table.acknowledge(lease.entry.sequence)
                table.release(lease)
