"""Reads parts of a leased value by one transport: whole if it can, else in staged windows."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING

from google.protobuf.any_pb2 import Any as Packed

from tensorex.concurrency import run_all
from tensorex.errors import NeedsStagingError
from tensorex.memory.markers import wait_until_ready
from tensorex.memory.regions import Piece, Region, batches, carve, select
from tensorex.memory.space import Space
from tensorex.memory.staging import WINDOW_BYTES
from tensorex.transports.base import RemoteMemoryManager
from tensorex.v1 import worker_pb2 as pb

if TYPE_CHECKING:
    from tensorex_client.link import Link

WINDOWS_IN_FLIGHT = 4  # so that staging at both ends and the transport all work at once


async def fill_from(
    manager: RemoteMemoryManager, options: Packed, targets: Sequence[Region], space: Space
) -> None:
    """Fill one window's targets, through a staging buffer if the transport needs one."""
    with suppress(NeedsStagingError):
        return await manager.tensor_from_transport_options(options, targets)
    await wait_until_ready(targets)  # a slow kernel must not hold a buffer that all share
    async with space.inbound.buffer() as buffer:
        staged = carve(buffer, (target.nbytes for target in targets))
        await manager.tensor_from_transport_options(options, staged)
        await space.copy(staged, targets)


class Reader:
    def __init__(self, link: Link, lease: int, transport: str, first: Packed | None = None) -> None:
        """`first` is the offer of exactly these parts that came with the reply, if one did.

        An empty one says that the holder must stage.
        """
        self._link, self._lease, self._transport, self._first = link, lease, transport, first
        self._manager = link.manager(transport)

    async def read(self, targets: Mapping[int, Region], *, with_gpu: bool = False) -> None:
        """Fill a region for each of some parts, given by index."""
        sizes = {index: target.nbytes for index, target in targets.items()}
        with suppress(NeedsStagingError):
            async with self._whole(sizes) as options:
                await self._manager.tensor_from_transport_options(options, list(targets.values()))
            return
        await wait_until_ready(targets.values())  # nor one of the holder's
        share = sum(sizes.values()) // (2 * WINDOWS_IN_FLIGHT) if with_gpu else 0
        windows = batches(sizes.items(), min(self._manager.window_bytes, max(WINDOW_BYTES, share)))

        async def work() -> None:
            for pieces in windows:
                async with self._window(pieces, may_stage=True) as options:
                    regions = select(targets, pieces)
                    await fill_from(self._manager, options, regions, self._link.space)

        await run_all(work() for _ in range(WINDOWS_IN_FLIGHT))

    async def adopt(self, sizes: Mapping[int, int]) -> list[Region]:
        async with self._whole(sizes) as options:
            return await self._manager.adopt(options, list(sizes.values()))

    @asynccontextmanager
    async def _whole(self, sizes: Mapping[int, int]) -> AsyncIterator[Packed]:
        if self._first is None:
            pieces = [(index, 0, size) for index, size in sizes.items()]
            async with self._window(pieces, may_stage=False) as options:
                yield options
        elif self._first.type_url:
            yield self._first
        else:
            raise NeedsStagingError("the holder must stage")

    @asynccontextmanager
    async def _window(self, pieces: list[Piece], *, may_stage: bool) -> AsyncIterator[Packed]:
        session, number = self._link.session, next(self._link.window_numbers)
        parts, offsets, sizes = zip(*pieces, strict=True)
        window = pb.Window(
            lease=self._lease,
            window=number,
            transport=self._transport,
            may_stage=may_stage,
            parts=parts,
            offsets=offsets,
            sizes=sizes,
        )
        try:
            yield (await session.call(window=window)).transport.body
        finally:
            session.tell(close_window=pb.Window(lease=self._lease, window=number))
