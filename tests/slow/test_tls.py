"""The conformance suite again, with a certificate for every node."""

import subprocess
import sys

import pytest

from tests.harness import ROOT


@pytest.mark.timeout(300)
def test_tcp_conforms_under_tls():
    suite = [sys.executable, "-m", "pytest", "-q", "tests/conformance", "--tls", "--transports=tcp"]
    assert subprocess.run(suite, cwd=ROOT).returncode == 0
