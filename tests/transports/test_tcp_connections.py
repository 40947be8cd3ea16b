"""How many data connections carry a value, and what happens when the extra ones cannot be had."""

import asyncio
import socket
import threading
from collections import Counter
from unittest.mock import Mock

import pytest

import tensorex as tx
from tensorex.quantities import MIB
from tensorex.transports import open_files
from tensorex.transports.tcp import connection_pool, manager, striping
from tensorex.transports.tcp.data_connection import DataConnection
from tensorex.transports.tcp.sockets import leaves_host
from tensorex.transports.tcp.striping import BASE_CONNECTIONS, MAX_STRIPE_BYTES, cut_stripes
from tests import kernel
from tests.certificates import Authority
from tests.harness import Daemon, assert_same, eventually, noise, patience, workers

pytestmark = pytest.mark.anyio
LARGE = noise(32 * MIB)
TCP = {"transports": ["tcp"]}


@pytest.fixture
def carried(monkeypatch):
    """The bytes that each of this process's connections has read.

    As on a link that needs many connections, a stripe takes longer than a dial.
    """

    async def run(pool, work, real=connection_pool.ConnectionPool.run):
        async def outlast_the_dials(connection):
            await work(connection)
            await eventually(lambda: not pool._base_dials + pool._extra_dials)

        await real(pool, outlast_the_dials)

    def fetch(connection, ticket, targets, start, end, real=DataConnection.fetch):
        real(connection, ticket, targets, start, end)
        counts[connection] += end - start

    counts = Counter()
    monkeypatch.setattr(DataConnection, "fetch", fetch)
    monkeypatch.setattr(connection_pool.ConnectionPool, "run", run)
    return counts


async def pass_on(source, sink, value=LARGE):
    _, got = await asyncio.gather(
        source.send("x", value, to=sink.name, mode="lend"), sink.recv("x", src=source.name)
    )
    assert_same(got, value)


def serving():
    return sum(thread.name == "tensorex-tcp" for thread in threading.enumerate())


@pytest.mark.parametrize("connections", [1, 2, 3, 20, 32, 64])
def test_stripes_are_alike_and_come_in_whole_rounds(connections):
    for nbytes in (1, 32 * MIB, 100 * MIB + 1, 5000 * MIB + 7):
        starts, ends = zip(*cut_stripes(nbytes, connections), strict=True)
        assert (*starts, nbytes) == (0, *ends)
        sizes = [end - start for start, end in zip(starts, ends, strict=True)]
        assert 0 < min(sizes) <= max(sizes) <= min(min(sizes) + 1, MAX_STRIPE_BYTES)
        assert nbytes == 1 or len(sizes) % connections == 0


@pytest.mark.parametrize(("cores", "expected"), [(2, BASE_CONNECTIONS), (12, 20), (192, 32)])
def test_the_default_between_hosts_grows_with_the_cores(monkeypatch, cores, expected):
    monkeypatch.setattr(striping, "CORES", cores)
    assert striping.count_connections(None, 0, is_remote=True) == expected


@pytest.mark.parametrize(
    ("own", "peer", "expected"),
    [
        ("127.0.0.1", "127.0.1.1", False),
        ("::ffff:127.0.1.1", "::ffff:127.0.0.1", False),
        ("10.0.0.1", "10.0.0.1", False),
        ("::ffff:10.0.0.1", "::ffff:10.0.0.2", True),
        ("fe80::1%eth0", "fe80::2%eth0", True),
    ],
)
def test_a_connections_addresses_show_whether_it_leaves_the_host(own, peer, expected):
    sock = Mock(getsockname=lambda: (own, 1), getpeername=lambda: (peer, 2))
    assert leaves_host(sock) == expected


@pytest.mark.parametrize(
    ("holders", "readers", "expected"),
    [(None, None, BASE_CONNECTIONS), (None, 1, 1), (None, 9, 9), (7, None, 7), (6, 9, 6)],
)
async def test_the_lower_setting_of_the_two_ends_counts(
    carried, monkeypatch, holders, readers, expected
):
    monkeypatch.setattr(striping, "CORES", 96)  # which within one host adds none
    async with tx.Worker("a", tcp_connections=holders, **TCP) as a:
        async with tx.Worker("b", peers={"a": a.address}, tcp_connections=readers, **TCP) as b:
            await pass_on(a, b)
    assert len(carried) == expected


async def test_a_daemons_flag_applies_to_its_clients(carried):
    with Daemon("a", tcp_connections=6) as daemon:
        async with tx.connect(daemon.address, **TCP) as client:
            await client.send("x", LARGE, to="a")
            assert_same(await client.recv("x", src="a"), LARGE)
    assert len(carried) == 6


async def test_extra_connections_work_each_way_under_tls(carried, tmp_path):
    settings = Authority(tmp_path).issue("127.0.0.1")
    async with workers("a", "b", tcp_connections=6, **TCP, **settings) as (a, b):
        await pass_on(a, b)
        await pass_on(b, a)
    assert len(carried) == 12


async def test_extra_connections_exist_only_while_large_values_need_them(carried, monkeypatch):
    monkeypatch.setattr(connection_pool, "IDLE_SECONDS", 0.05)
    monkeypatch.setattr(connection_pool, "MAX_EXTRA_CONNECTIONS", 2 * (8 - BASE_CONNECTIONS) - 1)
    await eventually(lambda: not serving())
    async with workers("a", "b", tcp_connections=8, **TCP) as (a, b):
        await pass_on(a, b, noise())
        assert serving() == len(carried) == 1
        for _ in range(3):  # by which time a budget that leaked would refuse
            carried.clear()
            await pass_on(a, b)
            assert len(carried) == 8
            await eventually(lambda: serving() == BASE_CONNECTIONS)
            await eventually(lambda: not a._backend.endpoint.transports["tcp"]._extras._open)


async def test_a_holder_shares_one_budget_among_its_readers(carried, monkeypatch):
    monkeypatch.setattr(connection_pool, "IDLE_SECONDS", 60)
    monkeypatch.setattr(connection_pool, "MAX_EXTRA_CONNECTIONS", 10)
    async with workers("a", "b", "c", tcp_connections=BASE_CONNECTIONS + 7, **TCP) as (a, b, c):
        await pass_on(a, b)
        await pass_on(a, c)
    assert len(carried) == 2 * BASE_CONNECTIONS + 10


async def test_no_extra_connection_is_opened_with_half_of_the_descriptors_taken(
    carried, monkeypatch
):
    async with workers("a", "b", tcp_connections=16, **TCP) as (a, b):
        await pass_on(a, b, noise())
        limit = 3 * kernel.open_files() // 2
        monkeypatch.setattr(open_files, "_limit", lambda: limit)
        await pass_on(a, b)
    assert len(carried) == BASE_CONNECTIONS


@pytest.mark.parametrize("lack", ["holder's threads", "reader's threads", "connections"])
async def test_a_value_makes_do_with_fewer_connections_and_more_are_tried_later(
    carried, monkeypatch, caplog, lack
):
    def refuse_threads(*_):
        raise tx.ResourceExhaustedError("cannot start a thread")

    async def refuse_connections(*_):
        raise ConnectionRefusedError

    async def run_on_old_threads(job, interrupt, real=manager.waiters.run):
        if job.func.__self__ not in base:
            refuse_threads()
        await real(job, interrupt)

    caplog.set_level("INFO", "tensorex")
    monkeypatch.setattr(connection_pool, "RETRY_SECONDS", 0)
    monkeypatch.setattr(connection_pool, "SLOW_RETRY_SECONDS", 0)
    monkeypatch.setattr(connection_pool, "IDLE_SECONDS", 0)
    await eventually(lambda: not serving())
    async with workers("a", "b", tcp_connections=8, **TCP) as (a, b):
        await pass_on(a, b)
        await eventually(lambda: serving() == BASE_CONNECTIONS)
        base = {connection for connection in carried if connection.socket.fileno() >= 0}
        carried.clear()
        with monkeypatch.context() as patch:
            if lack == "holder's threads":
                patch.setattr(manager, "start_thread", refuse_threads)
            elif lack == "reader's threads":
                patch.setattr(manager, "waiters", Mock(run=run_on_old_threads))
            else:
                patch.setattr(manager, "dial", refuse_connections)
            await pass_on(a, b)
        assert set(carried) == base
        assert carried.total() == LARGE.nbytes
        assert "tcp reads on fewer than 8 connections" in caplog.text
        carried.clear()
        await pass_on(a, b)
        assert len(carried) == 8


@pytest.mark.parametrize("end", ["it opens", "the workers close"])
async def test_a_slow_dial_holds_up_no_value(monkeypatch, end):
    async def connect(self, is_extra, real=manager.TcpManager._connect_to_read):
        if is_extra:
            pools.append(self._reading)
            await may_open.wait()
        return await real(self, is_extra)

    pools, may_open = [], asyncio.Event()
    monkeypatch.setattr(connection_pool, "IDLE_SECONDS", 60)
    monkeypatch.setattr(manager.TcpManager, "_connect_to_read", connect)
    async with workers("a", "b", tcp_connections=BASE_CONNECTIONS + 1, **TCP) as (a, b):
        async with asyncio.timeout(patience()):
            for _ in range(2):
                await pass_on(a, b)
        (pool,) = pools
        if end == "it opens":
            may_open.set()
            await eventually(lambda: pool._idle_extra)
    assert pool._budget._open == 0


async def test_a_stripe_that_is_cancelled_as_its_turn_comes_gives_the_connection_back():
    async def connect(is_extra):
        return sock

    async def work(connection):
        used.append(connection)
        await asyncio.sleep(0)

    async def first():
        await pool.run(work)
        second.cancel()

    with socket.socket() as sock:
        used, pool = [], connection_pool.ConnectionPool(connect, connection_pool.ExtraBudget())
        pool.widen(1)
        running, second = asyncio.create_task(first()), asyncio.create_task(pool.run(work))
        await asyncio.wait([running, second])
        await asyncio.wait_for(pool.run(work), patience())
        assert second.cancelled() and used == [used[0]] * 2
        await pool.stop()
