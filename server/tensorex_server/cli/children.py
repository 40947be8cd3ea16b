"""The child processes of `demo` and `doctor`."""

from __future__ import annotations

import asyncio
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from subprocess import PIPE
from typing import Self

from tensorex.errors import FailedPreconditionError, UnavailableError

START_SECONDS = 60.0
_COMMAND = "tensorex_server.cli.child_main"
_REFUSAL = "tensorex: "


class Child:
    """Runs `python -m` with a token in place of the user's own settings, until its `with` ends."""

    exit_seconds: float | None = None  # how long it is awaited once it has been killed

    def __init__(self, *command: str, token: str, stdin: int, stdout: int | None = None) -> None:
        """Its output goes to its log, unless `stdout` says otherwise."""
        inherited = {k: value for k, value in os.environ.items() if not k.startswith("TENSOREX_")}
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", *command],
            stdin=stdin,
            stdout=self._log if stdout is None else stdout,
            stderr=self._log,
            text=True,
            env=inherited | {"TENSOREX_TOKEN": token},
            process_group=0,  # so that Ctrl-C reaches only the parent, which then tidies up
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        for file in filter(None, (self.process.stdin, self.process.stdout, self._log)):
            file.close()
        self.await_exit()

    def await_exit(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(self.exit_seconds)

    def last_line(self) -> str:
        self._log.seek(0)
        return self._log.read().strip().rpartition("\n")[2] or "it said nothing"


class ChildDaemon(Child):
    """A `tensorex serve` that cannot outlive this process."""

    def __init__(self, name: str, *flags: str, token: str) -> None:
        super().__init__(_COMMAND, "serve", name, *flags, token=token, stdin=PIPE, stdout=PIPE)

    async def address(self) -> str:
        """Wait for it to listen. One that refuses to start raises FailedPreconditionError."""
        assert self.process.stdout is not None
        try:
            async with asyncio.timeout(START_SECONDS):
                announcement = await asyncio.to_thread(self.process.stdout.readline)
        except TimeoutError:
            raise UnavailableError(f"a daemon did not start in {START_SECONDS:g} s") from None
        if announcement:
            return announcement.split()[-1]
        if (said := self.last_line()).startswith(_REFUSAL):
            raise FailedPreconditionError(said.removeprefix(_REFUSAL))
        raise UnavailableError(f"a daemon died while starting: {said}")
