"""Two guests as two hosts, with Soft-RoCE over the link between them."""

import itertools
import json
import subprocess
import time

import pytest
import safetensors.numpy
from huggingface_hub import hf_hub_download

from tests.harness import ROOT
from tests.rdma.roles import MIB, REPORT, SETTINGS, STREAM, fingerprints
from tests.slow.test_first_release import COMMIT

SECONDS = 600
pytestmark = pytest.mark.timeout(3 * SECONDS)
ROLES, SWAP = "tests.rdma.roles", "tests.rdma.swap"
_ports = itertools.count(7001)


@pytest.fixture
def addresses(guests):
    port = next(_ports)
    return [f"{guest.address}:{port}" for guest in guests]


def next_report(process):
    while not (line := process.read_line(SECONDS)).startswith(REPORT):
        pass
    return json.loads(line.removeprefix(REPORT))


def assert_swapped_by_rdma(*processes):
    for process in processes:
        facts = next_report(process)
        assert facts["received"] == {"rdma": facts["nbytes"]}
        assert facts["nbytes"] > 32 * MIB
        assert process.wait(SECONDS) == 0


def test_gpt2_crosses_bit_for_bit(guests, start, addresses, pytestconfig):
    tensors = safetensors.numpy.load_file(
        hf_hub_download("openai-community/gpt2", "model.safetensors")
    )
    assert len(tensors) == 160
    if not pytestconfig.getoption("--whole-model"):
        part = ("wpe.", "h.0.", "ln_f.")
        tensors = {name: each for name, each in tensors.items() if name.startswith(part)}
    path = guests.shared / "model.safetensors"
    safetensors.numpy.save_file(tensors, path)
    a, b = addresses
    sender = start(guests[0], ROLES, "send_model", a, path)
    assert next_report(sender) == {"ready": True}
    receiver = start(guests[1], ROLES, "receive_model", b, a)

    facts = next_report(receiver)
    nbytes = sum(each.nbytes for each in tensors.values())
    assert facts["tensors"] == fingerprints(tensors)
    assert facts["received"] == {"rdma": nbytes}
    assert (sender.wait(SECONDS), receiver.wait(SECONDS)) == (0, 0)
    print(f"{len(tensors)} tensors, {nbytes} bytes, in {facts['seconds']:.1f} s")


def test_clients_swap_values_through_daemons(guests, start, addresses):
    clients = []
    for own, other in ((0, 1), (1, 0)):
        flags = [f"--listen={addresses[own]}", f"--peer={'ab'[other]}={addresses[other]}"]
        flags += ["--transports=shm,rdma", f"--token={SETTINGS['token']}", "--connect-timeout=600"]
        start(guests[own], "tensorex_server", "serve", "ab"[own], *flags)
        clients.append(
            start(guests[own], ROLES, "swap_through_daemon", addresses[own], "ab"[other])
        )
    assert_swapped_by_rdma(*clients)


@pytest.mark.parametrize("other_user", ["nobody", "root"])
def test_a_user_with_8_mib_of_locked_memory_swaps_far_more(guests, start, addresses, other_user):
    limit = guests[0].run(["sh", "-c", "ulimit -l"], user="nobody").stdout
    assert int(limit) == 8 * 1024
    a, b = addresses
    assert_swapped_by_rdma(
        start(guests[0], ROLES, "swap_embedded", "a", a, "b", b, user="nobody"),
        start(guests[1], ROLES, "swap_embedded", "b", b, "a", a, user=other_user),
    )


def test_the_first_release_swaps_values_with_this_one(guests, start, addresses):
    """It knows nothing of paths or stripes."""
    archive, (a, b) = guests.shared / "release.tar", addresses
    packages = ("tensorex", "client", "server")
    export = ["git", "archive", "--prefix=release/", f"--output={archive}", COMMIT, *packages]
    subprocess.run(export, cwd=ROOT, check=True, timeout=SECONDS)
    assert guests[0].run(["tar", "-xf", archive, "-C", "/tmp"]).returncode == 0
    paths = "/tmp/release:/tmp/release/client:/tmp/release/server"
    command = ["python", "-P", ROOT / "tests/rdma/swap.py", "a", a, "b", b, "/tmp/release/"]
    first = guests[0].start(command, env={"PYTHONPATH": paths, "RDMA_TIMEOUT": "18"})
    try:
        assert first.read_line(SECONDS) == "ready", first.output
        this = start(guests[1], SWAP, "b", b, "a", a, ROOT)
        assert (first.wait(SECONDS), this.wait(SECONDS)) == (0, 0), first.output
    finally:
        first.kill()


def test_a_sender_killed_mid_read_fails_the_recv_and_its_successor_is_reached(
    guests, start, addresses
):
    a, b = addresses
    sender = start(guests[0], ROLES, "lend_ones", a, 384)
    receiver = start(guests[1], ROLES, "outlive_sender", b, a, 384)
    assert next_report(receiver) == {"reading": True}
    sender.kill()
    killed = time.monotonic()
    facts = next_report(receiver)
    assert time.monotonic() - killed < 20  # sooner than the transport's own watchdog
    assert "was lost" in facts["error"]
    assert not facts["finished"]

    successor = start(guests[0], ROLES, "lend_ones", a, 4)
    facts = next_report(receiver)
    assert facts == {"written_since": False, "again": 4 * MIB, "received": {"rdma": 4 * MIB}}
    assert (successor.wait(SECONDS), receiver.wait(SECONDS)) == (0, 0)


def test_a_channel_crosses_on_the_wire_and_its_receiver_sees_the_sender_killed(
    guests, start, addresses
):
    a, b = addresses
    sender = start(guests[0], ROLES, "stream_for_ever", a)
    assert next_report(sender) == {"ready": True}
    receiver = start(guests[1], ROLES, "outlive_stream", b, a)
    facts = next_report(receiver)
    assert facts == {"received": {"rdma": sum(STREAM)}, "grpc_frames": 0, "regrows": 2}
    sender.kill()
    killed = time.monotonic()
    assert "was lost" in next_report(receiver)["error"]
    assert time.monotonic() - killed < 20
    assert receiver.wait(SECONDS) == 0
