"""Runs each test on every transport, between embedded workers and between clients of daemons."""

from contextlib import AsyncExitStack
from dataclasses import dataclass

import pytest

import tensorex as tx
from tests.harness import assert_nothing_held, workers
from tests.media import Host, open_medium


@dataclass
class Pair:
    """Worker `a` sends and `b` receives. Values are written in NumPy, and moved in the medium."""

    a: tx.Node
    b: tx.Node
    transport: str
    medium: Host

    def send(self, value, name="x", **options):
        return self.a.send(name, value, to="b", **options)

    def recv(self, name="x", **options):
        return self.b.recv(name, src="a", **self.medium.landing | options)

    def place(self, tree):
        return self.medium.place(tree)

    def fetch(self, tree):
        return self.medium.fetch(tree)

    async def cross(self, tree):
        await self.send(self.place(tree))
        return self.fetch(await self.recv())


HOST_TRANSPORTS = ["shm", "cma", "tcp", "grpc"]
# Staging is one mechanism, so by default two transports stand for all on the simulated GPU.
DEFAULTS = {"host": HOST_TRANSPORTS, "simulated": ["cuda_ipc", "tcp"]}


def pytest_generate_tests(metafunc):
    medium, named = (metafunc.config.getoption(name) for name in ("--medium", "--transports"))
    runs = DEFAULTS
    if medium or named:
        medium = medium or "host"
        everything = HOST_TRANSPORTS if medium == "host" else ["cuda_ipc", *HOST_TRANSPORTS]
        runs = {medium: named.split(",") if named else everything}
    paths = [(medium, transport) for medium, names in runs.items() for transport in names]
    metafunc.parametrize("path", paths, ids="-".join, scope="package")


def pytest_collection_modifyitems(items):
    items[:] = [
        item
        for item in items
        if not (item.get_closest_marker("gpu_only") and item.callspec.params["path"][0] == "host")
    ]


@pytest.fixture(scope="package")
def transport(path):
    return path[1]


@pytest.fixture(scope="package")
def medium(path):
    with open_medium(path[0]) as opened:
        yield opened


@pytest.fixture(scope="package")
def daemons(transport, medium):
    flags = {"transports": ",".join(medium.transports(transport))}
    with medium.daemon("a", **flags) as a, medium.daemon("b", peers={"a": a.address}, **flags) as b:
        yield a, b
        assert "Traceback" not in a.stderr + b.stderr


@pytest.fixture(params=["embedded", "daemons"])
async def pair(request, transport, medium, daemons, caplog):
    transports = medium.transports(transport)
    async with AsyncExitStack() as stack:
        if request.param == "embedded":
            a, b = await stack.enter_async_context(workers("a", "b", transports=transports))
        else:
            a, b = [
                await stack.enter_async_context(tx.connect(each.address, transports=transports))
                for each in daemons
            ]
        try:
            yield Pair(a, b, transport, medium)
            await assert_nothing_held(a, b)
        finally:
            for node in (a, b):  # so that one failure does not spoil the shared daemons
                await node.cleanup(None)
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]
