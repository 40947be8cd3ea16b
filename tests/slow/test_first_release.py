"""This checkout and the first release understand each other, in every pairing of their parts."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from tests.harness import ROOT, Daemon, Process

pytestmark = pytest.mark.timeout(180)

COMMIT = "c8e04b0ed7cdfdbc19a9736df19814ac0ba2bcfd"
# Without -P, the working directory would come first on the path, and with it this checkout.
CHILD = ("-P", "-m", "tests.slow.release_child")

# For each of two ends: its worker's version, and its client's if the worker is a daemon.
PAIRINGS = {
    "workers": [("old", None), ("new", None)],
    "old-client-of-new-daemon": [("new", "old"), ("new", None)],
    "new-client-of-old-daemon": [("old", "new"), ("old", None)],
    "daemons": [("old", "old"), ("new", "new")],
}
SCENARIOS = [
    "values",
    "objects",
    "pool_memory",
    "channel",
    "broken_channel",
    "expired",
    "versions",
    "wildcards",
    "abort",
]


class ReleaseDaemon(Daemon):
    COMMAND = CHILD


class Node(Process):
    """A worker or a client in a child process, which runs functions of release_scenarios.py."""

    def __init__(self, name, *arguments, env):
        super().__init__(*CHILD, *arguments, env=env)
        self.name = name

    def begin(self, function, *arguments):
        self.tell(json.dumps([function, *arguments]))

    def reply(self):
        return json.loads(self.read_line())

    def call(self, function, *arguments):
        self.begin(function, *arguments)
        reply = self.reply()
        assert "error" not in reply, reply["error"]
        return reply["result"]


def run(*command, failure):
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    if done.returncode:
        pytest.fail(f"{failure}\n{done.stdout}{done.stderr}", pytrace=False)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Where each version's packages are."""
    scratch = tmp_path_factory.mktemp("release")
    source, installed = scratch / "source.tar.gz", scratch / "installed"
    run(
        *("git", "archive", "--prefix=tensorex/", f"--output={source}", COMMIT),
        failure=f"git cannot read the first release, {COMMIT[:7]}. "
        "This test needs the history: in a shallow clone, run `git fetch --unshallow`.",
    )
    run(
        *(sys.executable, "-m", "pip", "install", "--no-deps", "--target", installed, source),
        failure="pip cannot install the first release.",
    )
    return {"old": [installed], "new": [ROOT, ROOT / "client", ROOT / "server"]}


@pytest.fixture(scope="module", params=["default", "tcp"])
def transports(request):
    return request.param


@pytest.fixture(scope="module")
def start(folders, transports):
    def environment(version):
        expected = os.pathsep.join(map(str, folders[version]))
        # The root comes last, for the tests' own modules.
        env = {"EXPECTED_FOLDERS": expected, "PYTHONPATH": f"{expected}{os.pathsep}{ROOT}"}
        return env if transports == "default" else env | {"TENSOREX_TRANSPORTS": transports}

    @contextmanager
    def start(name, worker, client=None):
        with ExitStack() as stack:
            arguments = ("worker", name)
            if client:
                daemon = stack.enter_context(ReleaseDaemon(name, env=environment(worker)))
                arguments = ("client", daemon.address)
            node = stack.enter_context(Node(name, *arguments, env=environment(client or worker)))
            node.address = node.read_line()
            yield node

    return start


@pytest.fixture(scope="module", params=PAIRINGS)
def ends(request, start):
    first, second = PAIRINGS[request.param]
    with start("a:1", *first) as a, start("b:1", *second) as b:
        a.call("add_peer", b.name, b.address)
        yield a, b


def play(scenario, sender, receiver, name):
    receiver.begin(f"recv_{scenario}", sender.name, name)
    sender.begin(f"send_{scenario}", receiver.name, name)
    # Both replies are read before either is judged, so that the next test gets its own.
    replies = {node: node.reply() for node in (sender, receiver)}
    errors = [f"{n.name}: {r['error']}{n.stderr}" for n, r in replies.items() if "error" in r]
    if errors:
        pytest.fail("\n".join(errors), pytrace=False)


@pytest.mark.parametrize("direction", ["a-to-b", "b-to-a"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_versions_work_together(ends, scenario, direction):
    sender, receiver = ends if direction == "a-to-b" else reversed(ends)
    play(scenario, sender, receiver, f"{scenario}/{direction}")


def test_the_versions_do_not_fall_back_to_a_slower_transport(ends, transports):
    expected = {"shm", "cma"} if transports == "default" else {transports}
    for sender, receiver in (ends, reversed(ends)):
        play("pool_memory", sender, receiver, f"transport/{sender.name}")
        used = receiver.call("transports_used")
        assert used
        assert set(used) <= expected


def test_the_first_release_says_to_upgrade_for_a_dtype_that_it_lacks(start):
    with start("a:1", "new") as a, start("b:1", "old") as b, start("c:1", "old", "new") as c:
        a.call("add_peer", b.name, b.address)
        a.call("send_float4", b.name)
        b.begin("recv_float4", a.name)
        c.begin("send_float4", c.name)
        for refusing in (b, c):
            assert "upgrade tensorex to read this value" in refusing.reply()["error"]


@pytest.mark.parametrize(("outer", "middle"), [("old", "new"), ("new", "old")])
def test_an_abort_passes_through_a_worker_of_the_other_version(start, outer, middle):
    with start("a:1", outer) as a, start("b:1", middle) as b, start("c:1", outer) as c:
        a.call("add_peer", b.name, b.address)
        play("abort", a, b, "before c joined")
        c.call("add_peer", b.name, b.address)
        c.call("recv_abort", a.name, "before c joined")
        play("abort", a, c, "from a")
        play("abort", c, a, "from c")
        # Or the aborts might have gone straight across.
        assert a.call("connected_peers") == c.call("connected_peers") == [b.name]
