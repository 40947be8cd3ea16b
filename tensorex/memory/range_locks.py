"""Has the kernel say which ranges of a memfd some process can still see.

A process that keeps a range holds a read lock on it. The lock belongs to an open file description,
which lasts as long as any mapping of it. So the lock outlives a closed connection, passes to a
forked child, and ends when its last process does.
"""

from __future__ import annotations

import fcntl
import mmap
import os
import struct
import threading
from collections.abc import Iterable

import numpy as np

Range = tuple[int, int]  # an offset and a size
EVERYTHING = (0, 0)
_FLOCK = struct.Struct("hhqqi4x")
_OFD_GETLK, _OFD_SETLK = 36, 37  # which Pythons built against an old libc lack

# Finalisers and nodes on other loops use the same slabs. A fork holds this too.
guard = threading.RLock()


def reopen(fd: int) -> int:
    """The same file under a description of its own, which `dup` would not give."""
    return os.open(f"/proc/self/fd/{fd}", os.O_RDWR)


def lock(fd: int, offset: int, nbytes: int, kind: int = fcntl.F_RDLCK) -> None:
    fcntl.fcntl(fd, _OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, offset, nbytes, 0))


def others_lock(fd: int, offset: int, nbytes: int) -> Range | None:
    """One lock that another description has within a range. A size of 0 has no end."""
    asked = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, offset, nbytes, 0)
    kind, _, start, size, _ = _FLOCK.unpack(fcntl.fcntl(fd, _OFD_GETLK, asked))
    return None if kind == fcntl.F_UNLCK else (start, size)


def _pages(offset: int, nbytes: int) -> slice:
    return slice(offset // mmap.PAGESIZE, -(-(offset + nbytes) // mmap.PAGESIZE))


def whole_pages(offset: int, nbytes: int) -> Range:
    pages = _pages(offset, nbytes)
    return pages.start * mmap.PAGESIZE, (pages.stop - pages.start) * mmap.PAGESIZE


def without(offset: int, nbytes: int, pieces: Iterable[Range]) -> list[Range]:
    """What is left of a range, when some that do not overlap one another are cut out."""
    left, end = [], offset + nbytes
    for start, size in [*sorted(pieces), (end, 0)]:
        if start > offset:
            left.append((offset, start - offset))
        offset = start + size
    return left


class RangeLocks:
    """This process's locks on one memfd. The kernel does not count locks, so this does."""

    def __init__(self, fd: int, nbytes: int) -> None:
        self._fd = fd
        self._holds = np.zeros(_pages(0, nbytes).stop, np.int32)  # on each page

    @property
    def nbytes(self) -> int:
        return int(np.count_nonzero(self._holds)) * mmap.PAGESIZE

    def hold(self, offset: int, nbytes: int) -> None:
        with guard:
            self._holds[_pages(offset, nbytes)] += 1
            lock(self._fd, offset, nbytes)

    def release(self, offset: int, nbytes: int) -> list[Range]:
        """Returns the pieces that this process no longer holds."""
        with guard:
            self._holds[_pages(offset, nbytes)] -= 1
            pieces = self._not_held(offset, nbytes)
            for piece in pieces:
                lock(self._fd, *piece, fcntl.F_UNLCK)
            return pieces

    def _not_held(self, offset: int, nbytes: int) -> list[Range]:
        holds = self._holds[pages := _pages(offset, nbytes)]
        if not np.count_nonzero(holds):
            return [(offset, nbytes)]
        edges = pages.start + np.flatnonzero(np.diff(holds == 0, prepend=False, append=False))
        runs = (edges * mmap.PAGESIZE).reshape(-1, 2).tolist()
        return [(start, end - start) for start, end in runs]

    def unlocked(self, offset: int, nbytes: int) -> list[Range]:
        """The pieces of a range that no process holds, this one included."""
        with guard:
            pending, found = self._not_held(offset, nbytes), []
            while pending:
                if (other := others_lock(self._fd, *(piece := pending.pop()))) is None:
                    found.append(piece)
                elif other[1]:
                    pending += without(*piece, [other])
            return found
