"""Keeps some of `ulimit -n` free, so that faster transports never cost a peer its connection."""

from __future__ import annotations

import os
import resource
from contextlib import ExitStack

from tensorex.errors import ResourceExhaustedError, TransportError

OWN_FILES = 32  # what a worker has open before it has any peer


def _limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _count_open() -> int:
    return len(os.listdir("/proc/self/fd"))


def check_free_files(count: int) -> None:
    try:
        with ExitStack() as stack:
            for _ in range(count):
                stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        raise ResourceExhaustedError(
            f"{error.strerror}: raise `ulimit -n` above {_limit()}"
        ) from None


def check_spare_files() -> None:
    """Call this before opening a socket that only makes transfers faster."""
    limit = _limit()
    if limit - _count_open() < min(limit // 8, 128):
        raise TransportError(f"file descriptors are running out: raise `ulimit -n` above {limit}")


def check_ample_files(taken: int) -> None:
    """Call this before opening one more of some sockets that their transport can do without."""
    limit = _limit()
    if taken >= limit // 8 or _count_open() > limit // 2:
        raise TransportError(f"file descriptors are scarce: raise `ulimit -n` above {limit}")


def check_files_for(peers: int) -> None:
    if (limit := _limit()) < peers + OWN_FILES:
        raise ResourceExhaustedError(
            f"{peers} peers need more than {limit} file descriptors: raise `ulimit -n` to at "
            f"least {2 * (peers + OWN_FILES)}"
        )
