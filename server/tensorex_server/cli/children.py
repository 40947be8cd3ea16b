"""Starts the child processes of `demo` and `doctor`."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, NamedTuple

START_SECONDS = 60.0


class Child(NamedTuple):
    process: subprocess.Popen[str]
    log: IO[str]

    def last_line(self) -> str:
        self.log.seek(0)
        return self.log.read().strip().rpartition("\n")[2] or "it said nothing"


@contextmanager
def child_process(
    *command: str, token: str, stdin: int, stdout: int | None = None, wait: float | None = None
) -> Iterator[Child]:
    """Run `python -m` with a token in place of the user's own settings.

    Its output goes to its log, unless `stdout` says otherwise. On the way out it is killed, and
    awaited for `wait` seconds at most.
    """
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("TENSOREX_")}
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", *command],
            stdin=stdin,
            stdout=log if stdout is None else stdout,
            stderr=log,
            text=True,
            env=inherited | {"TENSOREX_TOKEN": token},
            process_group=0,  # so that Ctrl-C reaches only the parent, which then tidies up
        )
        try:
            yield Child(process, log)
        finally:
            process.kill()
            for pipe in filter(None, (process.stdin, process.stdout)):
                pipe.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(wait)
