"""gRPC's standard services: health, and reflection for tools such as grpcurl."""

from __future__ import annotations

from collections.abc import AsyncIterator
from functools import cache
from typing import Any

import grpc
from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1.health_pb2 import DESCRIPTOR, HealthCheckRequest, HealthCheckResponse
from grpc_reflection.v1alpha import reflection, reflection_pb2

from tensorex.limits import MAX_HEALTH_WATCHES
from tensorex.net.dialing import SERVICE
from tensorex.v1 import cuda_ipc_pb2, rdma_pb2, tensorflow_pb2, transport_pb2, worker_pb2
from tensorex_server.rpc.admission import Admission, Context

HEALTH = DESCRIPTOR.services_by_name["Health"]
REFLECTION = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]


class Health:
    """It needs no token.

    gRPC has one limit on a message's size for a whole server, and here it is large. So a tokenless
    request is never read: whatever service it names, the answer is the worker's own state.
    """

    def __init__(self, admission: Admission) -> None:
        self._admission, self._closing = admission, admission.sessions.closing
        self._watches = 0
        serialize = HealthCheckResponse.SerializeToString
        methods: dict[str, Any] = {
            "Check": grpc.stream_unary_rpc_method_handler(self._check, None, serialize),
            "Watch": grpc.stream_stream_rpc_method_handler(self._watch, None, serialize),
        }
        self.handler = grpc.method_handlers_generic_handler(HEALTH.full_name, methods)

    async def _names_another_service(self, context: Context) -> bool:
        if self._admission.fault_in_token(context):
            return False
        return (await self._admission.read(context, HealthCheckRequest)).service not in (
            "",
            SERVICE,
        )

    def _state(self) -> HealthCheckResponse:
        return HealthCheckResponse(status="NOT_SERVING" if self._closing.is_set() else "SERVING")

    async def _check(self, _: object, context: Context) -> HealthCheckResponse:
        if await self._names_another_service(context):
            await context.abort(grpc.StatusCode.NOT_FOUND, f"the only service here is {SERVICE}")
        return self._state()

    async def _watch(self, _: object, context: Context) -> None:
        """It ends with the news of closing, which is final, so that nothing waits for it."""
        if self._watches >= MAX_HEALTH_WATCHES and self._admission.fault_in_token(context):
            await context.abort(
                grpc.StatusCode.RESOURCE_EXHAUSTED, f"{MAX_HEALTH_WATCHES} watches are already open"
            )
        self._watches += 1
        try:
            if await self._names_another_service(context):
                await context.write(HealthCheckResponse(status="SERVICE_UNKNOWN"))
                await self._closing.wait()
                return
            if not self._closing.is_set():
                await context.write(self._state())
                await self._closing.wait()
            await context.write(self._state())
        finally:
            self._watches -= 1


@cache
def _servicer() -> Any:
    """With a pool of its own: the default one also has the protos of the embedding program."""
    pool: Any = DescriptorPool()

    def add(file: FileDescriptor) -> None:
        for dependency in file.dependencies:
            add(dependency)
        pool.AddSerializedFile(file.serialized_pb)

    services: list[Any] = [worker_pb2.DESCRIPTOR.services_by_name["Worker"], HEALTH, REFLECTION]
    for service in services:
        add(service.file)
    for module in (transport_pb2, cuda_ipc_pb2, rdma_pb2):  # these travel packed in an Any
        add(module.DESCRIPTOR)
    add(tensorflow_pb2.DESCRIPTOR)
    return reflection.aio.ReflectionServicer([each.full_name for each in services], pool)


def reflection_handler(admission: Admission) -> grpc.GenericRpcHandler:
    """It needs the token, as it cannot answer without reading what the caller sends."""

    async def answer(requests: object, context: Context) -> AsyncIterator[object]:
        await admission.authenticate(context)
        async for response in _servicer().ServerReflectionInfo(requests, context):
            yield response

    method: Any = grpc.stream_stream_rpc_method_handler(
        answer,
        reflection_pb2.ServerReflectionRequest.FromString,
        reflection_pb2.ServerReflectionResponse.SerializeToString,
    )
    return grpc.method_handlers_generic_handler(
        REFLECTION.full_name, {"ServerReflectionInfo": method}
    )
