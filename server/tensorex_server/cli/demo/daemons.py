"""Runs `tensorex serve` as a child process that cannot outlive this one."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from subprocess import PIPE

from tensorex.errors import FailedPreconditionError, UnavailableError
from tensorex_server.cli.children import START_SECONDS, Child, child_process

_COMMAND = ("tensorex_server.cli.demo.tethered", "serve")
_REFUSAL = "tensorex: "


class ChildDaemon:
    def __init__(self, child: Child) -> None:
        self._child, self.pid = child, child.process.pid

    async def address(self) -> str:
        """Wait for it to listen. One that refuses to start raises FailedPreconditionError."""
        assert self._child.process.stdout is not None
        try:
            async with asyncio.timeout(START_SECONDS):
                announcement = await asyncio.to_thread(self._child.process.stdout.readline)
        except TimeoutError:
            raise UnavailableError(f"a daemon did not start in {START_SECONDS:g} s") from None
        if announcement:
            return announcement.split()[-1]
        if (said := self._child.last_line()).startswith(_REFUSAL):
            raise FailedPreconditionError(said.removeprefix(_REFUSAL))
        raise UnavailableError(f"a daemon died while starting: {said}")


@contextmanager
def child_daemon(name: str, *flags: str, token: str) -> Iterator[ChildDaemon]:
    """Start a daemon that ignores the user's own settings, and kill it on the way out."""
    with child_process(*_COMMAND, name, *flags, token=token, stdin=PIPE, stdout=PIPE) as child:
        yield ChildDaemon(child)
