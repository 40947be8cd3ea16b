"""Unary RecvTensor: a door onto the same receive, for other languages and tools."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from contextlib import AsyncExitStack
from dataclasses import dataclass

import numpy as np
from google.protobuf.any_pb2 import Any as Packed
from google.protobuf.message import Message

from tensorex.concurrency import reject, resolve
from tensorex.dtypes import dtype_named, is_string
from tensorex.errors import (
    AbortedError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    TransportError,
)
from tensorex.memory.layouts import region_of
from tensorex.memory.regions import carve
from tensorex.quantities import GIB, format_size
from tensorex.transports.base import pack
from tensorex.v1 import tensor_pb2
from tensorex.v1 import worker_pb2 as pb
from tensorex.v1.transport_pb2 import GrpcOptions
from tensorex.values import Payload
from tensorex_client.delivery import Delivery
from tensorex_client.export import outline
from tensorex_server.exchange import Exchange
from tensorex_server.grants import parse_request

LEASE_SECONDS = 60.0  # a unary caller has no connection for its lease to end with
MAX_REPLY_BYTES = GIB
MAX_FINISHED = 65_536


class _DoorLine:
    """A unary caller reads, and can be asked nothing."""

    dialed_ip = None

    async def ask(self, question: Message) -> Packed:
        raise TransportError("a unary caller cannot be asked")

    def tell(self, notice: Message) -> None:
        raise TransportError("a unary caller cannot be told")


@dataclass(eq=False)
class _Request:
    asked: tuple[object, ...]
    reply: asyncio.Future[pb.RecvTensorResponse]
    finished: asyncio.Future[None]
    task: asyncio.Task[None] | None = None
    callers: int = 0


class UnaryDoor:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._open: dict[int, _Request] = {}
        self._finished: OrderedDict[int, None] = OrderedDict()

    async def recv_tensor(self, request: pb.RecvTensorRequest) -> pb.RecvTensorResponse:
        key, step = parse_request(request)
        request_id = request.request_id
        if key.src.worker != self._exchange.name:
            raise InvalidArgumentError(f"the key's source is not {self._exchange.name}")
        if request.HasField("transport_options") and not request_id:
            raise InvalidArgumentError("transport_options need a request_id to acknowledge")
        pending = self._open.get(request_id)
        if request_id in self._finished or (pending and pending.asked != (key, step)):
            raise AbortedError(f"request_id {request_id} was already used")
        pending = pending or self._begin(request)
        pending.callers += 1
        try:
            return await asyncio.shield(pending.reply)
        finally:
            pending.callers -= 1
            if pending.task is not None and not pending.callers and not pending.reply.done():
                self._open.pop(request_id, None)
                pending.task.cancel()
            elif not request_id:
                resolve(pending.finished, None)

    async def mark_finished(
        self, request: pb.MarkRecvFinishedRequest
    ) -> pb.MarkRecvFinishedResponse:
        request_id = request.request_id
        pending = self._open.get(request_id)
        if pending is not None and pending.task is not None and pending.reply.done():
            resolve(pending.finished, None)
            await asyncio.wait([pending.task])
        if request_id not in self._finished:
            raise AbortedError(f"request_id {request_id} has no lease: it lapsed or was withdrawn")
        return pb.MarkRecvFinishedResponse()

    def _begin(self, request: pb.RecvTensorRequest) -> _Request:
        loop = asyncio.get_running_loop()
        pending = _Request(parse_request(request), loop.create_future(), loop.create_future())
        pending.task = self._exchange.endpoint.tasks.spawn(self._run(request, pending))
        if request.request_id:
            self._open[request.request_id] = pending
        return pending

    async def _run(self, request: pb.RecvTensorRequest, pending: _Request) -> None:
        request_id = request.request_id

        async def use(delivery: Delivery) -> None:
            async with AsyncExitStack() as stack:
                payload = await stack.enter_async_context(self._exchange.hold(delivery))
                manifest = tensor_pb2.Manifest.FromString(payload.manifest)
                if manifest.expired:
                    await delivery.consume()
                    raise NotFoundError("the value expired: its ttl ran out before this call")
                reply = _describe(payload, manifest)
                if request.HasField("transport_options"):
                    await self._offer(stack, request.transport_options, payload, reply)
                else:
                    await self._embed(payload, reply)
                await delivery.claim()
                reply.require_ack = bool(request_id)
                resolve(pending.reply, reply)
                lost: asyncio.Future[None] = asyncio.get_running_loop().create_future()
                delivery.on_lost(lambda _: resolve(lost, None))
                ends = [pending.finished, lost]
                await asyncio.wait(ends, timeout=LEASE_SECONDS, return_when="FIRST_COMPLETED")
                if pending.finished.done() and not lost.done():
                    await delivery.consume()
                    self._remember(request_id)

        try:
            await self._exchange.receive(*parse_request(request), use)
        except Exception as error:
            reject(pending.reply, error)
            raise
        finally:
            if self._open.get(request_id) is pending:
                del self._open[request_id]

    def _remember(self, request_id: int) -> None:
        if request_id:
            self._finished[request_id] = None
        if len(self._finished) > MAX_FINISHED:
            self._finished.popitem(last=False)

    async def _offer(
        self, stack: AsyncExitStack, options: Packed, payload: Payload, reply: pb.RecvTensorResponse
    ) -> None:
        """The other transports need a stream to set up."""
        endpoint = self._exchange.endpoint
        if "tcp" not in endpoint.transports:
            raise FailedPreconditionError(f"tcp is unavailable: {endpoint.unavailable['tcp']}")
        manager = endpoint.transports["tcp"].manager(_DoorLine())
        stack.push_async_callback(manager.stop)
        try:
            reply.transport_answer.CopyFrom(pack(await manager.answer(options)))
            regions = [region for region in payload.regions if region.nbytes]
            if any(region.gpu is not None for region in regions):  # it cannot ask for windows
                on_gpu, regions = (
                    regions,
                    await endpoint.space.allocate([r.nbytes for r in regions]),
                )
                await endpoint.space.copy(on_gpu, regions)
            offer = manager.transport_options_from_tensor(regions)
            reply.transport_options.CopyFrom(pack(await stack.enter_async_context(offer)))
        except TransportError as error:
            raise InvalidArgumentError(f"transport_options cannot be used: {error}") from error
        reply.transport = "tcp"

    async def _embed(self, payload: Payload, reply: pb.RecvTensorResponse) -> None:
        if (nbytes := sum(reply.sizes)) > MAX_REPLY_BYTES:
            raise ResourceExhaustedError(
                f"{format_size(nbytes)} is too much for a reply: ask with a TcpDial"
            )
        content = np.empty(nbytes, np.uint8)
        targets = carve(region_of(content), reply.sizes)
        await self._exchange.endpoint.space.copy(payload.regions, targets)
        reply.claimed = True
        if reply.HasField("tensor"):
            reply.tensor.tensor_content = content.tobytes()
        else:
            reply.transport = "grpc"
            reply.transport_options.Pack(GrpcOptions(content=content.tobytes()))


def _describe(payload: Payload, manifest: tensor_pb2.Manifest) -> pb.RecvTensorResponse:
    """The outline, with TensorFlow's fields too if the value is a tensor that it would know."""
    reply, root = outline(payload), manifest.nodes[0]
    if root.HasField("dead"):
        reply.is_dead, reply.tensor.dtype = True, tensor_pb2.DT_FLOAT32
        reply.tensor.tensor_shape.dim.add(size=0)
    elif root.HasField("part") and (spec := manifest.parts[0]).dtype:
        name = "DT_STRING" if is_string(dtype_named(spec.dtype)) else f"DT_{spec.dtype.upper()}"
        if name in tensor_pb2.DataType.DESCRIPTOR.values_by_name:
            reply.tensor.CopyFrom(tensor_pb2.TensorProto(dtype=name))
            for size in spec.shape:
                reply.tensor.tensor_shape.dim.add(size=size)
    return reply
