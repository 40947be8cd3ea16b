"""A Docker engine of the suite's own. It needs root.

It has its own socket and data, and its own namespaces for the network, mounts and processes. So it
never meets an engine that the machine may have, and all its containers end with its first process.
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.compose import supplies
from tests.harness import ROOT
from tests.namespaces import Namespace

BASE_IMAGE = "local-debian:12"
_START = """
mount -t tmpfs tmpfs /run
containerd --config containerd.toml &
until [ -S /run/containerd/containerd.sock ]; do sleep 0.1; done
dockerd --config-file daemon.json
"""
_CONTAINERD = """
version = 2
root = "{folder}/containerd"
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
"""


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.1)


class Docker:
    """Runs the client in the repository's root, with none of the caller's environment."""

    def __init__(self, tree, folder):
        self._program = tree / "usr/bin/docker"
        self._environment = {
            "DOCKER_HOST": f"unix://{folder}/socket",
            "DOCKER_CONFIG": str(tree),  # for its `cli-plugins`
            "DOCKER_BUILDKIT": "0",  # Compose refuses this engine's
            "HOME": str(folder),
            "PATH": str(self._program.parent),
            "BASE_IMAGE": BASE_IMAGE,
        }

    @contextmanager
    def start(self, *arguments, **streams):
        command = [self._program, *arguments]
        streams = {"stdin": subprocess.DEVNULL, "text": True} | streams
        with subprocess.Popen(command, cwd=ROOT, env=self._environment, **streams) as process:
            try:
                yield process
            finally:
                process.kill()

    def run(self, *arguments):
        """Return its status, its output and its errors."""
        with self.start(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            output, errors = process.communicate()
        return process.returncode, output, errors

    def __call__(self, *arguments):
        status, output, errors = self.run(*arguments)
        assert status == 0, f"docker {arguments}:\n{output}{errors}"
        return output

    def inspect(self, name):
        return json.loads(self("inspect", name))[0]


@contextmanager
def running_engine():
    """Yield its client. It has `BASE_IMAGE`, which installs from a mirror on its bridge."""
    tree, base, mirror = supplies.engine(), supplies.base(), supplies.mirror()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tensorex-compose-")))
        namespace = stack.enter_context(Namespace())
        log = stack.enter_context((folder / "log").open("w"))

        def start(*command, env=None):
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            tethered = ["setpriv", "--pdeathsig=KILL", *command]
            process = namespace.start(subprocess.Popen, tethered, cwd=folder, env=env, **streams)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        _configure(folder)
        start(sys.executable, "-m", "http.server", "-d", mirror, str(supplies.MIRROR_PORT))
        unshare = ("unshare", "--mount", "--pid", "--mount-proc", "--kill-child")
        engine = start(*unshare, "sh", "-ec", _START, env=_environment(tree))
        docker = Docker(tree, folder)

        def answers():
            assert engine.poll() is None, (folder / "log").read_text()
            return docker.run("version")[0] == 0

        wait_until(answers, 60)
        stack.callback(_stop, engine, folder)
        docker("import", base / "image.tar", BASE_IMAGE)
        yield docker


def _stop(engine, folder):
    """Let dockerd stop its containers and unmount them, before their files are removed."""
    inside = (f"--pid=/proc/{engine.pid}/ns/pid_for_children", "sh", "-c")
    subprocess.run(["nsenter", *inside, f"kill {int((folder / 'pid').read_text())}"], check=True)
    engine.wait(60)


def _configure(folder):
    (folder / "containerd.toml").write_text(_CONTAINERD.format(folder=folder))
    settings = {
        "hosts": [f"unix://{folder}/socket"],
        "containerd": "/run/containerd/containerd.sock",
        "data-root": f"{folder}/data",
        "pidfile": f"{folder}/pid",
        "deprecated-key-path": f"{folder}/key.json",
        "bip": f"{supplies.MIRROR_HOST}/24",
        "dns": ["127.0.0.1"],
        "cgroup-parent": "tensorex-compose",  # relative, so that the caller's limits still hold
    }
    (folder / "daemon.json").write_text(json.dumps(settings))


def _environment(tree):
    (libraries,) = tree.glob("usr/lib/*-linux-gnu")
    return {
        "PATH": f"{tree}/usr/sbin:{tree}/usr/bin:/usr/sbin:/usr/bin:/sbin:/bin",
        "LD_LIBRARY_PATH": f"{libraries}:{tree}/lib/{libraries.name}",
        "XTABLES_LIBDIR": f"{libraries}/xtables",
    }
