"""Runs `tensorex serve` as a child process that cannot outlive this one."""

from __future__ import annotations

import asyncio
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from tensorex.errors import FailedPreconditionError, UnavailableError

START_SECONDS = 60.0
_COMMAND = (sys.executable, "-P", "-m", "tensorex_server.cli.demo.tethered", "serve")
_REFUSAL = "tensorex: "


class ChildDaemon:
    def __init__(self, process: subprocess.Popen[str], log: IO[str]) -> None:
        self._process, self._log = process, log
        self.pid = process.pid

    async def address(self) -> str:
        """Wait for it to listen. One that refuses to start raises FailedPreconditionError."""
        assert self._process.stdout is not None
        try:
            async with asyncio.timeout(START_SECONDS):
                announcement = await asyncio.to_thread(self._process.stdout.readline)
        except TimeoutError:
            raise UnavailableError(f"a daemon did not start in {START_SECONDS:g} s") from None
        if announcement:
            return announcement.split()[-1]
        self._log.seek(0)
        last_words = self._log.read().strip().rpartition("\n")[2]
        if last_words.startswith(_REFUSAL):
            raise FailedPreconditionError(last_words.removeprefix(_REFUSAL))
        raise UnavailableError(f"a daemon died while starting: {last_words or 'it said nothing'}")


def private_environment(token: str) -> dict[str, str]:
    """This process's, with a token in place of the user's own settings."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("TENSOREX_")}
    return inherited | {"TENSOREX_TOKEN": token}


@contextmanager
def child_daemon(name: str, *flags: str, token: str) -> Iterator[ChildDaemon]:
    """Start a daemon that ignores the user's own settings, and kill it on the way out."""
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            [*_COMMAND, name, *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env=private_environment(token),
            process_group=0,  # so that Ctrl-C reaches only the parent, which then tidies up
        ) as process,
    ):
        try:
            yield ChildDaemon(process, log)
        finally:
            process.kill()
