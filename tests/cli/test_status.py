"""`tensorex status`, on an embedded worker."""

import asyncio
import json
import signal

import pytest

from tests.harness import BULK, Daemon, Process, free_address, noise, until_stat, workers

pytestmark = pytest.mark.anyio


def status(*arguments):
    return Process(*Daemon.COMMAND, "status", *arguments, env={"COLUMNS": "200"})


@pytest.fixture
async def b():
    """A worker with a peer on tcp, an absent one, a waiter and a held value."""
    async with workers("a", "b", transports=["tcp"]) as (a, b):
        await b.add_peer("gone", free_address())
        await a.send("x", noise(), to="b")
        await b.recv("x", src="a")
        await b.send("[red]held\x1b[2J", noise(), to="a", step=8)
        waiting = asyncio.create_task(b.recv("awaited", src="a", step=7))
        await until_stat(b, "waiters", 1)
        b.peer = a
        yield b
        waiting.cancel()
        await b.cleanup(8)


async def test_tables_show_peers_refusals_waiters_and_values_as_text(b):
    with status(b.address, "--interval=0.01") as command:
        await command.succeeds()
        text = "\n".join(" ".join(line.split()) for line in iter(command._lines.get, None))
    assert f"b at {b.address} holds 3 MiB of 4 GiB" in text
    assert f"a {b.peer.address} connected tcp" in text
    assert "a, gone: no shm: `transports` leaves it out" in text
    assert "Connection refused" in text
    assert "\nawaited a b 7 " in text
    assert "\n[red]held\\x1b[2J b a 8 " in text and "\x1b" not in text


async def test_watching_reports_rates_and_ages_until_ctrl_c(b):
    with status(b.address, "--json", "--watch", "--interval=0.2") as command:
        first = report = json.loads(await command.line())
        await b.peer.send("x", noise(), to="b")
        await b.recv("x", src="a")
        while report["bytes_received"]["tcp"] < 2 * BULK:
            report = json.loads(await command.line())
        command.signal(signal.SIGINT)
        assert await asyncio.to_thread(command.wait) == 130
        assert not command.stderr.strip()
    assert first["received_per_second"] == {"tcp": 0}
    assert 0 < report["received_per_second"]["tcp"] <= BULK / 0.2
    for kind, step in (("values", 8), ("waiters", 7)):
        assert [each["step"] for each in report[kind]] == [step]
        assert report[kind][0]["age"] > first[kind][0]["age"] > 0


def test_a_worker_that_is_not_there_is_one_line():
    with status(free_address(), "--timeout=0.1") as command:
        assert command.wait() == 1
        assert command.stderr.count("\n") == 1 and "was not reached within 0.1 s" in command.stderr
