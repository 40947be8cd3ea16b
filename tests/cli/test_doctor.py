"""`tensorex doctor`, with its two real children. Causes are planted in them as they start."""

import json
import os
import resource
import select
import socket
from pathlib import Path

import pytest
from click.testing import CliRunner

import tensorex as tx
from tensorex.transports import TRANSPORTS
from tensorex.transports.rdma.device.installation import pyverbs_remedy
from tensorex_server.cli.main import tensorex
from tests.harness import ROOT, Daemon, Process, eventually, patience

pytestmark = pytest.mark.anyio

IN_THE_CHILDREN = """
import os, sys
if "tensorex_server.cli.doctor.end" in sys.orig_argv:
    role = sys.orig_argv[-1]
    with open(os.path.join(os.path.dirname(__file__), "pids"), "a") as pids:
        print(os.getpid(), file=pids)
    sys.modules["pyverbs"] = sys.modules["cupy"] = None
"""
# An undumpable process can be read only with CAP_SYS_PTRACE, which the children give up.
UNREADABLE = """
    import ctypes
    ctypes.CDLL(None).prctl(4, 0)
    ctypes.CDLL(None).capset((ctypes.c_int * 2)(0x20080522, 0), (ctypes.c_int * 6)())
"""
SIMULATED_GPU = """
    from tests.simulated import simulate
    del sys.modules["cupy"]
    (simulation := simulate()).__enter__()
"""
# CuPy imports, and finds no driver.
NO_DRIVER = """
    from importlib.machinery import ModuleSpec
    from unittest.mock import Mock
    sys.modules["cupy"] = Mock(__version__="14.0", __spec__=ModuleSpec("cupy", None))
    sys.modules["cupy"].cuda.runtime.getDeviceCount.side_effect = RuntimeError("no driver")
"""
# The link's own small trial passes, so only the doctor's comparison can see this.
TCP_CORRUPTS = """
    import ctypes
    from tensorex.transports.tcp.manager import TcpManager
    honest = TcpManager.tensor_from_transport_options
    async def corrupt(self, options, targets):
        await honest(self, options, targets)
        if targets[-1].nbytes > 4096:
            ctypes.c_ubyte.from_address(targets[-1].address + targets[-1].nbytes - 1).value ^= 1
    TcpManager.tensor_from_transport_options = corrupt
"""
SHM_CRASHES = """
    from tensorex.transports.shm import ShmManager
    if role == "sender":
        ShmManager.answer = lambda *_: (os.write(2, b"last words"), os.kill(os.getpid(), 9))
"""
CMA_HANGS = """
    import time
    from tensorex.transports.cma import CmaManager
    CmaManager.start = lambda _: (open(__file__ + ".hung", "w").close(), time.sleep(600))
"""


@pytest.fixture
def plant(tmp_path, monkeypatch):
    def plant(*causes):
        (tmp_path / "sitecustomize.py").write_text(IN_THE_CHILDREN + "".join(causes))

    paths = [tmp_path, ROOT, ROOT / "client", ROOT / "server"]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, paths)))
    monkeypatch.setenv("COLUMNS", "400")
    return plant


def children(folder):
    return [int(pid) for pid in (folder / "pids").read_text().split()]


def assert_gone(pids):
    assert [pid for pid in pids if Path(f"/proc/{pid}").exists()] == []


def doctor(*arguments):
    return CliRunner().invoke(tensorex, ["doctor", *arguments])


def test_it_says_why_and_succeeds_if_some_transport_works(plant, tmp_path, monkeypatch):
    plant(NO_DRIVER, SHM_CRASHES, UNREADABLE, TCP_CORRUPTS)
    # Not on 127.0.0.1, where a test beside this one may be dialling a port that was free.
    with socket.create_server(("127.0.0.9", 0)) as users:
        port = users.getsockname()[1]
        monkeypatch.setenv("TENSOREX_LISTEN", f"127.0.0.9:{port}")
        monkeypatch.setenv("TENSOREX_PEERS", f"other=127.0.0.9:{port}")
        monkeypatch.setenv("TENSOREX_CONFIG", str(tmp_path / "missing.toml"))
        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
        result = doctor("--json")
        assert select.select([users], [], [], 0)[0] == []
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"]) == (0, True)
    found = report["transports"]
    assert list(found) == list(TRANSPORTS)
    assert [name for name in found if found[name]["works"]] == ["grpc"]
    assert all((each["reason"] is None) == each["works"] for each in found.values())
    assert found["cma"]["reason"].startswith("process_vm_readv failed: Operation not permitted")
    assert "sysctl kernel.yama.ptrace_scope=0" in found["cma"]["reason"]
    assert found["rdma"]["reason"].startswith("pyverbs cannot be imported")
    assert found["rdma"]["reason"].endswith(pyverbs_remedy())
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    assert found["rdma"]["facts"]["memlock_bytes"] == (None if limit < 0 else limit)
    assert "check that `nvidia-smi` works" in found["cuda_ipc"]["reason"]
    assert found["cuda_ipc"]["facts"]["cupy"] == "14.0"
    assert "arrived changed" in found["tcp"]["reason"]
    assert found["shm"]["reason"] == "the sender died (Killed): last words"
    assert not (tmp_path / "config").exists()  # no token file was made
    assert len(children(tmp_path)) == 4  # the crash cost a pair
    assert_gone(children(tmp_path))


def test_the_table_and_failure_unless_all_that_are_named_work(plant, tmp_path, monkeypatch):
    plant(SIMULATED_GPU)
    (scope := tmp_path / "ptrace_scope").write_text("1\n")
    monkeypatch.setattr("tensorex_server.cli.doctor.facts.PTRACE_SCOPE", scope)
    monkeypatch.setenv("RDMA_MTU", "[red]\x1b[2J")
    result = doctor("--transports", "cuda_ipc,shm,cma,tcp,rdma")
    assert isinstance(result.exception, tx.FailedPreconditionError)
    assert str(result.exception) == "rdma does not work here"
    assert "\x1b" not in result.stdout
    text = " ".join(result.stdout.split())
    assert "cuda_ipc yes" in text and "shm yes" in text and "tcp yes" in text
    assert "grpc" not in text
    assert "cuda:1 is a simulated GPU, at ffff:01:00.0" in text
    assert "cma yes kernel.yama.ptrace_scope: 1" in text
    assert "rdma no RDMA_MTU must be one of 256" in text and "no worker will start" in text
    assert "ulimit -l: " in text and r"RDMA_MTU=[red]\x1b[2J" in text


def test_a_transport_that_hangs_fails(plant, tmp_path):
    plant(CMA_HANGS)
    result = doctor("--json", "--transports=cma", "--timeout=0.5")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"]) == (1, False)
    assert "in time: on a busy machine raise --timeout" in report["transports"]["cma"]["reason"]
    assert len(children(tmp_path)) == 2
    assert_gone(children(tmp_path))


async def test_its_children_end_with_it_even_if_it_is_killed_and_they_are_stuck(plant, tmp_path):
    plant(CMA_HANGS)
    with Process(*Daemon.COMMAND, "doctor", "--transports=cma"):
        await eventually((tmp_path / "sitecustomize.py.hung").exists)
        handles = [os.pidfd_open(pid) for pid in children(tmp_path)]
    assert len(handles) == 2
    for handle in handles:
        with open(handle, "rb"):
            assert select.select([handle], [], [], patience())[0]


@pytest.mark.parametrize(
    ("flag", "value"),
    [("--transports", "pigeon"), ("--transports", ""), ("--timeout", "0"), ("--timeout", "nan")],
)
def test_a_bad_flag_is_named(flag, value):
    with pytest.raises(tx.InvalidArgumentError, match=f"{flag} must"):
        tensorex(["doctor", flag, value], standalone_mode=False)
