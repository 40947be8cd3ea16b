"""The holder's side of one transfer: where the bytes can be read, and whether a claim stands."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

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
from tensorex.net.managers import Managers
from tensorex.protocol.states import UNCLAIMED
from tensorex.transfer.leases import Lease, memory_of
from tensorex.transports import CONTROL_TRANSPORT, preference
from tensorex.transports.base import PromptManager, RemoteMemoryManager, as_transport_error, pack
from tensorex.v1 import worker_pb2 as pb
from tensorex.v1.transport_pb2 import GrpcOptions
from tensorex.values.payloads import Ownership, Payload

PROBE_BYTES = np.arange(4096).astype(np.uint8)
_FIRST_WINDOW = 0  # the whole value, which goes with the first reply


def reply_without_bytes(payload: Payload) -> pb.RecvTensorResponse:
    """All of a reply but the way to its bytes."""
    gpu = next((r.gpu for r in payload.regions if r.gpu is not None and r.nbytes), None)
    return pb.RecvTensorResponse(
        gpu=b"" if gpu is None else cuda().uuids[gpu],
        require_ack=True,
        scalars=payload.scalars,
        memories=map(memory_of, payload.regions),
        exclusive=payload.ownership is not Ownership.SHARED,
        arriving=payload.progress is not None and not payload.progress.is_complete,
    )


async def gather(payload: Payload, allocator: Allocator) -> bytes:
    """A value's parts, back to back."""
    joined = np.empty(payload.descriptor.nbytes, np.uint8)
    await allocator.copy(payload.regions, carve(region_of(joined), payload.descriptor.sizes))
    return joined.tobytes()


def embed(reply: pb.RecvTensorResponse, joined: bytes) -> None:
    """Put a value's bytes in the reply itself, so that they need no claim."""
    reply.transport, reply.claimed = CONTROL_TRANSPORT, True
    reply.transport_options.Pack(GrpcOptions(content=joined))


class Offer:
    """Lets the other end read a payload, whole or in windows, until it is revoked."""

    staged_windows = 0

    def __init__(self, managers: Managers, payload: Payload, lease: Lease | None) -> None:
        """This end holds `lease` on the other's behalf. A client's send has none."""
        self._managers, self._allocator = managers, managers.endpoint.allocator
        self._source: Payload | TensorexError = payload  # or why it was revoked
        self._lease = lease
        self._windows: dict[int, Callable[[], object]] = {}  # each with what closes it
        self.was_claimed = False

    @property
    def _payload(self) -> Payload:
        if isinstance(self._source, TensorexError):
            raise self._source.reworded()
        return self._source

    def reply(self, proven: Collection[str]) -> pb.RecvTensorResponse:
        """With a first window, if one of the other end's `proven` transports can open it now."""
        reply = reply_without_bytes(self._payload)
        filled = [region for region in self._payload.regions if region.nbytes]
        kinds = set(map(memory_of, filled))
        # A reader takes the host's parts and the GPU's apart, so no offer of both would serve.
        if reply.arriving or (pb.MEMORY_GPU in kinds and len(kinds) > 1):
            return reply
        # The reader's target is unknown here. One that has read GPU to GPU will likely do so again.
        name = next((n for n in preference(min(kinds), to_gpu=True) if n in proven), None)
        if name is not None and isinstance(manager := self._managers[name], PromptManager):
            try:
                options, self._windows[_FIRST_WINDOW] = manager.offer(filled)
                reply.transport_options.Pack(options)
            except NeedsStagingError:
                pass  # a name with no options has the reader ask for staged windows
            except TensorexError:
                return reply  # it asks for one window, which may wait, or fail with the reason
            reply.transport = name
        return reply

    async def reply_with_bytes(self, proven: Collection[str]) -> pb.RecvTensorResponse:
        """The same, but with the bytes if they are few, wherever they lie."""
        payload = self._payload
        if payload.descriptor.nbytes > SMALL_BYTES:
            return self.reply(proven)
        reply = reply_without_bytes(payload)
        embed(reply, await gather(payload, self._allocator))
        await self.claim(adopted=False)
        return reply

    def open_window(self, window: pb.Window) -> asyncio.Future[Packed]:
        payload = self._payload
        try:
            segments = list(zip(window.parts, window.offsets, window.sizes, strict=True))
            regions, progress = select(payload.regions, segments), payload.progress
        except (IndexError, ValueError):
            raise ProtocolError("a window lies outside its value") from None
        if not segments or 0 in window.sizes or window.window in self._windows:
            raise ProtocolError("a window is empty, or is already open")
        manager = self._managers[window.transport]
        ready: asyncio.Future[Packed] = asyncio.get_running_loop().create_future()

        async def hold_open() -> None:
            try:
                if progress is not None:
                    await progress.until(segments)
                async with self._options(manager, regions, window) as options:
                    resolve(ready, options)
                    await asyncio.Future()  # until `close` cancels this task
            except (OSError, ResourceExhaustedError) as error:
                reject(ready, as_transport_error(error))
            except Exception as error:
                reject(ready, error)

        def close() -> None:
            holding.cancel()
            why = self._source if isinstance(self._source, TensorexError) else None
            reject(ready, why or TransportError("the window was closed"))

        holding = self._managers.session.tasks.spawn(hold_open())
        self._windows[window.window] = close
        return ready

    def close_window(self, number: int) -> None:
        if close := self._windows.pop(number, None):
            close()

    @property
    def can_confirm(self) -> bool:
        """Whether a claim can be answered without a claim of this end's own."""
        return self._lease is None or self._lease.state not in UNCLAIMED

    async def claim(self, *, adopted: bool) -> None:
        if (progress := self._payload.progress) is not None:
            await progress.until()
        if self._lease is not None:
            await self._lease.claim(adopt=adopted)
        self.confirm(adopted=adopted)

    def confirm(self, *, adopted: bool) -> None:
        """Raises unless the memory has held the value all along."""
        _ = self._payload
        self.was_claimed = True
        if self._lease is not None:
            self._lease.forward(adopted=adopted)

    def revoke(self, error: TensorexError) -> None:
        """Let go of the memory. The reader gets this error at its next step."""
        if isinstance(self._source, Payload):
            self._source, self._lease = error, None
            for number in list(self._windows):
                self.close_window(number)

    @asynccontextmanager
    async def _options(
        self, manager: RemoteMemoryManager, regions: Sequence[Region], window: pb.Window
    ) -> AsyncIterator[Packed]:
        """Offer regions as they lie, or a copy in a staging buffer if the transport needs one."""
        async with AsyncExitStack() as stack:
            enter = stack.enter_async_context
            try:
                options = await enter(manager.offer_on(window.path, regions))
            except NeedsStagingError:
                if not window.may_stage:
                    raise
                await wait_until_ready(regions)  # a slow kernel must not hold a shared buffer
                self.staged_windows += 1
                stack.callback(self._end_staging)
                gpu = regions[0].gpu if manager.gpu_only else None
                buffer = await self._staging_buffer(stack, gpu, total_size(regions))
                staged = carve(buffer, (region.nbytes for region in regions))
                await self._allocator.copy(regions, staged)
                options = await enter(manager.offer_on(window.path, staged))
            yield pack(options)

    def _end_staging(self) -> None:
        self.staged_windows -= 1

    async def _staging_buffer(self, stack: AsyncExitStack, gpu: int | None, nbytes: int) -> Region:
        if gpu is None:
            return await stack.enter_async_context(self._allocator.outbound.buffer())
        try:
            return await stack.enter_async_context(self._allocator.devices.buffer(gpu, nbytes))
        except ResourceExhaustedError as error:  # the next transport stages on the host
            raise TransportError("the sender's GPU has no room to stage in") from error
