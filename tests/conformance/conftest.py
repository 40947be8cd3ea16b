"""Runs each test on every transport, between embedded workers and between clients of daemons."""

from contextlib import AsyncExitStack
from dataclasses import dataclass

import pytest

import tensorex as tx
from tests.harness import assert_nothing_held, workers
from tests.media import Host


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


def pytest_generate_tests(metafunc):
    if "transport" in metafunc.fixturenames:
        names = metafunc.config.getoption("--transports").split(",")
        metafunc.parametrize("transport", names, scope="session")


@pytest.fixture(scope="session")
def medium():
    return Host()


@pytest.fixture(scope="session")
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
