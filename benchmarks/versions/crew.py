"""Objects that each live in a fresh process, and whose methods the parent calls together."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection, wait
from typing import Any

from ranks import CASE_TIMEOUT_S, defer_to_parent


@contextmanager
def crew(makers: Iterable[Callable[[], object]]) -> Iterator[list[Connection]]:
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        members = []
        for make in makers:
            ours, theirs = spawn.Pipe()
            process = spawn.Process(target=_serve, args=(make, theirs))
            with theirs:  # closed here, so that the member's death ends the pipe
                process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            members.append(ours)
        yield members


def call(members: Sequence[Connection], method: str, *args: Any) -> list[Any]:
    """Start the method in every member, then return their results in order."""
    results: dict[Any, Any] = {}
    try:
        for member in members:
            member.send((method, args))
        while pending := [member for member in members if member not in results]:
            if not (ready := wait(pending, CASE_TIMEOUT_S)):
                raise RuntimeError(f"`{method}` timed out")
            results |= {member: member.recv() for member in pending if member in ready}
    except (EOFError, ConnectionError):
        raise RuntimeError(f"a process exited in `{method}`") from None
    return [results[member] for member in members]


def _serve(make: Callable[[], object], pipe: Connection) -> None:
    defer_to_parent()
    member = make()
    while True:
        method, args = pipe.recv()
        pipe.send(getattr(member, method)(*args))
