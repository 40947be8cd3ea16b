"""The tables of messages and states are whole, and the modules keep to their layout."""

import ast
from collections import Counter
from graphlib import TopologicalSorter

import pytest

from tensorex.net.managers import Managers
from tensorex.net.session import Session
from tensorex.protocol import states
from tensorex.protocol.messages import HANDLERS, UNHANDLED
from tensorex.transfer.inbound import Inbound
from tensorex.transfer.outbound import Outbound
from tensorex.v1.worker_pb2 import Message
from tensorex_server.rpc.handlers import DaemonHandlers, WorkerHandlers
from tests.harness import ROOT

PACKAGES = [ROOT / "tensorex", ROOT / "client/tensorex_client", ROOT / "server/tensorex_server"]
MODULES = {
    ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for package in PACKAGES
    for path in package.rglob("*.py")
}


def test_every_message_is_listed_with_a_handler_that_exists():
    fields = {field.name for field in Message.DESCRIPTOR.oneofs_by_name["body"].fields}
    assert fields == {name for name in HANDLERS if isinstance(name, str)} | UNHANDLED
    owners = [Session, Managers, Inbound, Outbound, WorkerHandlers, DaemonHandlers]
    methods = {f"{owner.__name__}.{name}" for owner in owners for name in vars(owner)}
    assert methods.issuperset(HANDLERS.values())


def test_every_state_can_be_reached_and_can_end():
    def reached_from(*starts):
        found = set(starts)
        while more := {to for each in found for to in states.TRANSITIONS[each].values()} - found:
            found |= more
        return found

    assert reached_from(states.QUEUED) == set(states.HeldState)
    assert reached_from(states.DEFERRED) == set(states.LeaseState)
    for state in states.TRANSITIONS:
        assert any(not states.TRANSITIONS[each] for each in reached_from(state))


def test_a_move_that_the_table_lacks_is_refused():
    record = states.Record()
    record.state = states.OFFERED
    with pytest.raises(AssertionError, match=r"FORWARD .* OFFERED"):
        record.advance(states.FORWARD)


def imports_of(path):
    """Wherever they stand, also in a function or under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in MODULES else node.module


def test_no_imports_go_in_a_circle():
    graph = {name: set(imports_of(path)) & MODULES.keys() for name, path in MODULES.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


def test_no_folder_has_more_than_fifteen_modules():
    assert max(Counter(path.parent for path in MODULES.values()).values()) <= 15
