"""The faults of similar systems that no other test looks for. docs/testing.md lists them all."""

import asyncio
import re
import struct
from pathlib import Path

import grpc
import pytest

import tensorex as tx
from tensorex.net.dialing import SERVICE
from tensorex.transports.base import pack, unpack
from tensorex.v1 import worker_pb2 as pb
from tensorex.v1.transport_pb2 import TcpDial, TcpOptions
from tests import raw
from tests.harness import ROOT, Program, assert_same, free_address, noise, workers
from tests.proxy import Proxy

pytestmark = pytest.mark.anyio


async def test_shared_memory_is_not_in_dev_shm():
    async with workers("a", "b", transports=["shm"]) as (a, b):
        await a.send("x", noise(80 << 20), to="b")
        address = (result := await b.recv("x", src="a")).ctypes.data
        maps = re.findall(r"^(\w+)-(\w+) .* (/\S+)", Path("/proc/self/maps").read_text(), re.M)
        (home,) = [name for low, high, name in maps if int(low, 16) <= address < int(high, 16)]
        assert home.startswith("/memfd:") and result.nbytes == 80 << 20


async def test_transfers_share_a_few_kept_connections():
    listen, port = free_address(), free_address().rpartition(":")[2]
    settings = {"transports": ["tcp"], "advertise": free_address()}
    async with (
        Proxy(listen, "127.0.0.2:0") as control,
        Proxy(f"127.0.0.1:{port}", f"127.0.0.2:{port}") as data,
        tx.Worker("a", listen=listen, data_port=port, **settings) as a,
        tx.Worker("b", peers={"a": control.address}, **settings) as b,
    ):
        for _ in range(30):
            await asyncio.gather(a.send("x", noise(), to="b"), b.recv("x", src="a"))
        assert control.connections == 1
        assert 1 <= data.connections <= 2  # a lane and a wire


async def test_blocking_nodes_on_many_threads_share_one_loop():
    source = """
        from concurrent.futures import ThreadPoolExecutor
        def work(name):
            with tx.blocking.Worker(name) as worker, tx.blocking.connect(worker.address) as client:
                for index in range(30):
                    client.send("x", index, to=name)
                    assert worker.recv("x", src=name) == index
                return worker._inner._runner.loop, client._inner._runner.loop
        with ThreadPoolExecutor() as threads:
            print(len({loop for loops in threads.map(work, "abcd") for loop in loops}))
    """
    with Program(source) as program:
        assert await program.line() == "1"
        await program.succeeds()
        assert program.stderr == ""


async def test_no_task_of_a_served_call_outlives_the_worker():
    before = asyncio.all_tasks()
    async with (
        tx.Worker("a", insecure=True) as worker,
        grpc.aio.insecure_channel(worker.address) as channel,
    ):
        calls = [channel.stream_stream(f"/{SERVICE}/Exchange")() for _ in range(200)]
        for call in calls:
            await call.initial_metadata()
        await worker.close()
        left = {task.get_coro().__qualname__ for task in asyncio.all_tasks() - before}
        for call in calls:
            await call.code()
    assert left <= {"_AioCall._handle_status_once_received"}  # the calling end's, not the worker's


@pytest.mark.parametrize(("ticket", "beyond"), [(1, 0), (0, 1)], ids=["ticket", "range"])
async def test_a_reader_gets_no_byte_outside_its_lease(ticket, beyond):
    async with (
        workers("a", insecure=True) as (a,),
        grpc.aio.insecure_channel(a.address) as channel,
    ):
        await a.send("x", value := noise(), to="b")
        options = pack(TcpDial(secret=bytes(16)))
        request = pb.RecvTensorRequest(
            rendezvous_key=raw.key("a", "b"), step={}, request_id=1, transport_options=options
        )
        call = channel.unary_unary(f"/{SERVICE}/RecvTensor")
        reply = pb.RecvTensorResponse.FromString(await call(request.SerializeToString()))
        port = unpack(reply.transport_answer, TcpDial).port
        own = unpack(reply.transport_options, TcpOptions).ticket
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(bytes(16) + struct.pack("<3Q", own, 0, 8))
        assert_same(await reader.readexactly(8), value[:8].tobytes())
        writer.write(struct.pack("<3Q", own ^ ticket, 0, value.nbytes + beyond))
        assert await reader.read() == b""
        writer.close()
        await a.cleanup(None)


@pytest.mark.parametrize("page", ["guarantees.md", "security.md", "testing.md"])
def test_the_tests_that_the_docs_name_exist(page):
    text = (ROOT / "docs" / page).read_text()
    links = re.findall(r"\[([^\]]+)\]\(\.\./(tests/[^)]+)\)", text)
    assert links
    for name, path in links:
        assert (ROOT / path).exists()
        if name.startswith("test_"):
            assert f"def {name}(" in (ROOT / path).read_text(), name
