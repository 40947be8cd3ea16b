"""Transports are chosen by trying, and a fall back says why."""

import asyncio
import gc
import itertools
import logging
import socket
from contextlib import AsyncExitStack, asynccontextmanager
from unittest.mock import AsyncMock, Mock

import pytest

import tensorex as tx
from tensorex.errors import TransportError
from tensorex.net import managers
from tensorex.transfer import reader
from tensorex.transports.cma import CmaManager
from tensorex.transports.shared_wire import SharedWire
from tensorex.transports.shm import ShmManager
from tensorex.transports.tcp.manager import TcpManager
from tensorex.transports.tcp.wire import TcpWire
from tests.harness import BULK, Program, assert_same, eventually, free_address, noise, workers

pytestmark = pytest.mark.anyio

# An undumpable process can be read only with CAP_SYS_PTRACE, which the reader then gives up.
UNREADABLE = """
    import ctypes
    ctypes.CDLL(None).prctl(4, 0)
    with tx.blocking.Worker("a") as node:
        print(node.address)
        node.send("x", noise(), to="b", mode="lend")
        input()
"""
READER = """
    import ctypes, logging
    ctypes.CDLL(None).capset((ctypes.c_int * 2)(0x20080522, 0), (ctypes.c_int * 6)())
    logging.basicConfig(level=logging.INFO)
    with tx.blocking.Worker("b", peers={"a": argv[0]}, transports=argv[1].split(",")) as node:
        try:
            assert_same(node.recv("x", src="a"), noise())
            print(dict(node.stats().bytes_received), list(node.stats().peers[0].refused))
        except tx.FailedPreconditionError as error:
            print(error)
"""


async def test_a_transport_that_the_kernel_refuses():
    with Program(UNREADABLE) as holder:
        address = await holder.line()
        with Program(READER, address, "cma,tcp") as reader:
            line = await reader.line()
            assert line.startswith(f"{{'tcp': {BULK}}}") and "'cma'" in line
            assert "cannot read from a by cma: process_vm_readv failed" in reader.stderr
    with Program(UNREADABLE) as holder, Program(READER, await holder.line(), "cma") as reader:
        assert "cma: process_vm_readv failed: Operation not permitted" in await reader.line()


async def test_the_default_is_the_path_with_fewest_copies():
    async with workers("a", "b") as (a, b):
        await a.send("x", noise(), to="b")
        await b.recv("x", src="a")
        await asyncio.gather(
            a.send("x", noise(BULK + 1), to="b", mode="lend"), b.recv("x", src="a")
        )
        await a.send("x", noise(8), to="b")
        await b.recv("x", src="a")
        assert (await b.stats()).bytes_received == {"shm": BULK, "cma": BULK + 1, "grpc": 8}


async def test_two_ends_in_one_worker_use_no_transport():
    async with workers("a") as (a,):
        for mode in ("copy", "lend", "give"):
            _, got = await asyncio.gather(
                a.send("x", noise(), to="a", mode=mode), a.recv("x", src="a")
            )
            assert_same(got, noise())
        stats = await a.stats()
        assert (stats.bytes_received, stats.peers) == ({}, ())


async def test_with_no_transport_in_common_only_small_values_pass():
    async with tx.Worker("a", transports=["shm"]) as a:
        await a.send("big", noise(), to="b")
        await a.send("small", noise(8), to="b")
        async with tx.Worker("b", peers={"a": a.address}, transports=["tcp"]) as b:
            with pytest.raises(tx.FailedPreconditionError, match="tcp: at the other end"):
                await b.recv("big", src="a")
            assert "at the other end" in (await b.stats()).peers[0].refused["tcp"]
            assert_same(await b.recv("small", src="a"), noise(8))
        async with tx.Worker("b", peers={"a": a.address}) as b:
            assert_same(await b.recv("big", src="a"), noise())


@pytest.fixture(params=["keyed", "channel", "fetch"])
def way(request):
    return request.param


@asynccontextmanager
async def passing(way, a, b):
    """Gives a function that passes one more value from a to b, and checks it."""
    numbers = itertools.count()
    async with AsyncExitStack() as stack:
        if way == "channel":
            sender = await stack.enter_async_context(a.sender("x", to="b"))
            receiver = await stack.enter_async_context(b.receiver("x", src="a"))

        async def pass_one(nbytes=BULK):
            value = noise(nbytes, number := next(numbers))
            if way == "keyed":
                await a.send("x", value, to="b")
                assert_same(await b.recv("x", src="a"), value)
            elif way == "channel":
                await sender.send(value)
                assert_same(await receiver.recv(), value)
            else:
                await a.publish("x", value, version=number)
                assert_same(await b.fetch("x", src="a", version=number), (number, value))

        yield pass_one
    await a.unpublish("x")
    await a.cleanup(None)


@pytest.mark.parametrize(
    ("first", "manager", "second"),
    [("shm", ShmManager, "cma"), ("cma", CmaManager, "tcp"), ("tcp", TcpManager, "grpc")],
)
async def test_a_transport_that_breaks_is_passed_over_and_used_again_once_mended(
    way, first, manager, second, monkeypatch, caplog
):
    async with workers("a", "b", transports=[first, second]) as (a, b), passing(way, a, b) as one:

        async def carrier():
            before = (await b.stats()).bytes_received
            await one()
            after = (await b.stats()).bytes_received
            (name,) = [name for name in after if after[name] - before[name] >= BULK]
            return name

        async def is_back():
            return await carrier() == first

        assert await carrier() == first
        with monkeypatch.context() as fault:
            tries = AsyncMock(side_effect=TransportError("it broke"))
            fault.setattr(manager, "tensor_from_transport_options", tries)
            fault.setattr(manager, "borrow", tries)
            assert await carrier() == second
            assert (await b.stats()).peers[0].refused[first] == "it broke"
            tries.reset_mock()
            assert (await carrier(), tries.call_count) == (second, 0)
            monkeypatch.setattr(reader, "RETRY_REFUSED_SECONDS", 0)
            while tries.call_count < 2:
                assert await carrier() == second
        await eventually(is_back)
        assert first not in (await b.stats()).peers[0].refused
    warning = ("tensorex", logging.WARNING, f"cannot read from a by {first}: it broke")
    assert caplog.record_tuples.count(warning) == 1


def wire_of(node):
    return next((each.session.reads_by for each in node._backend.sessions.connections), None)


@pytest.mark.parametrize("fails", ["to open", "in use"])
async def test_a_session_whose_wire_keeps_failing_works_on_and_gets_it_back(
    way, fails, monkeypatch
):
    tries = Mock(side_effect=TransportError("it broke"))
    monkeypatch.setattr(managers, "RETRY_REFUSED_SECONDS", 0.1)
    async with workers("a", "b", transports=["tcp"]) as (a, b), AsyncExitStack() as stack:
        with monkeypatch.context() as fault:
            fault.setattr(
                *(TcpManager, "open_wire") if fails == "to open" else (TcpWire, "_read"), tries
            )
            one = await stack.enter_async_context(passing(way, a, b))
            while tries.call_count < 2 * managers.BREAKS:
                await one(16)
            await one()

        async def is_back():
            await one(16)
            return wire_of(a) == wire_of(b) == "tcp"

        await eventually(is_back)
        await one()


async def test_a_wire_that_keeps_breaking_is_passed_over_for_the_next(way, monkeypatch, caplog):
    monkeypatch.setattr(SharedWire, "_read", Mock(side_effect=ConnectionResetError))
    async with workers("a", "b", transports=["shm", "tcp"]) as (a, b), passing(way, a, b) as one:
        while wire_of(b) != "tcp":
            await one(16)
        await one(200_000)
    assert "the shm wire to a keeps breaking, so it is passed over" in caplog.messages


async def test_the_data_port_turns_strangers_away():
    port = int(free_address().rpartition(":")[2])
    async with tx.Worker("a", data_port=port, transports=["tcp"]) as a:
        await a.send("x", noise(), to="a")
        with socket.create_connection(("127.0.0.1", port)):  # says nothing, and is in no one's way
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(bytes(16))
            assert await reader.read() == b""
            writer.close()
            async with tx.connect(a.address) as client:
                assert_same(await client.recv("x", src="a"), noise())


async def test_a_worker_listens_on_loopback_and_advertises_what_it_is_told():
    async with tx.Worker("a") as a, tx.Worker("b", advertise="localhost:0") as b:
        assert a.address.startswith("127.0.0.1:") and b.address.startswith("localhost:")
        await a.add_peer("b", b.address)
        await a.send("x", noise(), to="b")
        assert_same(await b.recv("x", src="a"), noise())


async def test_shm_replaces_a_broken_fd_socket():
    program = """
        with tx.blocking.Worker("a") as node:
            print(node.address)
            node.send("x", noise(), to="b")
            input()
            node.send("x", noise(160 << 20), to="b")  # which needs a slab of its own
    """
    with Program(program) as holder:
        async with tx.Worker("b", peers={"a": await holder.line()}) as b:
            await b.recv("x", src="a")
            (shm,) = [
                each for each in gc.get_objects() if type(each) is ShmManager and each._mapped
            ]
            shm._fds_in.shutdown(socket.SHUT_RDWR)
            holder.tell()
            assert_same(await b.recv("x", src="a"), noise(160 << 20))
            assert list((await b.stats()).bytes_received) == ["shm"]
