"""Plays the chosen cases ahead of their tests, many at once, since they mostly wait."""

import gc
import os
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from statistics import median

import pytest

from tests.faults import cases, scenario
from tests.faults.cast import FORK, Cores, die_with_parent

CORES = len(os.sched_getaffinity(0))
CASES_AT_ONCE = min(12 * CORES, 32)
_cores = Cores(CORES)
_delays = defaultdict(list)


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="not only a covering set")
    parser.addoption("--case", action="append", help="only this one, named as its test is")


def _chosen(config):
    if names := config.getoption("--case"):
        return [cases.Case(*name.split("-")) for name in names]
    named = config.getoption("--transports")
    everything = cases.every_case(named.split(",") if named else cases.TRANSPORTS)
    return everything if config.getoption("--every-case") else cases.covering(everything)


def pytest_generate_tests(metafunc):
    metafunc.parametrize("case", _chosen(metafunc.config), ids=str)


def _play(case):
    return scenario.play(case, _cores)


@pytest.fixture(scope="session")
def plays(request, private_settings):
    chosen = [item.callspec.params["case"] for item in request.session.items]
    gc.freeze()  # or each child's first collection copies every page
    with ProcessPoolExecutor(min(CASES_AT_ONCE, len(chosen)), FORK, die_with_parent) as pool:
        yield {case: pool.submit(_play, case) for case in chosen}
        pool.shutdown(cancel_futures=True)


@pytest.fixture
def delays(case):
    """Where a test leaves the times that its survivors took to notice."""
    victim = "client" if case.hits_client else "worker"
    return _delays[f"a {'frozen' if case.freezes else 'killed'} {victim}"]


def pytest_terminal_summary(terminalreporter):
    for victim, seconds in sorted(_delays.items()):
        if seconds:
            terminalreporter.write_line(
                f"noticed {victim} in {median(seconds):.2f} s (median of {len(seconds)} cases), "
                f"{max(seconds):.2f} s at worst"
            )
    terminalreporter.write_line(f"load average {os.getloadavg()[0]:.1f} on {CORES} cores")
