"""This checkout and the first release understand each other, in every pairing of their parts."""

import itertools
import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest

from tensorex.transports.tcp.striping import BASE_CONNECTIONS
from tests.harness import ROOT, Daemon, Process, patience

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
    "blocks",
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


@contextmanager
def started(folders, transports, name, worker, client=None):
    def environment(version):
        expected = os.pathsep.join(map(str, folders[version]))
        # The root comes last, for the tests' own modules.
        env = {"EXPECTED_FOLDERS": expected, "PYTHONPATH": f"{expected}{os.pathsep}{ROOT}"}
        return env if transports == "default" else env | {"TENSOREX_TRANSPORTS": transports}

    with ExitStack() as stack:
        arguments = ("worker", name)
        if client:
            daemon = stack.enter_context(ReleaseDaemon(name, env=environment(worker)))
            arguments = ("client", daemon.address)
        node = stack.enter_context(Node(name, *arguments, env=environment(client or worker)))
        node.address = node.read_line()
        yield node


@pytest.fixture(scope="module")
def start(folders, transports):
    return partial(started, folders, transports)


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


@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("transport", ["shm", "cma", "grpc"])
def test_blocks_cross_each_other_transport(folders, transport, pairing):
    first, second = PAIRINGS[pairing]
    with (
        started(folders, transport, "a:1", *first) as a,
        started(folders, transport, "b:1", *second) as b,
    ):
        a.call("add_peer", b.name, b.address)
        for sender, receiver in ((a, b), (b, a)):
            play("blocks", sender, receiver, sender.name)
            assert receiver.call("transports_used") == [transport]


@pytest.mark.parametrize("dialler", ["old", "new"])
def test_the_first_release_gets_no_extra_tcp_connections(folders, monkeypatch, dialler):
    monkeypatch.setenv("TENSOREX_TCP_CONNECTIONS", "16")
    with started(folders, "tcp", "a:1", "old") as old, started(folders, "tcp", "b:1", "new") as new:
        caller, called = (old, new) if dialler == "old" else (new, old)
        caller.call("add_peer", called.name, called.address)
        for sender, receiver in ((old, new), (new, old)):
            play("large", sender, receiver, sender.name)
            assert sender.call("connections_served") == BASE_CONNECTIONS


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


@pytest.fixture(scope="module")
def job(start):
    """Sources and readers, each named for its worker's version and then its client's."""
    kinds = {
        "old:1": ("old",),
        "old:2": ("old",),
        "new:1": ("new",),
        "new:2": ("new",),
        "new_reader:1": ("new",),
        "old_reader:1": ("old",),
        "old_new:1": ("old", "new"),
        "new_old:1": ("new", "old"),
        "new_new:1": ("new", "new"),
    }
    with ExitStack() as stack:
        nodes = {name: stack.enter_context(start(name, *kind)) for name, kind in kinds.items()}
        for reader, source in itertools.product(list(kinds)[4:], list(kinds)[:4]):
            nodes[reader].call("add_peer", source, nodes[source].address)
        yield nodes


@contextmanager
def namesakes(name, sources, reader):
    """Each source has sent a value under the name, and no call in the block may take it."""
    for source in sources:
        source.call("send_namesake", reader.name, name)
    yield
    for source in sources:
        reader.call("recv_namesake", source.name, name)
        source.call("unpublish", name)


@pytest.mark.parametrize("read", ["fetch_rows", "open_rows", "fetch_rows_with_base"])
@pytest.mark.parametrize(
    ("reader", "src"),
    [
        ("new_reader:1", ["old:1"]),
        ("new_reader:1", ["old:1", "old:2"]),
        ("new_new:1", ["old:1", "old:2"]),
        ("old_new:1", ["old:1", "old:2"]),
        ("old_new:1", ["new:1", "new:2"]),
        ("old_new:1", ["new:1", "old:1"]),
    ],
    ids=lambda each: each if isinstance(each, str) else "+".join(each),
)
def test_a_newer_reader_gets_versions_from_and_through_the_first_release(
    job, reader, src, read, request
):
    reader, sources, name = job[reader], [job[each] for each in src], request.node.name
    with namesakes(name, sources, reader):
        for rank, source in enumerate(sources):
            source.call("publish_rows", name, 1, rank, len(src))
        reader.begin(read, name, src, 2)
        for rank, source in enumerate(sources):
            source.call("publish_rows", name, 2, rank, len(src))
        reply = reader.reply()
        assert "error" not in reply, reply["error"]


@pytest.mark.parametrize("read", ["fetch_rows", "open_rows", "fetch_rows_with_base"])
def test_a_group_passes_through_a_daemon_of_the_first_release(job, read, request):
    reader, source, name = job["old_new:1"], job["new:1"], request.node.name
    with namesakes(name, [source], reader):
        for version, rank in itertools.product((1, 2), (0, 1)):
            source.call("publish_rows", name, version, rank, 2, "run")
        reader.call(read, name, source.name, 2)
        assert reader.call("list_versions", name, source.name) == [1, 2]


def refusal(node, function, *arguments):
    node.begin(function, *arguments)
    return node.reply()["error"].splitlines()[-1]


def test_a_daemon_of_the_first_release_must_be_upgraded_to_keep_a_group(job):
    client = job["old_new:1"]
    with namesakes("kept", [client], client):
        client.call("publish_rows", "kept", 1, 0, 1)
        message = refusal(client, "publish_rows", "kept", 2, 0, 1, "run")
        assert re.search("the daemon at .* is too old to keep .* group: upgrade", message)
        assert client.call("fetch_newest", "kept", client.name) == 1


def test_a_daemon_of_the_first_release_must_be_upgraded_to_keep_a_lent_version(job):
    client = job["old_new:1"]
    with namesakes("lent", [client], client):
        client.call("publish_rows", "lent", 0, 0, 1)
        message = refusal(client, "lend_blocks", "lent", 1)
        assert re.search("the daemon at .* is too old to keep .* lent: upgrade", message)
        assert client.call("fetch_newest", "lent", client.name) == 0


@pytest.mark.parametrize("src", ["new:1", ["new:1", "new:2"]], ids=["one", "two"])
@pytest.mark.parametrize("reader", ["old_reader:1", "new_old:1"])
def test_an_old_reader_of_a_lent_version_must_be_upgraded(job, reader, src, request):
    reader, name = job[reader], request.node.name
    sources = [job[each] for each in ([src] if isinstance(src, str) else src)]
    with namesakes(name, sources, reader):
        for source in sources:
            source.call("lend_blocks", name, 1)
        message = refusal(reader, "fetch_newest", name, src)
        assert re.search("the reader is too old to fetch .* lent: upgrade", message), message
        assert not any(source.call("lend_returns", name, 0.1) for source in sources)
    assert all(source.call("lend_returns", name, 0) for source in sources)


@pytest.mark.parametrize("readers", [1, 2])
@pytest.mark.parametrize("how", ["fetch", "open"])
def test_a_read_through_a_daemon_of_the_first_release_counts(job, how, readers, request):
    reader, source, name = job["old_new:1"], job["new:1"], request.node.name
    with namesakes(name, [source], reader):
        source.call("lend_blocks", name, readers)
        for _ in range(readers):
            assert not source.call("lend_returns", name, 0.1)
            reader.call("read_blocks", name, source.name, how)
        assert source.call("lend_returns", name, patience() / 2)
        assert "has withdrawn it" in refusal(reader, "read_blocks", name, source.name, how)


@pytest.mark.parametrize(
    ("reader", "function", "src", "problem"),
    [
        ("old_reader:1", "fetch_newest", "new:1", "the reader is too old to fetch"),
        ("old_reader:1", "fetch_newest", ["new:1", "new:2"], "the reader is too old to fetch"),
        ("new_old:1", "fetch_newest", "new:1", "the reader is too old to fetch"),
        ("new_reader:1", "list_versions", "old:1", "old:1 is too old to list"),
        ("new_new:1", "list_versions", "old:1", "old:1 is too old to list"),
        ("old_new:1", "list_versions", "old:1", "old:1 is too old to list"),
        ("new_reader:1", "fetch_newest", "old:*", "old:1 is too old to list"),
        ("old_new:1", "fetch_newest", "new:*", "the daemon at .* is too old to find"),
        ("old_new:1", "list_versions", "new:*", "the daemon at .* is too old to find"),
    ],
    ids=lambda each: each if isinstance(each, str) else "+".join(each),
)
def test_what_the_first_release_lacks_says_to_upgrade(job, reader, function, src, problem, request):
    reader, name, is_new = job[reader], request.node.name, "new" in str(src)
    sources = [job[f"{'new' if is_new else 'old'}:{task}"] for task in (1, 2)]
    with namesakes(name, sources, reader):
        for rank, source in enumerate(sources):
            source.call("publish_rows", name, 1, rank, 2, "run" if is_new else None)
        message = refusal(reader, function, name, src).replace(name, "")
        assert re.search(f"{problem} [a-z ]*: upgrade its tensorex", message), message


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
