"""Runs pytest inside a guest: the conformance suite, and the tests under guest/."""

from xml.etree import ElementTree

import pytest

SECONDS = 1800
pytestmark = pytest.mark.timeout(SECONDS + 600)

# Soft-RoCE cannot reach the simulated GPU, so these are staged. The whole suite is too slow.
STAGED = "takes_the_chosen_path or every_pairing or both_directions or (follows and not small)"
SIMULATED = ["--medium=simulated", "-k", STAGED]
# Between daemons each test of blocks takes three times as long, so two stand for the rest.
ON_HOST = ["-k", "not (test_blocks.py and daemons) or (cache_to_cache and rdma-pages) or ranks"]

APART = {"limits": "tests/rdma/guest/test_limits.py", "two": "tests/rdma/guest/test_two_devices.py"}

SUITES = {
    "conformance": ("root", ["tests/conformance", "--transports=rdma", *ON_HOST]),
    "staged_gpu": ("root", ["tests/conformance", "--transports=rdma", *SIMULATED]),
    "transport": ("root", ["tests/rdma/guest", *(f"--ignore={path}" for path in APART.values())]),
    "two_devices": ("root", [APART["two"]]),
    "limits": ("nobody", [APART["limits"]]),
}


@pytest.mark.parametrize("suite", SUITES)
def test_suite_passes_in_a_guest(guests, start, suite):
    user, arguments = SUITES[suite]
    report = guests.shared / f"{suite}.xml"
    options = ["-p", "no:cacheprovider", "--slow-factor=10", "--durations=5", "--tb=short"]
    command = ["pytest", *arguments, *options, f"--junitxml={report}"]
    assert start(guests[0], *command, user=user).wait(SECONDS) == 0, guests[0].console()
    totals = ElementTree.parse(report).find("testsuite").attrib
    assert int(totals["tests"]) > 0
    assert int(totals["skipped"]) == 0
