"""gRPC's standard reflection service, for tools such as grpcurl."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from functools import cache
from typing import Any

import grpc
from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha import reflection, reflection_pb2

from tensorex.v1 import cuda_ipc_pb2, rdma_pb2, tensorflow_pb2, transport_pb2, worker_pb2
from tensorex_server.rpc.health import HEALTH, Context

REFLECTION = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]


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


def reflection_handler(
    authenticate: Callable[[Context], Awaitable[None]],
) -> grpc.GenericRpcHandler:
    """It needs the token, as it cannot answer without reading what the caller sends."""

    async def answer(requests: object, context: Context) -> AsyncIterator[object]:
        await authenticate(context)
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
