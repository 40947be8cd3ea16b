"""The `tensorex` command, run as users run it."""

import json
import os
import signal
import socket
import struct
from contextlib import suppress
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tensorex as tx
from tensorex_server.demo import trial
from tensorex_server.demo.report import HOST_TRANSPORTS
from tensorex_server.demo.tensors import differences, load_tensors
from tests.harness import Daemon, Process, assert_same, eventually, free_address, noise

pytestmark = pytest.mark.anyio

AWKWARD_NAME = "[bold red]:smile:\x1b[31m\nname"
CODES = {
    "float32": "F32",
    "int64": "I64",
    "bool": "BOOL",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}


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


def test_serve_announces_the_address_that_it_listens_on():
    address = free_address()
    with command("serve", "trainer", "--listen", address) as daemon:
        assert daemon.read_line() == f"trainer is listening on {address}"
        with tx.blocking.connect(address) as client:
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


def safetensors_bytes(header, content=b""):
    encoded = json.dumps(header).encode()
    return struct.pack("<Q", len(encoded)) + encoded + content


def write_tensors(path, tensors):
    header, content = {"__metadata__": {"format": "pt"}}, b""
    for name, tensor in tensors.items():
        span = [len(content), len(content) + tensor.nbytes]
        code = CODES[tensor.dtype.name]
        header[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": span}
        content += tensor.tobytes()
    path.write_bytes(safetensors_bytes(header, content))
    return path


def varied_tensors():
    return {
        "mask": np.array([True, False, True]),  # leaves those after it unaligned
        AWKWARD_NAME: noise(2**20, 1, np.float32).reshape(512, 512),
        "brain": noise(4096, 2, ml_dtypes.bfloat16),
        "e4m3": noise(4096, 3, ml_dtypes.float8_e4m3fn),
        "e5m2": noise(4096, 4, ml_dtypes.float8_e5m2),
        "scalar": np.array(7),
        "empty": np.zeros((0, 3), np.float32),
    }


def demo_output(*arguments, env=None):
    """The demo's heading, and each transport's row."""
    with command("demo", *arguments, env=env) as demo:
        heading, rows = demo.read_line(), {}
        while len(rows) < len(HOST_TRANSPORTS):
            name, _, row = demo.read_line().strip().partition(" ")
            if name in HOST_TRANSPORTS:
                rows[name] = row
        assert (demo.wait(), demo.stderr) == (0, "")
    return heading, rows


def assert_each_transport_carried_them(rows):
    for name, row in rows.items():
        depends_on_machine = name not in ("shm", "tcp", "grpc")
        assert row.endswith(f"identical, path {name}") or (
            depends_on_machine and "unavailable: " in row
        )


def test_demo_makes_its_own_tensors_and_ignores_the_users_settings():
    env = {"TENSOREX_TRANSPORTS": "tcp", "TENSOREX_MEMORY": "1KiB", "TENSOREX_INSECURE": "1"}
    heading, rows = demo_output(env=env)
    assert heading.endswith("made up")
    assert_each_transport_carried_them(rows)


def test_demo_moves_a_file_and_shows_its_name_as_text(tmp_path):
    heading, rows = demo_output(write_tensors(tmp_path / AWKWARD_NAME, varied_tensors()))
    assert heading == rf"7 tensors, 1.1 MB, from {tmp_path}/[bold red]:smile:\x1b[31m\nname"
    assert_each_transport_carried_them(rows)


def test_demo_reads_each_dtype_as_it_was_written(tmp_path):
    path = write_tensors(tmp_path / "varied.safetensors", varied_tensors())
    assert_same(load_tensors(path), varied_tensors())


async def test_demo_sends_a_large_file_in_batches(monkeypatch):
    monkeypatch.setattr(trial, "BATCH_BYTES", 2**20)
    tensors = {"oversized": noise(3 * 2**20), "full": noise(2**20), "small": noise(8)}
    assert set((await trial.run_trial("tcp", tensors)).carriers) == {"tcp", "grpc"}


def test_demo_notices_any_change():
    zeros = np.zeros(4, np.float32)
    sent = dict.fromkeys(["sign", "dtype", "shape", "lost"], zeros) | {"nan": zeros + np.nan}
    received = {
        "sign": -zeros,
        "dtype": zeros.view(np.int32),
        "shape": zeros.reshape(2, 2),
        "nan": sent["nan"].copy(),
        "extra": zeros,
    }
    assert set(differences(sent, received)) == {"sign", "dtype", "shape", "lost", "extra"}


def test_demo_notices_a_changed_last_bit():
    changed = noise()
    changed[-1] ^= 1
    assert differences({"large": noise()}, {"large": changed}) == ["large"]


def one_tensor(dtype, shape, content):
    entry = {"dtype": dtype, "shape": shape, "data_offsets": [0, len(content)]}
    return safetensors_bytes({AWKWARD_NAME: entry}, content)


BAD_FILES = {
    "missing": (None, "No such file"),
    "empty": (b"", "as safetensors"),
    "text": (b"these are not tensors", "as safetensors"),
    "truncated": (one_tensor("F32", [4], bytes(16))[:-1], "as safetensors"),
    "half bytes": (one_tensor("F4", [4], bytes(2)), "F4"),
    "no tensors": (safetensors_bytes({}), "no tensors"),
}


@pytest.mark.parametrize(("content", "cause"), BAD_FILES.values(), ids=BAD_FILES)
def test_demo_refuses_a_bad_file(tmp_path, content, cause):
    path = tmp_path / "model.safetensors"
    if content is not None:
        path.write_bytes(content)
    line = refusal("demo", path)
    assert str(path) in line
    assert cause in line


def live_processes():
    """The parent of each process that has not exited."""
    parents = {}
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(FileNotFoundError, ProcessLookupError):
            state, parent, *_ = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            if state != b"Z":
                parents[int(pid)] = int(parent)
    return parents


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)]
)
async def test_demo_leaves_no_daemon_behind(number, status):
    # A shell's background job, such as this test run may be, passes on an ignored SIGINT.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with command("demo") as demo:
        signal.signal(signal.SIGINT, previous)

        def both_daemons():
            found = {pid for pid, parent in live_processes().items() if parent == demo.popen.pid}
            return len(found) == 2 and found

        daemons = await eventually(both_daemons)
        demo.signal(number)
        assert (demo.wait(), demo.stderr.strip()) == (status, "")
        await eventually(lambda: daemons.isdisjoint(live_processes()))
