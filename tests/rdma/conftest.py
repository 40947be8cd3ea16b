"""Boots two guests for the whole suite. A test that is skipped counts as failed."""

import compileall

import pytest

from tensorex.memory.allocator import Allocator
from tensorex.memory.regions import total_size
from tests.harness import ROOT
from tests.rdma import launcher
from tests.rdma.lab.guest import Guests, own_pyverbs

collect_ignore = ["guest"]  # test_one_host.py names that folder to a pytest inside a guest


def pytest_addoption(parser):
    parser.addoption("--whole-model", action="store_true", help="move all of GPT-2 over RDMA")
    parser.addoption("--fault-cases", help="the fault suite's cases to run, as for -k")


def pytest_report_header():
    return f"pyverbs: {own_pyverbs() or 'from Debian'}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _refuse_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _refuse_skip((yield))


def _refuse_skip(report):
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"RDMA tests may not skip: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def guests():
    for package in ("tensorex", "client", "server"):  # compiling is slow under emulation
        compileall.compile_dir(ROOT / package, quiet=1)
    with Guests(count=2) as booted:
        for server in [guest.start(["python", "-m", launcher.__name__]) for guest in booted]:
            assert server.read_line(600) == "ready", server.output
        yield booted


@pytest.fixture
def start():
    """Starts a Python module in a guest, and kills it when the test ends."""
    started = []

    def start(guest, module, *arguments, user=None):
        argv = ["python", "-I", "-S", launcher.__file__, module, *map(str, arguments)]
        # An emulated peer can be silent for longer than the default half second.
        started.append(guest.start(argv, user=user, env={"RDMA_TIMEOUT": "18"}))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait(60)
        print(f"$ {' '.join(process.argv[4:])}\n{process.output}")


@pytest.fixture
def copied(monkeypatch):
    """The sizes of the copies that either worker makes outside the transport."""
    sizes, copy = [], Allocator.copy

    def counting(allocator, sources, targets):
        sizes.append(total_size(sources))
        return copy(allocator, sources, targets)

    monkeypatch.setattr(Allocator, "copy", counting)
    return sizes
