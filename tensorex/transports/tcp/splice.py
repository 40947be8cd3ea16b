"""Sends memory by reference, which saves the sender its copy into the kernel.

The kernel reads the pages later, so this is for bytes that their reader claims afterwards.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import socket
from array import array
from collections.abc import Sequence

from tensorex.memory.regions import Region, batches
from tensorex.quantities import MIB

PIPE_BYTES = MIB

_vmsplice = ctypes.CDLL(None, use_errno=True).vmsplice
_vmsplice.restype = ctypes.c_ssize_t
_vmsplice.argtypes = (ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint)


class Splicer:
    """For the thread that makes it. Raises OSError where a sandbox or a limit rules it out."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock.fileno()
        self._out, self._in = os.pipe()
        try:
            fcntl.fcntl(self._in, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
            self._refer(array("Q"))
        except OSError:
            self.close()
            raise

    def send(self, regions: Sequence[Region]) -> None:
        for batch in batches(enumerate(region.nbytes for region in regions), PIPE_BYTES):
            vectors = array("Q")  # as struct iovec
            for index, offset, size in batch:
                vectors.extend((regions[index].address + offset, size))
            while vectors:
                left = taken = self._refer(vectors)
                while left:
                    left -= os.splice(self._out, self._socket, left)
                while vectors and taken >= vectors[1]:
                    taken -= vectors[1]
                    del vectors[:2]
                if taken:
                    vectors[0] += taken
                    vectors[1] -= taken

    def _refer(self, vectors: array[int]) -> int:
        taken: int = _vmsplice(self._in, vectors.buffer_info()[0], len(vectors) // 2, 0)
        if taken < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return taken

    def close(self) -> None:
        os.close(self._in)
        os.close(self._out)
