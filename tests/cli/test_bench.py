"""`tensorex bench`, between two real daemons."""

import asyncio
import errno
import json
import signal
import socket
from functools import partial

import click
import numpy as np
import pytest

import tensorex as tx
from tensorex_client.cli.bench import follow, lead
from tensorex_client.cli.meeting import Meeting, meet, require_this_host
from tensorex_server.cli import main as cli
from tests.cli.test_cli import command, refusal
from tests.harness import BULK, Daemon, assert_nothing_held, eventually, patience, workers

pytestmark = pytest.mark.anyio
TOKEN = "not-the-default-token"


@pytest.fixture(scope="module")
def daemons():
    with Daemon("a", transports="tcp", token=TOKEN) as a:
        with Daemon("b", transports="tcp", token=TOKEN, peers={"a": a.address}) as b:
            yield a, b


@pytest.fixture
async def nodes(daemons):
    """A client of each daemon. Whatever the test does, the daemons must end with nothing held."""
    async with tx.connect(daemons[0].address, token=TOKEN) as a:
        async with tx.connect(daemons[1].address, token=TOKEN) as b:
            yield a, b
            await assert_nothing_held(a, b)


def bench(node, *arguments):
    return command("bench", node.address, "--token", TOKEN, *arguments)


async def received(node):
    return sum((await node.stats()).bytes_received.values())


async def test_both_ends_report_each_size_and_its_transport(nodes):
    a, b = nodes
    before = await received(b)
    with (
        bench(a, "--to=b", f"--sizes=1KiB,{BULK}", "--seconds=0.01", "--json") as sender,
        bench(b, "--from=a") as receiver,
    ):
        report = json.loads(await sender.line())
        table = [(await receiver.line()).split() for _ in range(6)]
        await sender.succeeds()
        await receiver.succeeds()
    small, bulk = report["transfers"]
    assert (report["sender"], report["receiver"]) == ("a", "b")
    assert (small["bytes"], bulk["bytes"], bulk["transport"]) == (1024, BULK, "tcp")
    assert bulk["bytes_per_second"] == BULK / bulk["median_seconds"]
    assert await received(b) - before >= bulk["rounds"] * BULK >= 3 * BULK
    assert table[0][:3] == ["a", "to", "b:"]
    assert (*table[-1][:3], table[-1][-1]) == ("3", "MiB", str(bulk["rounds"]), "tcp")


@pytest.mark.parametrize(("flag", "number"), [("--to", signal.SIGINT), ("--from", signal.SIGTERM)])
async def test_stopping_either_end_stops_the_other(nodes, flag, number):
    a, b = nodes
    sends = flag == "--from"
    talk = partial(lead, sizes=[], seconds=50) if sends else follow
    before = await received(a) + await received(b)

    async def under_way():
        return await received(a) + await received(b) > before + 100

    with bench(a, flag, "b") as stopped:
        left = asyncio.create_task(meet(b, "a", talk, sends=sends, timeout=50))
        await eventually(under_way)
        stopped.signal(number)
        with pytest.raises(tx.AbortedError, match="the bench at a stopped early"):
            await left
        assert (stopped.wait(), stopped.stderr.strip()) == (130, "")


async def test_a_value_that_was_never_received_is_freed(nodes):
    a, b = nodes

    async def give_up(meeting):
        await meeting.say(np.zeros(BULK, np.uint8))
        raise tx.TensorexError("enough")

    invited = asyncio.create_task(b.recv("tensorex-bench", src="a"))
    with pytest.raises(tx.TensorexError, match="enough"):
        await meet(a, "b", give_up, sends=True, timeout=50)
    await invited
    assert (await a.stats()).buffered_bytes == 0


@pytest.mark.parametrize(
    ("other", "cause"), [("b", "--from a"), ("c", "not connected"), ("a", "the other end")]
)
async def test_an_end_that_is_alone_says_what_is_missing(nodes, other, cause):
    await nodes[1].send("greeting", None, to="a")
    await nodes[0].recv("greeting", src="b")
    with pytest.raises(tx.TensorexError, match=cause):
        await meet(nodes[0], other, follow, sends=True, timeout=0.05)


async def test_a_changed_byte_is_reported():
    class Damaging(Meeting):
        async def hear(self):
            heard = await super().hear()
            if isinstance(heard, np.ndarray) and heard.nbytes == BULK:
                heard[-1] ^= 1
            return heard

    def damage(meeting):
        return follow(Damaging(**vars(meeting)))

    async with workers("a", "b") as (a, b):
        sent, heard = await asyncio.gather(
            meet(a, "b", partial(lead, sizes=[BULK], seconds=0), sends=True, timeout=patience()),
            meet(b, "a", damage, sends=False, timeout=patience()),
            return_exceptions=True,
        )
    assert "3 MiB arrived changed" in str(sent)
    assert isinstance(heard, tx.AbortedError)


async def test_a_daemon_on_another_host_is_refused(monkeypatch):
    def not_ours(*_):
        raise OSError(errno.EADDRNOTAVAIL, "Cannot assign requested address")

    await require_this_host("127.0.0.1:7001")
    monkeypatch.setattr(socket.socket, "bind", not_ours)
    with pytest.raises(tx.InvalidArgumentError, match="on the daemon's host"):
        await require_this_host("127.0.0.1:7001")


def test_a_wrong_token_is_one_line(daemons):
    assert "token" in refusal("bench", daemons[0].address, "--to=b", "--token=another")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "either --to"),
        (["--to=b", "--from=b"], "either --to"),
        (["--from=b", "--sizes=1MiB"], "the end that has --to"),
        (["--to=b", "--sizes=1MiB,lots"], "'lots'"),
        (["--to=b", "--sizes=0"], "from 1 byte"),
        (["--to=b", "--sizes=9000TiB"], "on this host"),
        (["--to=b", "--seconds=0"], "range"),
    ],
)
def test_bad_arguments_are_refused(daemons, arguments, cause):
    with pytest.raises((click.UsageError, tx.InvalidArgumentError), match=cause):
        cli.tensorex(["bench", daemons[0].address, *arguments], standalone_mode=False)
