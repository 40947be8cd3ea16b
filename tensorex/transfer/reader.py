"""Reads parts of a leased value by one transport: whole if it can, else in staged windows."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING

from google.protobuf.any_pb2 import Any as Packed

from tensorex.concurrency import run_all
from tensorex.errors import NeedsStagingError
from tensorex.memory.allocator import Allocator
from tensorex.memory.ready_events import wait_until_ready
from tensorex.memory.regions import Region, Segment, batches, carve, select, total_size
from tensorex.memory.staging import WINDOW_BYTES
from tensorex.protocol.messages import LeaseId
from tensorex.transports.base import RemoteMemoryManager

if TYPE_CHECKING:
    from tensorex.transfer.connection import Connection

WINDOWS_IN_FLIGHT = 4  # so that staging at both ends and the transport all work at once


async def fill_from(
    manager: RemoteMemoryManager, options: Packed, targets: Sequence[Region], allocator: Allocator
) -> None:
    """Fill one window's targets, through a staging buffer if the transport needs one."""
    with suppress(NeedsStagingError):
        return await manager.tensor_from_transport_options(options, targets)
    await wait_until_ready(targets)  # a slow kernel must not hold a buffer that all share
    async with allocator.inbound.buffer() as buffer:
        staged = carve(buffer, (target.nbytes for target in targets))
        await manager.tensor_from_transport_options(options, staged)
        await allocator.copy(staged, targets)


class Reader:
    def __init__(
        self, link: Connection, lease: LeaseId, transport: str, first: Packed | None = None
    ) -> None:
        """`first` is the offer of exactly these pieces that came with the reply, if one did.

        An empty one says that the holder must stage.
        """
        self._link, self._lease, self._transport, self._first = link, lease, transport, first
        self._manager = link.manager(transport)

    async def read(
        self, pieces: list[Segment], targets: Sequence[Region], *, with_gpu: bool = False
    ) -> None:
        """Fill a region for each piece."""
        with suppress(NeedsStagingError):
            async with self._whole(pieces) as options:
                await self._manager.tensor_from_transport_options(options, targets)
            return
        await wait_until_ready(targets)  # nor one of the holder's
        share = total_size(targets) // (2 * WINDOWS_IN_FLIGHT) if with_gpu else 0
        window_bytes = min(self._manager.window_bytes, max(WINDOW_BYTES, share))
        windows = batches(enumerate(size for _, _, size in pieces), window_bytes)

        async def work() -> None:
            for cuts in windows:
                wanted = [(pieces[i][0], pieces[i][1] + offset, size) for i, offset, size in cuts]
                async with self._window(wanted, may_stage=True) as options:
                    await fill_from(
                        self._manager, options, select(targets, cuts), self._link.allocator
                    )

        await run_all(work() for _ in range(WINDOWS_IN_FLIGHT))

    async def adopt(self, pieces: list[Segment]) -> list[Region]:
        async with self._whole(pieces) as options:
            return await self._manager.adopt(options, [size for _, _, size in pieces])

    @asynccontextmanager
    async def _whole(self, pieces: list[Segment]) -> AsyncIterator[Packed]:
        if self._first is None:
            async with self._window(pieces, may_stage=False) as options:
                yield options
        elif self._first.type_url:
            yield self._first
        else:
            raise NeedsStagingError("the holder must stage")

    @asynccontextmanager
    async def _window(self, pieces: list[Segment], *, may_stage: bool) -> AsyncIterator[Packed]:
        session, (request_id, sequence) = self._link.session, self._lease
        parts, offsets, sizes = zip(*pieces, strict=True)
        which = {
            "request_id": request_id,
            "sequence": sequence,
            "window": next(self._link.window_numbers),
        }
        wanted = {"parts": parts, "offsets": offsets, "sizes": sizes}
        window = {**which, **wanted, "transport": self._transport, "may_stage": may_stage}
        try:
            yield (await session.call(window=window)).transport.body
        finally:
            session.tell(close_window=which)
