"""Real processes, and the checks that most tests share."""

import asyncio
import inspect
import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path

import numpy as np

import tensorex as tx

ROOT = Path(__file__).parent.parent
SLOW = 1.0
BULK = 3 * 2**20 + 24  # bytes: beyond the control message, and not a round number


def patience():
    """Seconds to allow for something that should happen at once."""
    return 20 * SLOW


@contextmanager
def within(seconds):
    """These bounds are guarantees, not speeds."""
    began = time.monotonic()
    yield
    assert time.monotonic() - began < seconds


def free_address():
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{sock.getsockname()[1]}"


def noise(nbytes=BULK, seed=0, dtype=np.uint8):
    """Random bits, so that floats include NaNs and a misplaced byte shows."""
    words = np.random.default_rng(seed).bit_generator.random_raw(nbytes // 8 + 1)
    whole = nbytes - nbytes % np.dtype(dtype).itemsize
    return words.view(np.uint8)[:whole].view(dtype).copy()


def assert_same(got, expected):
    """Equal bit for bit, in structure, types, dtypes and shapes."""
    __tracebackhide__ = True
    assert type(got) is type(expected), f"{type(got)} is not {type(expected)}"
    if isinstance(expected, np.ndarray):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), (got.dtype, got.shape)
        if expected.dtype.kind == "T":
            assert got.tolist() == expected.tolist()
        elif got.tobytes() != expected.tobytes():
            raise AssertionError("the bytes differ")
    elif isinstance(expected, dict):
        assert list(got) == list(expected), f"the keys are {list(got)}"
        for key in expected:
            assert_same(got[key], expected[key])
    elif isinstance(expected, list | tuple):
        for mine, theirs in zip(got, expected, strict=True):
            assert_same(mine, theirs)
    else:
        assert repr(got) == repr(expected), f"{got!r:.80} is not {expected!r:.80}"


async def eventually(check):
    """Wait until a function, or a coroutine function, returns something true."""
    deadline = time.monotonic() + patience()
    while True:
        result = check()
        if result := (await result if inspect.isawaitable(result) else result):
            return result
        assert time.monotonic() < deadline, "it never happened"
        await asyncio.sleep(0.005 * SLOW)


async def until_stat(node, name, expected):
    async def reached():
        return getattr(await node.stats(), name) == expected

    await eventually(reached)


async def until_connected(*nodes, peers):
    """Wait until each node has that many peers connected."""

    async def reached():
        every = [(await node.stats()).peers for node in nodes]
        return all(sum(peer.connected for peer in known) == peers for known in every)

    await eventually(reached)


async def until_wire(node, transport):
    """Wait until a transport carries the messages from a worker's first peer."""

    async def reached():
        return [peer.wire for peer in (await node.stats()).peers[:1]] == [transport]

    await eventually(reached)


def buffered(stats):
    return stats.buffered_bytes + stats.buffered_device_bytes


async def assert_nothing_held(*nodes):
    deadline = time.monotonic() + patience()
    for node in nodes:
        while True:
            stats = await node.stats()
            if not (buffered(stats) or stats.waiters or stats.leases or stats.values):
                break
            assert time.monotonic() < deadline, f"{node.name} still holds something: {stats}"
            await asyncio.sleep(0.005 * SLOW)


@asynccontextmanager
async def workers(*names, **settings):
    """Embedded workers that know those before them, and that must end with nothing held."""
    started = []
    try:
        for name in names:
            peers = {worker.name: worker.address for worker in started}
            started.append(await tx.Worker(name, peers=peers, **{"linger": 0} | settings))
        yield started
        await assert_nothing_held(*started)
    finally:
        for worker in reversed(started):
            await worker.close()


class Process:
    """A child Python whose output can be read line by line, and which never outlives its test."""

    def __init__(self, *arguments, env=None):
        paths = [ROOT, ROOT / "client", ROOT / "server", os.environ.get("PYTHONPATH")]
        pythonpath = os.pathsep.join(map(str, filter(None, paths)))
        self._errors = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        self.popen = subprocess.Popen(
            [sys.executable, "-u", *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
            env=os.environ | {"PYTHONPATH": pythonpath} | (env or {}),
        )
        self._lines = queue.SimpleQueue()
        threading.Thread(target=self._pump, daemon=True).start()

    def _pump(self):
        with self.popen.stdout:
            for line in self.popen.stdout:
                self._lines.put(line.rstrip("\n"))
        self._lines.put(None)

    @property
    def stderr(self):
        return Path(self._errors.name).read_text()

    def read_line(self, timeout=None):
        try:
            line = self._lines.get(timeout=timeout or 2 * patience())
        except queue.Empty:
            line = None
        assert line is not None, f"the process said nothing more:\n{self.stderr}"
        return line

    async def line(self, timeout=None):
        return await asyncio.to_thread(self.read_line, timeout)

    def tell(self, line=""):
        print(line, file=self.popen.stdin, flush=True)

    def wait(self):
        return self.popen.wait(2 * patience())

    async def succeeds(self):
        assert await asyncio.to_thread(self.wait) == 0, self.stderr

    def signal(self, number):
        self.popen.send_signal(number)

    def freeze(self):
        self.signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.popen.pid, os.WSTOPPED)

    def thaw(self):
        self.signal(signal.SIGCONT)

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.kill()
        if kind is not None:
            print(self.stderr, file=sys.stderr)
        self.popen.stdin.close()
        self._errors.close()


class Program(Process):
    """Runs source text, with the usual names imported and its arguments in `argv`."""

    PRELUDE = (
        "import asyncio, os, sys, time; import numpy as np; import tensorex as tx\n"
        "from tests.harness import *; argv = sys.argv[1:]\n"
    )

    def __init__(self, source, *arguments, env=None):
        super().__init__("-c", self.PRELUDE + textwrap.dedent(source), *arguments, env=env)


class Daemon(Process):
    """`tensorex serve`, ready once constructed. Keywords become flags."""

    COMMAND = ("-m", "tensorex_server")

    def __init__(self, name, *, peers=None, env=None, **flags):
        arguments = [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()]
        arguments += [f"--peer={peer}={address}" for peer, address in (peers or {}).items()]
        super().__init__(*self.COMMAND, "serve", name, *arguments, env=env)
        try:
            self.address = self.read_line().rpartition(" ")[2]
        except BaseException:
            self.kill()
            raise


@asynccontextmanager
async def nodes(through, *names, **settings):
    """The workers themselves, or a client of each."""
    async with workers(*names, **settings) as started, AsyncExitStack() as stack:
        if through == "workers":
            yield started
        else:
            yield [await stack.enter_async_context(tx.connect(each.address)) for each in started]
