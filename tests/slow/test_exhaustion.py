"""A call ends, with its value or with the cause, when a resource runs out or a path goes silent."""

import asyncio
import resource
import socket
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

import tensorex as tx
from tensorex.transports.cma import CmaManager
from tensorex.transports.tcp import manager as tcp
from tensorex.transports.tcp import wire
from tests.certificates import Authority
from tests.harness import (
    Daemon,
    Program,
    assert_same,
    eventually,
    noise,
    until_connected,
    until_wire,
    within,
    workers,
)
from tests.kernel import open_files
from tests.proxy import Proxy

pytestmark = pytest.mark.anyio
MIB = 1 << 20
EXHAUST = """
        import contextlib, resource, threading
        from tensorex import threads

        def exhaust(what):
            if what == "files":
                limits = resource.getrlimit(resource.RLIMIT_NOFILE)
                resource.setrlimit(resource.RLIMIT_NOFILE, (128, limits[1]))
                with contextlib.suppress(OSError):
                    while True:
                        os.dup(0)
                return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            threading.stack_size(1 << 47)  # `ulimit -u` does not bind root
            return lambda: threading.stack_size(0)
"""


@pytest.mark.parametrize("what", ["files", "threads"])
@pytest.mark.parametrize("transports", ["tcp", "tcp,grpc", "shm,grpc", "shm,cma,tcp,grpc"])
async def test_a_source_that_has_run_out_never_leaves_a_call_waiting(what, transports):
    source = """
        async def main():
            async with tx.Worker("a", peers={"b": argv[0]}, transports=argv[2].split(",")) as a:
                lending = asyncio.create_task(a.send("x", noise(20 << 20), to="b", mode="lend"))
                await until_connected(a, peers=1)
                asyncio.get_running_loop().add_reader(0, lambda: (input(), restore()))
                restore = exhaust(argv[1])
                print("exhausted")
                await lending
        asyncio.run(main())
    """
    async with workers("b", transports=transports.split(",")) as (b,):
        with Program(EXHAUST + source, b.address, what, transports) as program:
            assert await program.line() == "exhausted"
            if transports == "tcp":
                with within(10), pytest.raises(tx.FailedPreconditionError, match="tcp: "):
                    await b.recv("x", src="a", timeout=30)
                program.tell()
                await asyncio.sleep(0.3)
            with within(10):
                assert_same(await b.recv("x", src="a", timeout=30), noise(20 * MIB))
            await program.succeeds()


@pytest.mark.parametrize(
    "call",
    [
        "asyncio.run(tx.Worker('b').start())",
        "asyncio.run(tx.connect(argv[0]).start())",
        "tx.blocking.connect(argv[0])",
    ],
)
async def test_a_node_that_cannot_start_a_thread_says_so_and_starts_later(call):
    source = f"""
        restore = exhaust("threads")
        try:
            {call}
        except tx.ResourceExhaustedError as error:
            print(error)
        restore()
        with tx.blocking.connect(argv[0]) as node:
            print(node.name)
    """
    async with workers("a") as (a,):
        with Program(EXHAUST + source, a.address) as program:
            assert "cannot start a thread" in await program.line()
            assert await program.line() == "a"


@pytest.mark.parametrize("transport", ["shm", "cma", "tcp"])
async def test_a_caller_that_cannot_start_a_thread_hears_so_and_loses_nothing(transport):
    source = """
        async def main():
            async with tx.connect(argv[0], transports=[argv[1]]) as node:
                threads.waiters._reset()  # as if those that it has were all busy
                restore, out = exhaust("threads"), np.empty(64 << 20, np.uint8)
                try:
                    await node.recv("x", src="a", out=out, timeout=20)
                except tx.ResourceExhaustedError as error:
                    print(error)
                restore()
                assert_same(await node.recv("x", src="a", out=out), noise(64 << 20))
        asyncio.run(main())
    """
    async with workers("a") as (a,):
        await a.send("x", noise(64 * MIB), to="a")
        with Program(EXHAUST + source, a.address, transport) as program:
            assert "cannot start a thread" in await program.line()
            await program.succeeds()


@asynccontextmanager
async def proxied_data_port(monkeypatch, **settings):
    """Two workers. A proxy stands before the data port of the one that is dialled."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    settings |= {"transports": ["tcp", "grpc"], "linger": 0}
    async with Proxy(f"127.0.0.1:{port}") as proxy, tx.Worker("a", data_port=port, **settings) as a:
        dial, detour = tcp.dial, int(proxy.address.rpartition(":")[2])
        monkeypatch.setattr(tcp, "dial", lambda control, _, *rest: dial(control, detour, *rest))
        async with tx.Worker("b", peers={"a": a.address}, **settings) as b:
            yield a, b, proxy


@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("reader", ["dialler", "listener"])
async def test_a_data_port_that_says_nothing_is_passed_over(monkeypatch, tmp_path, reader, tls):
    settings = Authority(tmp_path).issue("127.0.0.1") if tls else {}
    async with proxied_data_port(monkeypatch, **settings) as (a, b, proxy):
        proxy.silent = True
        source, sink = (a, b) if reader == "dialler" else (b, a)
        await source.send("x", noise(), to=sink.name)
        with within(10):
            assert_same(await sink.recv("x", src=source.name), noise())
        assert "tcp" in (await sink.stats()).peers[0].refused


@pytest.mark.parametrize("wired", [False, True])
async def test_a_path_that_stops_forwarding_is_passed_over(monkeypatch, wired):
    async with proxied_data_port(monkeypatch) as (a, b, proxy):
        await a.send("x", noise(), to="b")
        await b.recv("x", src="a")
        if wired:
            async with b.receiver("y", src="a"):
                await until_wire(b, "tcp")
        else:
            monkeypatch.setattr("tensorex.net.managers.WIRES", ())
        proxy.silent = True
        await a.send("x", noise(seed=1), to="b")
        with within(10):
            assert_same(await b.recv("x", src="a"), noise(seed=1))


async def test_a_peer_that_dies_during_the_trials_is_reported_as_lost(monkeypatch):
    async def read_from_the_dead(*arguments, read=CmaManager.tensor_from_transport_options):
        daemon.kill()  # on a loaded machine, the connection hears of it last
        await read(*arguments)

    with Daemon("a") as daemon:
        async with tx.connect(daemon.address) as sender:
            await sender.send("x", noise(), to="b")
        async with tx.Worker("b", peers={"a": daemon.address}, transports=["cma"]) as b:
            monkeypatch.setattr(CmaManager, "tensor_from_transport_options", read_from_the_dead)
            with pytest.raises(tx.UnavailableError, match="was lost"):
                await b.recv("x", src="a")


async def test_a_child_that_is_forked_with_no_descriptor_left_keeps_no_socket():
    source = """
        with tx.blocking.connect(argv[0]) as node:
            exhaust("files")
            if not os.fork():
                print("forked")
                input()
                os._exit(0)
            os._exit(0)
    """
    async with workers("a") as (a,):
        with Program(EXHAUST + source, a.address) as program:
            assert await program.line() == "forked"
            await eventually(lambda: not a._backend.sessions.connections)
            assert "Error" not in program.stderr
            program.tell()


async def test_a_user_with_no_home_is_told_to_give_a_token():
    source = """
        import pwd
        for name in ("HOME", "XDG_CONFIG_HOME", "TENSOREX_TOKEN", "TENSOREX_TOKEN_FILE"):
            os.environ.pop(name, None)
        pwd.getpwuid = {}.__getitem__
        try:
            tx.blocking.Worker("a")
        except tx.FailedPreconditionError as error:
            print(error)
        with tx.blocking.Worker("a", token="secret") as node:
            print(node.name)
    """
    with Program(source) as program:
        assert "set `token` or `token_file`" in await program.line()
        assert await program.line() == "a"


async def test_256_busy_peers_fit_in_1024_descriptors():
    hub = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        async def main():
            async with tx.Worker("hub") as hub:
                print(hub.address)
                for _ in range(256):
                    source, value = await hub.recv_from("x", src="w:*")
                    await hub.send("y", value, to=source, mode="lend")
                await until_connected(hub, peers=256)
                print("done")
                await asyncio.to_thread(input)
        asyncio.run(main())
    """
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    try:
        with Program(hub) as program:
            peers = {"hub": await program.line()}
            async with AsyncExitStack() as stack:
                for number in range(256):
                    task = tx.Worker(f"w:{number}", peers=peers, linger=0)
                    await stack.enter_async_context(task)
                    await until_connected(task, peers=1)
                    await task.send("x", value := noise(200_000, number), to="hub")
                    async with task.receiver("wire", src="hub"):
                        assert_same(await task.recv("y", src="hub"), value)
                assert await program.line() == "done"
                assert 512 < open_files(program.popen.pid) <= 1024
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


async def test_more_peers_than_descriptors_are_refused_at_once():
    source = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        try:
            tx.blocking.Worker("hub", peers={f"w:{n}": argv[0] for n in range(256)})
        except tx.ResourceExhaustedError as error:
            print(error)
    """
    with socket.create_server(("127.0.0.1", 0)) as unused:
        with Program(source, f"127.0.0.1:{unused.getsockname()[1]}") as program:
            assert "raise `ulimit -n` to at least 576" in await program.line()


async def test_a_kernel_that_counts_no_bytes_is_not_taken_for_a_silent_path(monkeypatch):
    source = """
        with tx.blocking.Worker("a", peers={"b": argv[0]}, transports=["tcp"]) as node:
            for number in range(400):
                node.send("x", number, to="b")
                time.sleep(0.01)
    """
    real = wire.tcp_info
    uncounted = {"bytes_acked": 0, "bytes_received": 0}
    monkeypatch.setattr(wire, "tcp_info", lambda sock: real(sock)._replace(**uncounted))
    monkeypatch.setattr(wire, "CHECK_SECONDS", 0.1)
    closed, close = [], wire.TcpWire.close
    monkeypatch.setattr(wire.TcpWire, "close", lambda self: closed.append(self) or close(self))
    async with tx.Worker("b", transports=["tcp"]) as b:
        with Program(source, b.address) as program:
            for number in range(400):
                assert not closed
                assert await b.recv("x", src="a") == number
            await program.succeeds()
