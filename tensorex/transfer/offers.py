"""The holder's side of a transfer: offers of a leased value, window by window."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import TYPE_CHECKING

import numpy as np
from google.protobuf.any_pb2 import Any as Packed

from tensorex.concurrency import reject, resolve
from tensorex.errors import (
    NeedsStagingError,
    ProtocolError,
    ResourceExhaustedError,
    TensorexError,
    TransportError,
)
from tensorex.memory.allocator import SMALL_BYTES, Allocator
from tensorex.memory.gpu.driver import cuda
from tensorex.memory.layouts import region_of
from tensorex.memory.ready_events import wait_until_ready
from tensorex.memory.regions import Region, carve, select, total_size
from tensorex.transfer.leases import Lease, memory_of
from tensorex.transports import preference
from tensorex.transports.base import PromptManager, RemoteMemoryManager, pack
from tensorex.v1 import worker_pb2 as pb
from tensorex.v1.transport_pb2 import GrpcOptions
from tensorex.values.payloads import NOTICE, Payload

if TYPE_CHECKING:
    from tensorex.transfer.connection import Connection

_WHOLE = 0  # the window that goes with the first reply
_NOTHING = Payload(NOTICE, b"", b"")


def outline(payload: Payload) -> pb.RecvTensorResponse:
    """All of a reply but the way to its bytes."""
    gpu = next((r.gpu for r in payload.regions if r.gpu is not None and r.nbytes), None)
    return pb.RecvTensorResponse(
        gpu=b"" if gpu is None else cuda().uuids[gpu],
        require_ack=True,
        scalars=payload.scalars,
        memories=map(memory_of, payload.regions),
        exclusive=payload.exclusive,
        arriving=payload.arrival is not None and not payload.arrival.is_complete,
    )


@asynccontextmanager
async def offer(
    manager: RemoteMemoryManager,
    regions: Sequence[Region],
    allocator: Allocator,
    *,
    may_stage: bool,
) -> AsyncIterator[Packed]:
    """Offer regions as they lie, or a copy in a staging buffer if the transport needs one."""
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        try:
            options = await enter(manager.transport_options_from_tensor(regions))
        except NeedsStagingError:
            if not may_stage:
                raise
            await wait_until_ready(regions)  # a slow kernel must not hold a buffer that all share
            if manager.gpu_only and (gpu := regions[0].gpu) is not None:
                try:
                    buffer = await enter(allocator.devices.buffer(gpu, total_size(regions)))
                except ResourceExhaustedError as error:  # the next transport stages on the host
                    raise TransportError("the sender's GPU has no room to stage in") from error
            else:
                buffer = await enter(allocator.outbound.buffer())
            staged = carve(buffer, (region.nbytes for region in regions))
            await allocator.copy(regions, staged)
            options = await enter(manager.transport_options_from_tensor(staged))
        yield pack(options)


class Export:
    def __init__(self, link: Connection, payload: Payload, source: Lease | None) -> None:
        """`source` is the delivery that the payload came from."""
        self._link, self._payload, self._source = link, payload, source
        self._windows: dict[int, Callable[[], object]] = {}  # each with what closes it
        self._lost: TensorexError | None = None
        self.claimed = False

    def outline(self) -> pb.RecvTensorResponse:
        """The reply, with an offer if one is to hand."""
        reply = outline(self._payload)
        filled = [region for region in self._payload.regions if region.nbytes]
        kinds, accepted = set(map(memory_of, filled)), self._link.outbound.read_by
        if pb.MEMORY_GPU in kinds or reply.arriving:
            return reply
        name = next((n for n in preference(min(kinds), to_gpu=False) if n in accepted), None)
        if name is not None and isinstance(manager := self._link.manager(name), PromptManager):
            reply.transport = name
            with suppress(TransportError):  # the reader will ask for windows
                options, self._windows[_WHOLE] = manager.offer(filled)
                reply.transport_options.Pack(options)
        return reply

    async def describe(self) -> pb.RecvTensorResponse:
        """The same, but with the bytes if they are few, wherever they lie."""
        payload = self._payload
        if payload.descriptor.nbytes > SMALL_BYTES:
            return self.outline()
        reply, content = outline(payload), await gather(payload, self._link.allocator)
        await self.claim(adopted=False)
        reply.transport, reply.claimed = "grpc", True
        reply.transport_options.Pack(GrpcOptions(content=content))
        return reply

    def open_window(self, window: pb.Window) -> asyncio.Future[Packed]:
        self._check()
        try:
            pieces = list(zip(window.parts, window.offsets, window.sizes, strict=True))
            regions, arrival = select(self._payload.regions, pieces), self._payload.arrival
        except (IndexError, ValueError):
            raise ProtocolError("a window lies outside its value") from None
        if not pieces or 0 in window.sizes or window.window in self._windows:
            raise ProtocolError("a window is empty, or is already open")
        manager, allocator = self._link.manager(window.transport), self._link.allocator
        ready: asyncio.Future[Packed] = asyncio.get_running_loop().create_future()

        async def hold() -> None:
            try:
                if arrival is not None:
                    await arrival.until(pieces)
                async with offer(manager, regions, allocator, may_stage=window.may_stage) as made:
                    resolve(ready, made)
                    await asyncio.Future()
            except Exception as error:
                reject(ready, error)

        def close() -> None:
            holding.cancel()
            reject(ready, self._lost or TransportError("the window was closed"))

        holding = self._link.session.tasks.spawn(hold())
        self._windows[window.window] = close
        return ready

    def close_window(self, number: int) -> None:
        if close := self._windows.pop(number, None):
            close()

    @property
    def can_vouch(self) -> bool:
        """Whether a claim needs no one else's word."""
        return self._source is None or self._source.claimed

    async def claim(self, *, adopted: bool) -> None:
        self._check()
        if (arrival := self._payload.arrival) is not None:
            await arrival.until()
        if self._source is not None:
            await self._source.claim(kept=adopted)
        self.vouch(adopted=adopted)

    def vouch(self, *, adopted: bool) -> None:
        self._check()
        self.claimed = True
        if self._source is not None:
            self._source.expose(adopted=adopted)

    def revoke(self, error: TensorexError) -> None:
        """Let go of the memory. The reader gets this error at its next step."""
        if self._lost is None:
            self._lost, self._payload, self._source = error, _NOTHING, None
            for number in list(self._windows):
                self.close_window(number)

    def _check(self) -> None:
        if self._lost is not None:
            raise self._lost.reworded()


async def gather(payload: Payload, allocator: Allocator) -> bytes:
    """A value's parts, back to back."""
    content = np.empty(payload.descriptor.nbytes, np.uint8)
    await allocator.copy(payload.regions, carve(region_of(content), payload.descriptor.sizes))
    return content.tobytes()
