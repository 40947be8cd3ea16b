"""Network namespaces of a test's own. They need root.

One has no name, and lives only as long as its descriptor and its processes. So the host's network
is never touched, and a suite that is killed leaves nothing to clean up.
"""

import ctypes
import os
import subprocess
import tempfile
from contextlib import contextmanager

CLONE_NEWNS, CLONE_NEWNET = 0x20000, 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result):
    if result != 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{os.strerror(number)}: namespaces need root")


def _open_current():
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


@contextmanager
def _coming_back():
    home = _open_current()
    try:
        yield
    finally:
        _check(_libc.setns(home, CLONE_NEWNET))
        os.close(home)


class Namespace:
    """A new one, with only its loopback, which is up."""

    def __init__(self):
        with _coming_back():
            _check(_libc.unshare(CLONE_NEWNET))
            self._descriptor = _open_current()
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"  # as `ip` and `nsenter` take it
        self.run("ip link set lo up")

    @contextmanager
    def entered(self):
        """Processes and sockets that this thread makes in the block are inside. Do not await."""
        with _coming_back():
            _check(_libc.setns(self._descriptor, CLONE_NEWNET))
            yield

    def start(self, kind, *arguments, **keywords):
        """Such as `start(Daemon, "a")`."""
        with self.entered():
            return kind(*arguments, **keywords)

    def run(self, *commands):
        """Run each inside, split at spaces, and return what the last one printed."""
        for command in commands:
            with self.entered():
                done = subprocess.run(command.split(), capture_output=True, text=True, timeout=30)
            assert done.returncode == 0, f"{command}: {done.stderr}"
        return done.stdout

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self._descriptor)


def use_hosts_file(text):
    """Give this thread, and those that it starts, an /etc/hosts that no one else sees."""
    _check(_libc.unshare(CLONE_NEWNS))
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    with tempfile.NamedTemporaryFile("w") as hosts:
        print(text, file=hosts, flush=True)
        subprocess.run(["mount", "--bind", hosts.name, "/etc/hosts"], check=True)
