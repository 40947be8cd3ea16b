"""`tensorex doctor` on Soft-RoCE."""

import json

import pytest

from tensorex.quantities import KIB, MIB

SECONDS = 400
pytestmark = pytest.mark.timeout(3 * SECONDS)
DOCTOR = ("doctor", "--transports=rdma", "--json", f"--timeout={SECONDS}")
REACHABLE_GPU = """
import os
os.environ["SIMULATED_PEER_MEMORY"] = "1"
from tests.simulated import simulate
(simulation := simulate()).__enter__()
"""


def finding(process, status):
    assert process.wait(SECONDS) == status, process.output
    report, _ = json.JSONDecoder().raw_decode(process.output, process.output.index("{"))
    return report["transports"]["rdma"]


def test_rdma_works_until_the_locked_memory_limit_is_tiny(guests, start):
    usual, tiny = [
        start(guest, "tests.rdma.limited", limit, guests.shared, *DOCTOR, user="nobody")
        for guest, limit in zip(guests, (8 * MIB, 16 * KIB), strict=True)
    ]
    facts = finding(usual, 0)["facts"]
    device = facts["devices"][0]
    assert (device["name"], device["port"], device["link"]) == ("rxe0", 1, "RoCE v2")
    assert device["gid"] == str(guests[0].address)
    assert facts["variables"]["RDMA_TIMEOUT"] == "18"
    assert "tensors over 2 MiB are copied" in facts["staging"]
    assert "not tried: GPU tensors need CuPy" in facts["gpudirect"][0]

    found = finding(tiny, 1)
    assert "(RLIMIT_MEMLOCK) is 16 KiB: raise it with `ulimit -l unlimited`" in found["reason"]
    assert (found["facts"]["memlock_bytes"], found["facts"]["memlock_applies"]) == (16 * KIB, True)


def test_the_method_of_gpudirect_is_named(guests, start):
    (folder := guests.shared / "reachable_gpu").mkdir()
    (folder / "sitecustomize.py").write_text(REACHABLE_GPU)
    facts = finding(start(guests[0], "tests.rdma.limited", 8 * MIB, folder, *DOCTOR), 0)["facts"]
    assert facts["gpudirect"] == ["GPUDirect works between cuda:0 and rxe0 by peer memory"]
    assert not facts["memlock_applies"] and "staging" not in facts
