"""Runs some cases of the fault suite on `rdma`, inside a guest."""

from xml.etree import ElementTree

import pytest

SECONDS = 1200

# Emulation is slow, so these stand for all: each fault and kind of call, mostly while the device
# is at work. Those that wait the longest go first.
CASES = [
    "freeze-receiver-mid_payload-lent",
    "freeze-sender-mid_payload-fetch",
    "freeze-sending_client-offered-keyed",
    "replace-receiver-pushed-channel",
    "kill-sender-mid_payload-keyed",
    "restart-receiving_daemon-mid_payload-keyed",
]


@pytest.mark.timeout(SECONDS + 600)
def test_faults_are_survived_in_a_guest(guests, start, pytestconfig):
    chosen = [f"--case={case}-rdma" for case in CASES]
    least = len(chosen)
    if named := pytestconfig.getoption("--fault-cases"):
        chosen, least = ["--transports=rdma", "-k", named], 1
    report = guests.shared / "faults.xml"
    options = ["-p", "no:cacheprovider", "--slow-factor=10", f"--junitxml={report}"]
    process = start(guests[0], "pytest", "tests/faults", *chosen, *options, user="root")
    assert process.wait(SECONDS) == 0, guests[0].console()
    totals = ElementTree.parse(report).find("testsuite").attrib
    assert int(totals["tests"]) >= least and int(totals["skipped"]) == 0
