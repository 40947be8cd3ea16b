"""The holder's side of a transfer: offers of a leased value, window by window."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Container, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import TYPE_CHECKING

from google.protobuf.any_pb2 import Any as Packed

from tensorex.concurrency import reject, resolve
from tensorex.errors import NeedsStagingError, ResourceExhaustedError, TensorexError, TransportError
from tensorex.memory.gpu.driver import cuda
from tensorex.memory.markers import wait_until_ready
from tensorex.memory.regions import Region, carve, select, total_size
from tensorex.memory.slabs import shared_block
from tensorex.memory.space import SMALL_BYTES, Space
from tensorex.transports import preference
from tensorex.transports.base import RemoteMemoryManager, pack
from tensorex.v1 import worker_pb2 as pb
from tensorex.values import Payload

if TYPE_CHECKING:
    from tensorex_client.link import Link

_WHOLE = 0  # the window that goes with the first reply


def memory_of(region: Region) -> pb.Memory:
    if region.gpu is not None:
        return pb.MEMORY_GPU
    return pb.MEMORY_POOL if shared_block(region) else pb.MEMORY_HOST


def outline(payload: Payload) -> pb.RecvTensorResponse:
    """All of a reply but the way to its bytes."""
    gpu = next((r.gpu for r in payload.regions if r.gpu is not None and r.nbytes), None)
    return pb.RecvTensorResponse(
        gpu=b"" if gpu is None else cuda().uuids[gpu],
        send_start_micros=time.time_ns() // 1000,
        require_ack=True,
        manifest=payload.manifest,
        sizes=[region.nbytes for region in payload.regions],
        memories=[memory_of(region) for region in payload.regions],
        exclusive=payload.exclusive,
    )


@asynccontextmanager
async def offer(
    manager: RemoteMemoryManager, regions: Sequence[Region], space: Space, *, may_stage: bool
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
                    buffer = await enter(space.devices.buffer(gpu, total_size(regions)))
                except ResourceExhaustedError as error:  # the next transport stages on the host
                    raise TransportError("the sender's GPU has no room to stage in") from error
            else:
                buffer = await enter(space.outbound.buffer())
            staged = carve(buffer, (region.nbytes for region in regions))
            await space.copy(regions, staged)
            options = await enter(manager.transport_options_from_tensor(staged))
        yield pack(options)


class Export:
    def __init__(
        self, link: Link, payload: Payload, vouch: Callable[..., Awaitable[None]] | None = None
    ) -> None:
        """`vouch` is the `claim` of the delivery that the payload came from."""
        self._link, self._payload, self._vouch = link, payload, vouch
        self._windows: dict[int, tuple[asyncio.Task[None], asyncio.Future[Packed]]] = {}
        self._lost: TensorexError | None = None
        self.claimed = self.adopted = False

    async def describe(self, accepted: Container[str], *, to_gpu: bool) -> pb.RecvTensorResponse:
        """The reply, with the bytes if they are few, else with an offer if one is to hand."""
        reply = outline(self._payload)
        filled = [region for region in self._payload.regions if region.nbytes]
        if total_size(filled) <= SMALL_BYTES:
            space = self._link.space
            async with offer(self._link.inline, filled, space, may_stage=True) as options:
                reply.transport_options.CopyFrom(options)
            await self.claim(adopted=False)
            reply.transport, reply.claimed = "grpc", True
        elif len(kinds := {memory_of(region) for region in filled}) == 1:
            ranked = preference(kinds.pop(), to_gpu=to_gpu)
            name = next((name for name in ranked if name in accepted), None)
            if name is not None:
                reply.transport = name
                with suppress(TransportError):  # the reader will ask for windows
                    options = await self._open(_WHOLE, name, filled, may_stage=False)
                    reply.transport_options.CopyFrom(options)
        return reply

    def open_window(self, window: pb.Window) -> asyncio.Future[Packed]:
        self._check()
        pieces = zip(window.parts, window.offsets, window.sizes, strict=True)
        regions = select(self._payload.regions, pieces)
        return self._open(window.window, window.transport, regions, window.may_stage)

    def _open(
        self, number: int, transport: str, regions: Sequence[Region], may_stage: bool
    ) -> asyncio.Future[Packed]:
        manager = self._link.manager(transport)
        ready: asyncio.Future[Packed] = asyncio.get_running_loop().create_future()

        async def hold() -> None:
            try:
                async with offer(manager, regions, self._link.space, may_stage=may_stage) as made:
                    resolve(ready, made)
                    await asyncio.Future()
            except Exception as error:
                reject(ready, error)

        self._check()
        self._windows[number] = self._link.session.tasks.spawn(hold()), ready
        return ready

    def close_window(self, number: int) -> None:
        if number in self._windows:
            holding, ready = self._windows.pop(number)
            holding.cancel()
            reject(ready, self._lost or TransportError("the window was closed"))

    async def claim(self, *, adopted: bool) -> None:
        self._check()
        if self._vouch is not None:
            await self._vouch(kept=adopted)
        self._check()
        self.claimed, self.adopted = True, adopted

    def revoke(self, error: TensorexError) -> None:
        """Let go of the memory. The reader gets this error at its next step."""
        if self._lost is None:
            self._lost, self._payload, self._vouch = error, Payload(b""), None
            for number in list(self._windows):
                self.close_window(number)

    def _check(self) -> None:
        if self._lost is not None:
            raise self._lost.reworded()
