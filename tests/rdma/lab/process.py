"""The host's handle on a command that runs in a guest."""

import signal
import subprocess
import sys
import threading
from collections.abc import Callable

from .errors import LabError


class GuestProcess:
    """Standard output and standard error arrive merged, as text.

    A wait that runs out raises `subprocess.TimeoutExpired` and leaves the command running.
    A wait on a guest that has died raises `LabError`.
    """

    def __init__(self, argv: list[str], send_signal: Callable[[int], None], echo: bool) -> None:
        self.argv = argv
        self.returncode: int | None = None
        self._send_signal = send_signal
        self._echo = echo
        self._changed = threading.Condition()
        self._output = ""
        self._line_start = 0
        self._lost: str | None = None

    @property
    def output(self) -> str:
        """Everything printed so far, including what `read_line` has returned."""
        return self._output

    def read_line(self, timeout: float) -> str:
        """Return the next line without its newline; raise `EOFError` after the last one."""
        with self._changed:
            self._wait_until(lambda: self._output.find("\n", self._line_start) >= 0, timeout)
            if self._line_start >= len(self._output):
                raise EOFError(f"{self.argv} exited with {self.returncode}:\n{self._output}")
            line = self._output[self._line_start :].partition("\n")[0]
            self._line_start += len(line) + 1
            return line

    def wait(self, timeout: float) -> int:
        """Return the exit status, which is -N after signal N."""
        with self._changed:
            self._wait_until(lambda: False, timeout)
            assert self.returncode is not None
            return self.returncode

    def send_signal(self, number: int) -> None:
        """Signal the command and its children, unless it has ended. Does not wait."""
        if self.returncode is None and self._lost is None:
            self._send_signal(number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def _wait_until(self, condition: Callable[[], bool], timeout: float) -> None:
        """Wait for `condition` or the command's exit, whichever comes first."""

        def satisfied() -> bool:
            return condition() or self.returncode is not None

        self._changed.wait_for(lambda: satisfied() or self._lost is not None, timeout)
        if satisfied():
            return
        error = (
            LabError(self._lost)
            if self._lost is not None
            else subprocess.TimeoutExpired(self.argv, timeout, self._output)
        )
        error.add_note(f"The command's output ended with:\n{self._output[-4000:]}")
        raise error

    # The thread that listens to the guest calls the rest.

    def on_output(self, text: str) -> None:
        if self._echo:
            try:
                sys.stdout.write(text)
                sys.stdout.flush()
            except (OSError, ValueError):
                self._echo = False  # A closed stdout must not cut off the guest's other commands.
        with self._changed:
            self._output += text
            self._changed.notify_all()

    def on_exit(self, status: int) -> None:
        with self._changed:
            self.returncode = status
            self._changed.notify_all()

    def on_lost(self, reason: str) -> None:
        with self._changed:
            self._lost = reason
            self._changed.notify_all()
