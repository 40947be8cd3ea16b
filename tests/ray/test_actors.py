"""The Ray example on a real Ray, in a namespace that has only loopback. Run by scripts/test-ray."""

import tempfile

import pytest

from tests.harness import ROOT, Process
from tests.namespaces import Namespace


@pytest.mark.timeout(180)
def test_actors_exchange_tensors():
    # Not `tmp_path`, which is too long for Ray's Unix sockets.
    with Namespace() as host, tempfile.TemporaryDirectory() as folder:
        env = {
            "RAY_ADDRESS": "local",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this binds it to loopback
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TMPDIR": folder,
        }
        with host.start(Process, ROOT / "client/examples/ray_actors.py", env=env) as example:
            steps = []
            while len(steps) < 3:
                if (line := example.read_line(120)).startswith("step"):  # Ray prints here too
                    steps.append(line)
            assert example.wait() == 0, example.stderr
    assert steps == [f"step {n}: the mean rewards are {[n + 0.0, n + 10.0]}" for n in range(3)]
