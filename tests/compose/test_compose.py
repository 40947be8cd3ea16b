"""docker-compose.yml does what docs/compose.md says, on a real engine."""

import json
import os
import re
import signal
from contextlib import contextmanager
from datetime import datetime

import pytest

from tests.compose.engine import BASE_IMAGE, wait_until

# The first test to run also downloads the engine and builds the image.
pytestmark = pytest.mark.timeout(1500)

IMAGE = "tensorex-demo"
WORKERS = [f"tensorex-worker-{task}-1" for task in range(3)]
CLIENTS = [f"tensorex-client-{task}-1" for task in range(3)]
TOKEN = "/home/tensorex/.config/tensorex/token"
ROUNDS = 20


@contextmanager
def demo(docker, tmp_path):
    """A plain `docker compose up`, from its first client's start to Ctrl-C."""
    path = tmp_path / "output"
    try:
        with (
            path.open("w") as output,
            docker.start("compose", "up", stdout=output, stderr=output, process_group=0) as up,
        ):

            def started():
                assert up.poll() is None
                return all(f"{client} Started" in path.read_text() for client in CLIENTS)

            wait_until(started, 600)
            yield
            assert up.poll() is None, "it stays attached to the workers"
            os.killpg(up.pid, signal.SIGINT)
            up.wait(60)
        assert [docker.inspect(worker)["State"]["ExitCode"] for worker in WORKERS] == [0, 0, 0]
        assert docker("ps", "--quiet") == ""
    finally:
        print(path.read_text())
        docker("compose", "down", "--volumes")


def assert_clients_succeed(docker):
    clients = docker("compose", "ps", "-aq", "client-0", "client-1", "client-2").split()
    assert docker("wait", *clients).split() == ["0", "0", "0"]
    for client, mebibytes in zip(CLIENTS, [16, 48, 48], strict=True):
        log = docker("logs", client)
        assert f"verified every byte of {ROUNDS} rounds, {ROUNDS * mebibytes} MiB" in log
        assert len(re.findall(r"\d GB/s", log)) == 2


def test_the_demo_runs_closed_and_unprivileged(docker, tmp_path):
    with demo(docker, tmp_path):
        assert_clients_succeed(docker)
        for name in WORKERS + CLIENTS:
            container = docker.inspect(name)
            assert container["Config"]["User"] == "10001:10001"
            assert not container["HostConfig"]["PortBindings"]
        for worker in WORKERS:
            assert docker.inspect(worker)["State"]["Health"]["Status"] == "healthy"
            assert docker("exec", worker, "stat", "--format=%u", "/proc/1") == "10001\n"

        call = "import tensorex as tx; print(tx.blocking.connect('worker-0:7001', %s).name)"
        outsider = ("run", "--rm", "--network=tensorex_default", IMAGE, "python", "-c")
        for arguments in ("insecure=True", ""):  # no token, and one of its own making
            status, _, errors = docker.run(*outsider, call % arguments)
            assert status == 1 and "UnauthenticatedError" in errors, errors
        token = docker("exec", WORKERS[0], "cat", TOKEN).strip()
        assert docker(*outsider, call % f"token={token!r}") == "node\n"

        docker("start", *CLIENTS)  # on workers that still hold the first run's versions
        assert docker("wait", *CLIENTS).split() == ["0", "0", "0"]


@pytest.mark.parametrize(
    ("worker", "commands"),
    [(WORKERS[1], ["restart"]), (WORKERS[0], ["kill", "start"])],
    ids=["a follower's is restarted", "the publisher's is killed"],
)
def test_the_demo_survives_a_workers_restart(docker, tmp_path, worker, commands):
    with demo(docker, tmp_path):
        wait_until(lambda: "round 3 of" in docker("logs", CLIENTS[0]), 120)
        for command in commands:
            docker(command, worker)
        assert_clients_succeed(docker)

        restarted = datetime.fromisoformat(docker.inspect(worker)["State"]["StartedAt"])
        stamps = re.findall(r"(\S+) round \d+ of", docker("logs", "--timestamps", CLIENTS[0]))
        before = sum(datetime.fromisoformat(stamp) < restarted for stamp in stamps)
        print(f"{worker} came back after {before} of {len(stamps)} rounds")
        assert 3 <= before < len(stamps) == ROUNDS


@pytest.fixture(scope="module")
def image(docker):
    docker("compose", "build")
    return IMAGE


def test_the_image_is_small_and_has_pyverbs_and_no_token(docker, image):
    size, base = (docker.inspect(name)["Size"] for name in (image, BASE_IMAGE))
    print(f"the image has {size / 1e6:.0f} MB, of which {base / 1e6:.0f} MB are its base")
    assert size < 350e6
    load = (
        "from tensorex.transports.rdma.device.verbs import library; print(library().QP.__module__)"
    )
    assert docker("run", "--rm", image, "python", "-c", load) == "pyverbs.qp\n"
    assert docker("run", "--rm", image, "find", "/home/tensorex/.config", "-type", "f") == ""


def test_the_health_check_fails_without_a_worker(docker, image):
    check = ("--env=TENSOREX_LISTEN=0.0.0.0:7001", image, "python", "healthcheck.py")
    status, _, errors = docker.run("run", "--rm", *check)
    assert status == 1 and "Connection refused" in errors, errors


@pytest.mark.parametrize("overrides", [["rdma"], ["gpu"], ["rdma", "gpu"]], ids="+".join)
def test_the_overrides_reach_every_service(docker, overrides):
    files = ["docker-compose.yml", *(f"server/deploy/compose.{name}.yml" for name in overrides)]
    merged = docker("compose", *(f"--file={file}" for file in files), "config", "--format=json")
    services = json.loads(merged)["services"]
    assert len(services) == 6 and len({service["image"] for service in services.values()}) == 1
    for name, service in services.items():
        assert "ports" not in service
        if "rdma" in overrides:
            assert service["devices"][0]["source"] == "/dev/infiniband"
            assert service["ulimits"] == {"memlock": -1}
            if name.startswith("worker"):  # it is on the host's network
                assert service["environment"]["TENSOREX_LISTEN"].startswith("127.0.0.1:")
        if "gpu" in overrides:
            (device,) = service["deploy"]["resources"]["reservations"]["devices"]
            assert device["capabilities"] == ["gpu"]
