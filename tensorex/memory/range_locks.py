"""Has the kernel say which ranges of a memfd some process can still see.

A process that keeps a range holds a read lock on it. The lock belongs to an open file description,
which lasts as long as any mapping of it. So the lock outlives a closed connection, passes to a
forked child, and ends when its last process does.
"""

from __future__ import annotations

import fcntl
import os
import struct
import threading
from collections import Counter
from collections.abc import Iterable, Iterator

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


def gaps(offset: int, nbytes: int, taken: Iterable[Range]) -> Iterator[Range]:
    """The pieces of a range that none of the `taken` ranges covers."""
    end = offset + nbytes
    for start, size in sorted((s, n) for s, n in taken if s < end and s + n > offset):
        if start > offset:
            yield offset, start - offset
        offset = max(offset, start + size)
    if offset < end:
        yield offset, end - offset


class RangeLocks:
    """This process's locks on one memfd. The kernel does not count locks, so this does."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._held: Counter[Range] = Counter()

    @property
    def nbytes(self) -> int:
        return sum(size for _, size in list(self._held))

    def hold(self, offset: int, nbytes: int) -> None:
        with guard:
            self._held[offset, nbytes] += 1
            lock(self._fd, offset, nbytes)

    def release(self, offset: int, nbytes: int) -> list[Range]:
        """Returns the pieces that this process no longer holds."""
        with guard:
            self._held[offset, nbytes] -= 1
            if self._held[offset, nbytes]:
                return []
            del self._held[offset, nbytes]
            pieces = list(gaps(offset, nbytes, list(self._held)))
            for piece in pieces:
                lock(self._fd, *piece, fcntl.F_UNLCK)
            return pieces

    def unlocked(self, offset: int, nbytes: int) -> list[Range]:
        """The pieces of a range that no process holds, this one included."""
        with guard:
            pending, found = list(gaps(offset, nbytes, list(self._held))), []
            while pending:
                if (other := others_lock(self._fd, *(piece := pending.pop()))) is None:
                    found.append(piece)
                elif other[1]:
                    pending += gaps(*piece, [other])
            return found
