"""The unary RPCs, as TensorFlow's workers expect to find them."""

from __future__ import annotations

import asyncio
from contextlib import AsyncExitStack, suppress

from grpc import StatusCode

from tensorex.errors import AbortedError, InvalidArgumentError
from tensorex.keys import Key
from tensorex.names import DeviceName
from tensorex.quoting import quoted
from tensorex.v1 import worker_pb2 as pb
from tensorex.v1.tensorflow_pb2 import CleanupGraphRequest, DeviceAttributes, GetStatusResponse
from tensorex.values.payloads import Payload
from tensorex_server.rpc.unary import Method, UnaryHandlers, describe
from tensorex_server.tensorflow.tensors import check_is_text, text_as_tensor

ACKNOWLEDGE_SECONDS = 5.0


class TensorFlowHandlers(UnaryHandlers):
    malformed = StatusCode.INTERNAL

    def methods(self) -> dict[str, Method]:
        return super().methods() | {
            "CleanupGraph": (self._cleanup_graph, CleanupGraphRequest),
            "GetStatus": (self._get_status, pb.Nothing),
            "CreateWorkerSession": (self._do_nothing, pb.Nothing),
            "DeleteWorkerSession": (self._do_nothing, pb.Nothing),
        }

    async def recv_tensor(self, request: pb.RecvTensorRequest) -> pb.RecvTensorResponse:
        text, device = request.rendezvous_key, DeviceName(self._exchange.name)
        if Key.parse(text).src != device:
            raise InvalidArgumentError(f"the key's source is not {device}")
        if not all(name.startswith("/") for name in text.split(";")[:3:2]):
            raise InvalidArgumentError(f"{quoted(text)} is not a key: it needs full device names")
        request.ClearField("transport_options")  # no transport of TensorFlow's is served
        return await super().recv_tensor(request)

    async def mark_finished(
        self, request: pb.MarkRecvFinishedRequest
    ) -> pb.MarkRecvFinishedResponse:
        """TensorFlow answers OK for any request_id."""
        with suppress(AbortedError):
            await super().mark_finished(request)
        return pb.MarkRecvFinishedResponse()

    async def _reply(
        self, stack: AsyncExitStack, request: pb.RecvTensorRequest, payload: Payload
    ) -> pb.RecvTensorResponse:
        """With no field of ours, which would put TensorFlow on its slow parser."""
        reply = describe(payload, pb.RecvTensorResponse())
        if not reply.HasField("tensor"):
            check_is_text(payload)
        content = await self._content(payload, "send the tensor in parts")
        if reply.HasField("tensor"):
            reply.tensor.tensor_content = content
        else:
            reply.tensor.CopyFrom(text_as_tensor(payload, content))
        return reply

    async def _is_received(self, finished: asyncio.Future[None]) -> bool:
        """TensorFlow uses a value whether or not its ack arrives, and never repeats
        one. So silence counts too: to offer the value again could deliver it twice."""
        await asyncio.wait([finished], timeout=ACKNOWLEDGE_SECONDS)
        return True

    async def _cleanup_graph(self, request: CleanupGraphRequest) -> pb.Nothing:
        self._exchange.cleanup(request.step_id)
        return pb.Nothing()

    async def _get_status(self, _: pb.Nothing) -> GetStatusResponse:
        device = DeviceAttributes(
            name=str(DeviceName(self._exchange.name)),
            device_type="CPU",
            incarnation=self._exchange.endpoint.incarnation,
        )
        return GetStatusResponse(device_attributes=[device])

    async def _do_nothing(self, _: pb.Nothing) -> pb.Nothing:
        return pb.Nothing()
