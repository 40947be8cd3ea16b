"""The `tensorex` command, run as users run it."""

import signal
import socket

import pytest

import tensorex as tx
from tests.harness import Daemon, Process, assert_same, eventually, free_address, noise

pytestmark = pytest.mark.anyio


def command(*arguments, env=None):
    return Process(*Daemon.COMMAND, *arguments, env={"COLUMNS": "200"} | (env or {}))


def refusal(*arguments, env=None):
    """The one line with which the command fails."""
    with command(*arguments, env=env) as process:
        assert process.wait() != 0
        [line] = process.stderr.splitlines()
    assert line.startswith("tensorex: ")
    assert line.isprintable()
    return line


async def test_serve_announces_the_address_that_it_listens_on():
    address = free_address()
    with command("serve", "trainer", "--listen", address) as daemon:
        assert daemon.read_line() == f"trainer is listening on {address}"
        async with tx.connect(address) as client:
            assert client.name == "trainer"


@pytest.mark.parametrize("flag", ["--listen=127.0.0.1:{}", "--data-port={}"])
def test_serve_refuses_a_port_in_use(flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = refusal("serve", "trainer", "--transports=tcp", flag.format(port))
    assert str(port) in line
    assert "in use" in line


@pytest.mark.parametrize(
    ("arguments", "env", "cause"),
    [
        (["trainer", "--lisen", "127.0.0.1:0"], {}, "--lisen"),
        (["trainer", "--memory"], {}, "--memory"),
        (["trainer", "--memory", "lots"], {}, "`memory`"),
        (["trainer", "--peer", "rollout"], {}, "NAME=HOST:PORT"),
        (["trainer"], {"TENSOREX_LINGER": "-1"}, "TENSOREX_LINGER"),
        (["train;er"], {}, "train;er"),
        ([], {}, "needs a name"),
    ],
)
def test_serve_refuses_a_bad_flag_or_setting(arguments, env, cause):
    assert cause in refusal("serve", *arguments, env=env)


@pytest.mark.parametrize("content", [None, b"memory = ", b"\xff\xfe\x00", b"memory = 'lots'"])
def test_serve_refuses_a_bad_settings_file(tmp_path, content):
    path = tmp_path / "worker.toml"
    if content is not None:
        path.write_bytes(content)
    assert str(path) in refusal("serve", "trainer", "--config", path)


async def test_sigterm_waits_for_buffered_values_to_be_received():
    with Daemon("trainer", linger=50) as daemon:
        async with tx.connect(daemon.address) as client:
            await client.send("weights", noise(), to="rollout")
        daemon.signal(signal.SIGTERM)
        await eventually(lambda: "stopping" in daemon.stderr)
        async with tx.Worker("rollout", peers={"trainer": daemon.address}) as rollout:
            assert_same(await rollout.recv("weights", src="trainer"), noise())
        await daemon.succeeds()
        assert "weights" not in daemon.stderr


@pytest.mark.parametrize(("linger", "second_signal"), [(0.1, False), (600, True)])
async def test_sigterm_logs_what_it_drops(linger, second_signal):
    with Daemon("trainer", linger=linger) as daemon:
        async with tx.connect(daemon.address) as client:
            await client.send("weights", noise(), to="rollout")
        daemon.signal(signal.SIGTERM)
        if second_signal:
            await eventually(lambda: "stopping" in daemon.stderr)
            daemon.signal(signal.SIGTERM)
        await daemon.succeeds()
        [warning] = [line for line in daemon.stderr.splitlines() if "WARNING" in line]
    assert all(word in warning for word in ("drop", "weights", "rollout"))
