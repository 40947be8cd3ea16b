"""The `tensorex demo` command, run as users run it."""

import json
import os
import signal
import struct
from contextlib import suppress
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tensorex_server.cli import demo as demo_module
from tensorex_server.cli.demo import HOST_TRANSPORTS, differences, load_tensors
from tests.cli.test_cli import command, refusal
from tests.harness import assert_same, eventually, noise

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
    monkeypatch.setattr(demo_module, "BATCH_BYTES", 2**20)
    tensors = {"oversized": noise(3 * 2**20), "full": noise(2**20), "small": noise(8)}
    moved, move = [], demo_module._move
    monkeypatch.setattr(
        demo_module, "_move", lambda *args: moved.append(list(args[2])) or move(*args)
    )
    assert set((await demo_module.run_trial("tcp", tensors)).carriers) - {"grpc"} == {"tcp"}
    assert moved[:3] == [["oversized"], ["full"], ["small"]]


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
    "half bytes": (one_tensor("F4", [2, 3], bytes(3)), "F4"),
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
    with command("demo") as demo:

        def both_daemons():
            found = {pid for pid, parent in live_processes().items() if parent == demo.popen.pid}
            return len(found) == 2 and found

        daemons = await eventually(both_daemons)
        demo.signal(number)
        assert (demo.wait(), demo.stderr.strip()) == (status, "")
        await eventually(lambda: daemons.isdisjoint(live_processes()))
