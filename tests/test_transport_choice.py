"""Transports are chosen by trying, and a fall back says why."""

import asyncio
import logging
import socket

import pytest

import tensorex as tx
from tensorex.errors import TransportError
from tensorex.transports.cma import CmaManager
from tests.harness import BULK, Program, assert_same, free_address, noise, workers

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
            assert_same(await b.recv("small", src="a"), noise(8))
        async with tx.Worker("b", peers={"a": a.address}) as b:
            assert_same(await b.recv("big", src="a"), noise())


async def test_a_transport_that_breaks_later_is_passed_over(monkeypatch, caplog):
    async def broken(*_):
        raise TransportError("it broke")

    async with workers("a", "b", transports=["cma", "tcp"]) as (a, b):
        for _ in range(2):
            await a.send("x", noise(), to="b")
            assert_same(await b.recv("x", src="a"), noise())
            monkeypatch.setattr(CmaManager, "tensor_from_transport_options", broken)
        assert (await b.stats()).bytes_received == {"cma": BULK, "tcp": BULK}
    warning = ("tensorex", logging.WARNING, "cannot read from a by cma: it broke")
    assert warning in caplog.record_tuples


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
