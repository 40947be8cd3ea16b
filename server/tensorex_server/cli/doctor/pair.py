"""Two child processes that take orders, and can neither hang this one nor outlive it.

They are siblings, as real workers are: Yama's usual rule would let a parent read its child.
"""

from __future__ import annotations

import json
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from tensorex.errors import DeadlineExceededError, UnavailableError
from tensorex_server.cli.demo.daemons import private_environment

_COMMAND = (sys.executable, "-P", "-m", "tensorex_server.cli.doctor.end")
_EXIT_SECONDS = 2.0  # a process that is stuck in a driver cannot be killed, and is not waited for


class Child:
    def __init__(
        self, role: str, process: subprocess.Popen[bytes], line: socket.socket, log: IO[str]
    ) -> None:
        self._role, self._process, self._line, self._log = role, process, line, log

    def ask(self, deadline: float, order: str, **arguments: Any) -> dict[str, Any]:
        """Have it call a method of its `End`. After an error it is of no further use."""
        try:
            self._line.settimeout(max(deadline - time.monotonic(), 1e-3))
            self._line.sendall(json.dumps([order, arguments]).encode() + b"\n")
            with self._line.makefile("rb") as replies:
                reply = replies.readline()
        except TimeoutError:
            raise DeadlineExceededError(
                f"the {self._role} did not {order} in time: on a busy machine raise --timeout, "
                "and otherwise see `dmesg` for a driver that hangs"
            ) from None
        except ConnectionError:
            reply = b""
        if not reply.endswith(b"\n"):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)
            raise UnavailableError(self.obituary() or f"the {self._role} hung up")
        return dict(json.loads(reply))

    def obituary(self) -> str | None:
        if (status := self._process.poll()) is None:
            return None
        self._log.seek(0)
        last_words = self._log.read().strip().rpartition("\n")[2]
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"the {self._role} died ({cause}): {last_words or 'it said nothing'}"


@contextmanager
def pair() -> Iterator[tuple[Child, Child]]:
    token = secrets.token_urlsafe()
    with _child("sender", token) as sender, _child("receiver", token) as receiver:
        yield sender, receiver


@contextmanager
def _child(role: str, token: str) -> Iterator[Child]:
    # Replies go back through its standard input, since libraries print to the other two.
    ours, theirs = socket.socketpair()
    with ours, tempfile.TemporaryFile("a+", errors="replace") as log:
        with theirs:
            process = subprocess.Popen(
                [*_COMMAND, role],
                stdin=theirs.fileno(),
                stdout=log,
                stderr=log,
                env=private_environment(token),
                process_group=0,  # so that Ctrl-C reaches only the parent, which then tidies up
            )
        try:
            yield Child(role, process, ours, log)
        finally:
            process.kill()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
