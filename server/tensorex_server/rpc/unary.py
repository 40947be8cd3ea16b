"""Unary RecvTensor: the same request as a session's, for other languages and tools."""

from __future__ import annotations

import asyncio
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from google.protobuf.any_pb2 import Any as Packed
from google.protobuf.message import Message
from grpc import StatusCode

from tensorex.concurrency import Scope, reject, resolve
from tensorex.errors import (
    AbortedError,
    FailedPreconditionError,
    InvalidArgumentError,
    LeaseLostError,
    ResourceExhaustedError,
    TransportError,
)
from tensorex.keys import Key, Step, queue_of
from tensorex.memory.regions import are_plain
from tensorex.quantities import GIB, format_size
from tensorex.transfer.leases import Doubt, Lease, lasting_doubt
from tensorex.transfer.offers import embed, gather, reply_without_bytes
from tensorex.transfer.requests import ONCE, RETURNS, Listener, Request
from tensorex.transports import UNARY_TRANSPORT
from tensorex.transports.base import pack
from tensorex.transports.wire import Wire
from tensorex.v1 import tensor_pb2
from tensorex.v1 import worker_pb2 as pb
from tensorex.values.payloads import Payload
from tensorex.values.trees import NOTHING, SINGLE
from tensorex_server.exchange.core import Exchange
from tensorex_server.rpc.handlers import parse_key

LEASE_SECONDS = 60.0  # a unary caller has no connection for its lease to end with
MAX_REPLY_BYTES = GIB
MAX_FINISHED = 65_536

Method: TypeAlias = tuple[Callable[[Any], Awaitable[Message]], type[Message]]  # and its request


class _NoControlChannel:
    """A unary caller reads, and can be asked nothing."""

    dialed_ip, dialed_name, is_first_release = None, "", True

    async def ask(self, question: Message) -> Packed:
        raise TransportError("a unary caller cannot be asked")

    def tell(self, message: Message) -> None:
        raise TransportError("a unary caller cannot be told")

    tell_by_grpc = tell

    async def ping(self) -> None:
        raise TransportError("a unary caller cannot be asked")

    def accept_wire(self, wire: Wire) -> None:
        wire.close()


@dataclass(eq=False)
class _Call(Listener):
    """One request_id, however many times it is retried."""

    request: pb.RecvTensorRequest
    key: Key
    step: Step
    reply: asyncio.Future[pb.RecvTensorResponse] = field(default_factory=asyncio.Future)
    finished: asyncio.Future[None] = field(default_factory=asyncio.Future)
    task: asyncio.Task[None] = field(init=False)
    callers: int = 0
    scope: Scope | None = None  # around the serving of its lease

    def on_lost(self, lease: Lease, was_forwarded: bool) -> Doubt:
        if self.scope is not None and lease.error is not None:
            self.scope.fail(lease.error)
        return lasting_doubt() if was_forwarded else None


class UnaryHandlers:
    malformed = StatusCode.INVALID_ARGUMENT  # for a request that does not parse

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._open: dict[int, _Call] = {}
        self._finished: OrderedDict[int, None] = OrderedDict()

    def methods(self) -> dict[str, Method]:
        return {
            "RecvTensor": (self.recv_tensor, pb.RecvTensorRequest),
            "MarkRecvFinished": (self.mark_finished, pb.MarkRecvFinishedRequest),
        }

    async def recv_tensor(self, request: pb.RecvTensorRequest) -> pb.RecvTensorResponse:
        key, step = parse_key(request)
        request_id = request.request_id
        if key.src.worker != self._exchange.name:
            raise InvalidArgumentError(f"the key's source is not {self._exchange.name}")
        if request.HasField("transport_options") and not request_id:
            raise InvalidArgumentError("transport_options need a request_id to acknowledge")
        pending = self._open.get(request_id)
        if request_id in self._finished or (pending and (pending.key, pending.step) != (key, step)):
            raise AbortedError(f"request_id {request_id} was already used")
        if pending is None:
            pending = _Call(request, key, step)
            pending.task = self._exchange.endpoint.tasks.spawn(self._run(pending))
            if request_id:
                self._open[request_id] = pending
        pending.callers += 1
        try:
            return await asyncio.shield(pending.reply)
        finally:
            pending.callers -= 1
            if not pending.callers and not pending.reply.done():
                self._open.pop(request_id, None)
                pending.task.cancel()
            elif not request_id:
                resolve(pending.finished, None)

    async def mark_finished(
        self, request: pb.MarkRecvFinishedRequest
    ) -> pb.MarkRecvFinishedResponse:
        request_id = request.request_id
        pending = self._open.get(request_id)
        if pending is not None and pending.reply.done():
            resolve(pending.finished, None)
            await asyncio.wait([pending.task])
        if request_id not in self._finished:
            raise AbortedError(f"request_id {request_id} has no lease: it lapsed or was withdrawn")
        return pb.MarkRecvFinishedResponse()

    async def _run(self, pending: _Call) -> None:
        key, request_id = pending.key, pending.request.request_id
        try:
            receiving = self._exchange.request(key, queue_of(key, pending.step), ONCE)
            receiving.listener = pending
            receiving.start()
            try:
                await self._answer(receiving, pending)
            finally:
                receiving.close(RETURNS)
        except Exception as error:
            reject(pending.reply, error)
            raise
        finally:
            if self._open.get(request_id) is pending:
                del self._open[request_id]

    async def _answer(self, receiving: Request, pending: _Call) -> None:
        while not pending.reply.done():
            lease = await receiving.next_lease()
            with suppress(LeaseLostError), Scope() as pending.scope:
                if await self._serve(lease, pending):
                    receiving.consume(lease)
                    self._remember(pending.request.request_id)

    async def _serve(self, lease: Lease, pending: _Call) -> bool:
        """Reply, and say whether the caller then finished in time."""
        payload = lease.payload
        assert payload is not None
        if payload.error is not None:
            reject(pending.reply, payload.error)
            return True
        await lease.claim()
        async with AsyncExitStack() as stack:
            reply = await self._reply(stack, pending.request, payload)
            lease.forward(adopted=False)
            reply.require_ack = bool(pending.request.request_id)
            resolve(pending.reply, reply)
            return await self._is_received(pending.finished)

    async def _reply(
        self, stack: AsyncExitStack, request: pb.RecvTensorRequest, payload: Payload
    ) -> pb.RecvTensorResponse:
        reply = describe(payload, reply_without_bytes(payload))
        reply.manifest = payload.descriptor.manifest
        reply.sizes.extend(payload.descriptor.sizes)
        if request.HasField("transport_options"):
            await self._offer(stack, request.transport_options, payload, reply)
        else:
            await self._embed(payload, reply)
        return reply

    async def _is_received(self, finished: asyncio.Future[None]) -> bool:
        await asyncio.wait([finished], timeout=LEASE_SECONDS)
        return finished.done()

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
        if UNARY_TRANSPORT not in endpoint.transports:
            why = endpoint.unavailable[UNARY_TRANSPORT]
            raise FailedPreconditionError(f"{UNARY_TRANSPORT} is unavailable: {why}")
        manager = endpoint.transports[UNARY_TRANSPORT].manager(_NoControlChannel())
        stack.push_async_callback(manager.stop)
        try:
            reply.transport_answer.CopyFrom(pack(await manager.answer(options)))
            regions = [region for region in payload.regions if region.nbytes]
            if not are_plain(regions):  # it cannot ask for windows
                sources = regions
                regions = await endpoint.allocator.allocate([r.nbytes for r in sources])
                await endpoint.allocator.copy(sources, regions)
            offer = manager.transport_options_from_tensor(regions)
            reply.transport_options.CopyFrom(pack(await stack.enter_async_context(offer)))
        except TransportError as error:
            raise InvalidArgumentError(f"transport_options cannot be used: {error}") from error
        reply.transport = UNARY_TRANSPORT

    async def _content(self, payload: Payload, remedy: str) -> bytes:
        if (nbytes := payload.descriptor.nbytes) > MAX_REPLY_BYTES:
            raise ResourceExhaustedError(f"{format_size(nbytes)} is too much for a reply: {remedy}")
        return await gather(payload, self._exchange.endpoint.allocator)

    async def _embed(self, payload: Payload, reply: pb.RecvTensorResponse) -> None:
        content = await self._content(payload, "ask with a TcpDial")
        if reply.HasField("tensor"):
            reply.claimed, reply.tensor.tensor_content = True, content
        else:
            embed(reply, content)


def describe(payload: Payload, reply: pb.RecvTensorResponse) -> pb.RecvTensorResponse:
    """Set TensorFlow's fields. It has a `tensor` if the value is one that TensorFlow would know."""
    descriptor, reply.send_start_micros = payload.descriptor, time.time_ns() // 1000
    if descriptor.parsed.nodes == (NOTHING,):
        reply.is_dead, reply.tensor.dtype = True, tensor_pb2.DT_FLOAT32
        reply.tensor.tensor_shape.dim.add(size=0)
    elif (
        descriptor.parsed.nodes == SINGLE and (spec := descriptor.parsed.specs[0]).dtype is not None
    ):
        name = f"DT_{spec.dtype_name.upper()}" if spec.is_raw else "DT_STRING"
        if name in tensor_pb2.DataType.DESCRIPTOR.values_by_name:
            reply.tensor.CopyFrom(tensor_pb2.TensorProto(dtype=name))
            for size in spec.shape:
                reply.tensor.tensor_shape.dim.add(size=size)
    return reply
