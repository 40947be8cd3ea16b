"""How much memory this process may pin."""

from __future__ import annotations

import mmap
import os
import resource
from pathlib import Path

from tensorex.quantities import format_size

_CAP_IPC_LOCK = 14
_ALL_USERS = ["0", "0", "4294967295"]  # the uid_map of the first user namespace


def lockable_bytes() -> int:
    """The limit, or the machine's memory if that is less."""
    memory = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    limit = effective_limit()
    return memory if limit is None else min(limit, memory)


def describe_limit() -> str:
    limit = effective_limit()
    if limit is None:
        return "no locked-memory limit applies, so the machine or the device has run out"
    return (
        f"the locked-memory limit (RLIMIT_MEMLOCK) is {format_size(limit)}: raise it with "
        "`ulimit -l unlimited`, systemd's LimitMEMLOCK=infinity or Docker's --ulimit memlock=-1"
    )


def pinned_size(address: int, nbytes: int) -> int:
    """What a registration counts against the limit: every page that it touches."""
    pages = (address + nbytes - 1) // mmap.PAGESIZE - address // mmap.PAGESIZE + 1
    return pages * mmap.PAGESIZE


def effective_limit() -> int | None:
    """RLIMIT_MEMLOCK in bytes, or None if it does not bind this process."""
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return None if limit == resource.RLIM_INFINITY or _is_exempt() else limit


def _is_exempt() -> bool:
    """The capability counts only in the first user namespace, so not in a rootless container."""
    try:
        status = Path("/proc/self/status").read_bytes()
        users = Path("/proc/self/uid_map").read_text().split()
    except OSError:
        return False
    effective = int(status.partition(b"\nCapEff:")[2].split()[0], 16)
    return bool(effective >> _CAP_IPC_LOCK & 1) and users == _ALL_USERS
