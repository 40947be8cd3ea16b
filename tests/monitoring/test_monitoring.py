"""What the usual tools see of a worker: gRPC health and reflection, metrics and logs."""

import asyncio
import json
import logging
import signal
import socket
from datetime import UTC, datetime

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub
from prometheus_client.parser import text_string_to_metric_families

import tensorex as tx
from tensorex.limits import MAX_HEALTH_WATCHES, MAX_SCRAPE_REQUEST_BYTES, MAX_SCRAPES
from tensorex.net.tokens import authorization
from tensorex.protocol.table import Table
from tensorex.transports import TRANSPORTS
from tensorex_server.monitoring.logs import _Json, _Text
from tests.harness import (
    BULK,
    ROOT,
    Daemon,
    Process,
    Program,
    eventually,
    free_address,
    noise,
    until_stat,
    workers,
)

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


async def connect(address):
    return await asyncio.open_connection(*address.split(":"))


async def http(address, request=b"GET /metrics HTTP/1.1\r\nHost: here\r\n\r\n"):
    reader, writer = await connect(address)
    writer.write(request)
    head, _, body = (await reader.read()).decode().partition("\r\n\r\n")
    writer.close()
    return int(head.split()[1]), body


async def scrape(address):
    """Each sample's value, under its name and its labels' values."""
    status, body = await http(address)
    assert status == 200
    return {
        " ".join([sample.name.removeprefix("tensorex_"), *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(body)
        for sample in family.samples
    }


async def test_the_metrics_of_two_workers_in_one_process_agree_with_their_stats(monkeypatch):
    at_a, at_b = free_address(), free_address()
    options = {"linger": 0, "transports": ["tcp"], "memory": "64MiB", "device_memory": "1MiB"}
    async with (
        tx.Worker("a", metrics=at_a, **options) as a,
        tx.Worker("b", metrics=at_b, peers={"a": a.address}, **options) as b,
    ):
        idle = await scrape(at_a)
        assert idle["values"] == idle["oldest_value_age_seconds"] == 0
        assert idle["waiters"] == idle["oldest_waiter_age_seconds"] == 0
        await a.send("secret.moved", noise(), to="b")
        await b.recv("secret.moved", src="a")
        await a.send("secret.expired", 1, to="b", ttl=0.01)
        await until_stat(a, "values", ())
        await a.send("secret.old", noise(), to="b")
        waiting = asyncio.create_task(b.recv("secret.awaited", src="a"))
        await until_stat(a, "waiters", 1)
        await asyncio.sleep(0.05)
        await a.send("secret.new", noise(1000), to=["b", "c"])
        await a.publish("secret.weights", noise(1000), version=1)

        before = await a.stats()
        with monkeypatch.context() as patch:
            patch.delattr(Table, "__iter__")  # a scrape must not walk the values
            of_a, of_b = await scrape(at_a), await scrape(at_b)
        after = await a.stats()
        waiting.cancel()

    assert of_a["worker_info a"] == 1
    assert of_b["worker_info b"] == 1
    assert of_a["sent_bytes_total"] == of_b["received_bytes_total tcp"] == BULK
    assert of_b["sent_bytes_total"] == of_a["received_bytes_total tcp"] == 0
    assert of_a["buffered_bytes host"] == after.buffered_bytes == BULK + 2000
    assert (of_a["buffer_limit_bytes host"], of_a["buffer_limit_bytes device"]) == (2**26, 2**20)
    assert of_a["pool_bytes host"] == after.pool_bytes > 0
    assert (of_a["values"], of_a["versions"], of_a["waiters"], of_a["leases"]) == (3, 1, 1, 0)
    assert before.values[0].age < of_a["oldest_value_age_seconds"] < after.values[0].age
    assert before.waiting[0].age < of_a["oldest_waiter_age_seconds"] < after.waiting[0].age
    assert of_a["peers_connected"] == of_b["peers_connected"] == of_b["peers"] == 1
    assert (of_b["transport_available tcp"], of_b["transport_available shm"]) == (1, 0)
    assert (of_b["transport_refused_peers tcp"], of_b["transport_refused_peers shm"]) == (0, 1)
    assert of_a["process_resident_memory_bytes"] > BULK
    assert of_a.keys() == idle.keys()  # no use of a worker adds a series
    assert sum(name.startswith("received_bytes") for name in of_b) == len(TRANSPORTS)
    with pytest.raises(ConnectionRefusedError):
        await connect(at_a)


async def test_a_metrics_port_that_is_in_use_is_a_clear_error():
    listen = free_address()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(
            tx.FailedPreconditionError, match=f"`metrics` on {address}: Address already in use$"
        ):
            await tx.Worker("a", listen=listen, metrics=address)
    async with tx.Worker("a", listen=listen, metrics=address):
        assert (await http(address))[0] == 200


async def test_bad_requests_and_idle_connections_do_not_keep_a_scraper_out():
    address = free_address()
    async with tx.Worker("a", metrics=address):
        assert (await http(address, b"GET /other HTTP/1.1\r\n\r\n"))[0] == 404
        assert (await http(address, b"\xff\x00\r\n\r\n"))[0] == 404
        assert (await http(address, b"x" * (MAX_SCRAPE_REQUEST_BYTES + 1)))[0] == 431
        idle = [await connect(address) for _ in range(MAX_SCRAPES)]
        assert (await http(address))[0] == 200
        await eventually(idle[0][0].at_eof)
        assert not idle[-1][0].at_eof()
    for reader, writer in idle:
        assert await reader.read() == b""
        writer.close()


async def test_a_forked_child_does_not_hold_the_metrics_port():
    source = """
        from urllib.request import ProxyHandler, build_opener

        with tx.blocking.Worker("a", metrics=argv[0]):
            if (child := os.fork()) == 0:
                sys.exit(0)
            assert os.waitpid(child, 0)[1] == 0
            print(build_opener(ProxyHandler({})).open(f"http://{argv[0]}/metrics").status)
            forked, ended = os.pipe(), os.pipe()
            if os.fork() == 0:
                os.close(ended[1])
                os.write(forked[1], b"!")
                os.read(ended[0], 1)
                os._exit(0)
            os.read(forked[0], 1)
        with tx.blocking.Worker("a", metrics=argv[0]):
            print("bound again")
    """
    with Program(source, free_address()) as program:
        assert [await program.line(), await program.line()] == ["200", "bound again"]
        await program.succeeds()


async def test_a_daemon_logs_json_and_serves_metrics_as_its_file_says(tmp_path):
    address, config = free_address(), tmp_path / "worker.toml"
    config.write_text(f'metrics = "{address}"\nlog_format = "json"\nlog_level = "error"\n')
    began = datetime.now(UTC)
    with Daemon("a", config=config, linger=0, env={"TENSOREX_LOG_LEVEL": "WARNING"}) as daemon:
        async with tx.connect(daemon.address) as client:
            await client.send("x", noise(1000), to="b")
        assert (await scrape(address))["values"] == 1
        with Process(*Daemon.COMMAND, "serve", "b", f"--config={config}") as second:
            assert await asyncio.to_thread(second.wait) == 1
            failure = json.loads(second.stderr)
        assert failure["level"] == "CRITICAL"
        assert "cannot serve `metrics`" in failure["message"]
        daemon.signal(signal.SIGTERM)
        await daemon.succeeds()
        (line,) = map(json.loads, daemon.stderr.splitlines())
    assert began < datetime.fromisoformat(line.pop("time")) < datetime.now(UTC)
    assert line.pop("message").startswith("dropping 'x' for b")
    assert line == {"level": "WARNING", "logger": "tensorex", "worker": "a"}


def test_users_text_stays_on_its_line_in_either_format():
    text = "x\nERROR forged\r\x1b[2J\x9b\u2028"
    error = ValueError(text)
    record = logging.makeLogRecord(
        {"msg": "%s", "args": (text,), "exc_info": (ValueError, error, None)}
    )
    as_text, as_json = _Text().format(record), _Json("a").format(record)
    assert as_text.isprintable() and as_json.isprintable()
    assert as_text.count(r"x\nERROR forged\r\x1b[2J\x9b\u2028") == 2
    assert json.loads(as_json)["message"] == text
    assert json.loads(as_json)["exception"] == f"ValueError: {text}"


@pytest.mark.parametrize("name", ["metrics", "log_format", "log_level"])
def test_a_bad_setting_is_named(name, monkeypatch):
    monkeypatch.setenv(f"TENSOREX_{name.upper()}", "loud")
    with pytest.raises(tx.InvalidArgumentError, match=f"TENSOREX_{name.upper()} must be .*'loud'"):
        tx.Worker("a")
