"""Guests for tests: boot once, then run many commands.

    with Guests(count=2) as guests:
        server = guests[0].start(["python", "server.py"])
        port = server.read_line(timeout=120)
        result = guests[1].run(["python", "client.py", guests[0].address, port], user="nobody")

A guest sees the host's files under an overlay: what it writes stays in the guest, and what the
host changes after the boot may go unseen. Only `Guests.shared` is live in both directions.
"""

import importlib.util
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from .build import build
from .connection import Connection
from .process import GuestProcess
from .qemu import Machine

CHECKOUT = Path(__file__).resolve().parents[3]
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_KILL_TIMEOUT = 30.0

Argv = Sequence[str | os.PathLike[str]]


def own_pyverbs() -> Path | None:
    """The interpreter's own pyverbs. Guests use Debian's only if there is none."""
    spec = importlib.util.find_spec("pyverbs")
    return Path(spec.origin).parent.resolve() if spec else None


class Guest:
    """A host with the Soft-RoCE device rxe0, on eth0 at `address`."""

    def __init__(self, machine: Machine) -> None:
        self.address = machine.address
        self._machine = machine
        self._connection = Connection(machine)

    def start(
        self,
        argv: Argv,
        *,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        echo: bool = False,
    ) -> GuestProcess:
        """Start a command in the checkout, as root unless `user` names another account.

        `python` is the host's interpreter. The host's environment is not inherited; `env` adds
        to a minimal one. `echo` copies the output to the host's stdout as it arrives. A command
        that cannot start exits with 127, and a command's children end when it does.
        """
        if isinstance(argv, str) or not argv:
            raise ValueError(f"argv must be a non-empty list of words, not {argv!r}")
        return self._connection.start(
            [os.fspath(word) for word in argv],
            env=self._environment(env or {}),
            cwd=str(CHECKOUT),
            user=user or "root",
            echo=echo,
        )

    def run(
        self,
        argv: Argv,
        *,
        timeout: float = 300.0,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        echo: bool = False,
    ) -> subprocess.CompletedProcess[str]:
        """Like `start`, but wait. After `timeout`, kill the command and raise `TimeoutExpired`."""
        process = self.start(argv, env=env, user=user, echo=echo)
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            process.kill()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_KILL_TIMEOUT)
            raise
        return subprocess.CompletedProcess(process.argv, status, process.output)

    def console(self) -> str:
        """What the kernel and QEMU have printed, such as an oops or an out-of-memory kill."""
        return self._connection.console()

    def stop(self) -> None:
        """Cut the power, so that the other guest hears nothing more, not even a TCP reset."""
        self._connection.close()

    def _finish_boot(self, timeout: float) -> None:
        self._connection.wait_for_boot(timeout)
        # Any of these may lie in a home folder that other users cannot enter.
        needed = [
            CHECKOUT,
            Path(sys.prefix),
            Path(sys.base_prefix),
            own_pyverbs() or self._machine.lab.python_path,
            self._machine.shared,
        ]
        paths = {str(form) for path in needed for form in (path, path.resolve())}
        self._connection.send("expose", paths=sorted(paths))

    def _environment(self, extra: Mapping[str, str]) -> dict[str, str]:
        # Named, because the interpreter's own packages may be those of another checkout.
        roots = [CHECKOUT, CHECKOUT / "client", CHECKOUT / "server"]
        if not own_pyverbs():
            roots.append(self._machine.lab.python_path)
        python_path = [extra.get("PYTHONPATH"), *map(str, roots)]
        return {
            "PATH": f"{Path(sys.executable).parent}:{_SYSTEM_PATH}",
            "LANG": "C.UTF-8",
            "PYTHONUNBUFFERED": "1",
            **extra,
            "PYTHONPATH": ":".join(filter(None, python_path)),
        }


class Guests:
    """One guest, or two joined by a link. Entering builds the lab if needed and boots them."""

    shared: Path
    """A folder that the host and all guests can write, at the same path. Removed on exit."""

    def __init__(
        self, count: int = 1, *, memory_mib: int = 3072, cpus: int = 2, boot_timeout: float = 300.0
    ) -> None:
        if count not in (1, 2):
            raise ValueError(f"count must be 1 or 2, not {count}")
        self._count = count
        self._memory_mib = memory_mib
        self._cpus = cpus
        self._boot_timeout = boot_timeout
        self._guests: list[Guest] = []
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        lab = build()
        with ExitStack() as cleanup:
            temporary = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rdma-lab-"))
            folder = Path(temporary).resolve()
            self.shared = folder / "shared"
            self.shared.mkdir()
            self.shared.chmod(0o777)

            # The host keeps no end of the link open, so a stopped guest's frames are dropped.
            with ExitStack() as ends:
                links: list[socket.socket | None] = [None]
                if self._count == 2:
                    links = [ends.enter_context(end) for end in socket.socketpair()]
                self._guests = []
                for number, link in enumerate(links, start=1):
                    machine = Machine(
                        lab=lab,
                        number=number,
                        memory_mib=self._memory_mib,
                        cpus=self._cpus,
                        shared=self.shared,
                        console=folder / f"console{number}.log",
                        link=link,
                    )
                    guest = Guest(machine)
                    cleanup.callback(guest.stop)
                    self._guests.append(guest)

            deadline = time.monotonic() + self._boot_timeout
            for guest in self._guests:
                guest._finish_boot(deadline - time.monotonic())
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._cleanup.close()

    def __getitem__(self, index: int) -> Guest:
        return self._guests[index]

    def __iter__(self) -> Iterator[Guest]:
        return iter(self._guests)

    def __len__(self) -> int:
        return len(self._guests)
