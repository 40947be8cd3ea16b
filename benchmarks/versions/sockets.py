"""What this process has sent over TCP, by the kernel's count."""

from __future__ import annotations

import os
import socket
import struct
from contextlib import suppress
from pathlib import Path

TCP_INFO = struct.Struct("200xQ")  # struct tcp_info, up to tcpi_bytes_sent (Linux 4.19)


def tcp_bytes_sent() -> dict[int, int]:
    """For each open TCP socket, by inode, since two descriptors may share one."""
    counts = {}
    for path in list(Path("/proc/self/fd").iterdir()):
        with suppress(OSError):  # closed meanwhile, or not TCP
            if os.readlink(path).startswith("socket:"):
                with socket.socket(fileno=os.dup(int(path.name))) as sock:
                    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, TCP_INFO.size)
                    [counts[os.fstat(sock.fileno()).st_ino]] = TCP_INFO.unpack(info)
    return counts
