"""What the usual tools see of a worker: gRPC health and reflection, metrics and logs."""

import asyncio

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub

import tensorex as tx
from tensorex.limits import MAX_HEALTH_WATCHES
from tensorex_client.tokens import authorization
from tests.harness import ROOT, Program, eventually, workers

pytestmark = pytest.mark.anyio
TOKEN = "a-token-for-these-tests"
WITH_TOKEN = [authorization(TOKEN)]
SERVING, NOT_SERVING = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING


@pytest.fixture
async def worker():
    async with workers("a", token=TOKEN) as (a,):
        yield a


@pytest.fixture
async def channel(worker):
    async with grpc.aio.insecure_channel(worker.address) as opened:
        yield opened


async def code_of(call):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await call
    return caught.value.code()


@pytest.mark.parametrize("metadata", [None, WITH_TOKEN])
async def test_health_is_served_with_or_without_the_token(channel, metadata):
    for service in ("", "tensorex.v1.Worker") * 20:
        request = HealthCheckRequest(service=service)
        assert (await HealthStub(channel).Check(request, metadata=metadata)).status == SERVING


async def test_health_knows_no_other_service(channel):
    health, request = HealthStub(channel), HealthCheckRequest(service="other")
    assert await code_of(health.Check(request, metadata=WITH_TOKEN)) == grpc.StatusCode.NOT_FOUND
    watched = await health.Watch(request, metadata=WITH_TOKEN).read()
    assert watched.status == HealthCheckResponse.SERVICE_UNKNOWN


async def test_a_strangers_health_request_is_not_read(channel):
    check = channel.unary_unary(
        "/grpc.health.v1.Health/Check", response_deserializer=HealthCheckResponse.FromString
    )
    malformed = b"\xff" * 100
    assert (await check(malformed)).status == SERVING
    assert await code_of(check(malformed, metadata=WITH_TOKEN)) == grpc.StatusCode.INVALID_ARGUMENT


async def test_a_flushing_worker_is_not_serving_and_its_watches_end():
    async with (
        tx.Worker("a", linger=60) as a,
        tx.Worker("b", peers={"a": a.address}) as b,
        grpc.aio.insecure_channel(a.address) as channel,
    ):
        health = HealthStub(channel)
        watch = health.Watch(HealthCheckRequest())
        assert (await watch.read()).status == SERVING
        await a.send("x", 1, to="b")
        closing = asyncio.create_task(a.close())
        assert (await watch.read()).status == NOT_SERVING
        assert await watch.code() == grpc.StatusCode.OK
        assert (await health.Check(HealthCheckRequest())).status == NOT_SERVING
        assert [each.status async for each in health.Watch(HealthCheckRequest())] == [NOT_SERVING]
        assert await b.recv("x", src="a") == 1
        await closing


async def test_strangers_hold_only_so_many_watches(channel):
    health, request = HealthStub(channel), HealthCheckRequest()
    watches = [health.Watch(request) for _ in range(MAX_HEALTH_WATCHES)]
    for watch in watches:
        assert (await watch.read()).status == SERVING
    assert await health.Watch(request).code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert (await health.Check(request)).status == SERVING
    assert (await health.Watch(request, metadata=WITH_TOKEN).read()).status == SERVING
    for watch in watches:
        watch.cancel()

    async def is_admitted():
        try:
            return await health.Watch(request).read()
        except grpc.aio.AioRpcError:
            return False

    await eventually(is_admitted)


async def reflect(channel, metadata=WITH_TOKEN, **question):
    call = ServerReflectionStub(channel).ServerReflectionInfo(
        iter([ServerReflectionRequest(**question)]), metadata=metadata
    )
    return await call.read()


async def test_reflection_shows_the_published_protos_and_no_others(channel):
    listed = (await reflect(channel, list_services="")).list_services_response.service
    assert [each.name for each in listed] == [
        "grpc.health.v1.Health",
        "grpc.reflection.v1alpha.ServerReflection",
        "tensorex.v1.Worker",
    ]
    for path in (ROOT / "proto").rglob("*.proto"):
        name = str(path.relative_to(ROOT / "proto"))
        files = (await reflect(channel, file_by_filename=name)).file_descriptor_response
        assert FileDescriptorProto.FromString(files.file_descriptor_proto[0]).name == name
    loaded_here = FileDescriptorProto.DESCRIPTOR.full_name
    assert (await reflect(channel, file_containing_symbol=loaded_here)).HasField("error_response")


async def test_reflection_needs_the_token(channel):
    call = ServerReflectionStub(channel).ServerReflectionInfo()
    assert await call.code() == grpc.StatusCode.UNAUTHENTICATED


async def test_a_worker_runs_without_these_libraries():
    source = """
        sys.modules.update(grpc_health=None, grpc_reflection=None, prometheus_client=None)
        with tx.blocking.Worker("a") as a:
            a.send("x", 7, to="a")
            print(a.recv("x", src="a"))
    """
    with Program(source) as program:
        assert await program.line() == "7"
        await program.succeeds()
