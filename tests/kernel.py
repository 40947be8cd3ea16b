"""What the kernel says that a process has, which no statistic of tensorex's can get wrong."""

import os
from contextlib import suppress
from pathlib import Path


def private_bytes(pid="self"):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("RssAnon"))


def memfd_bytes(pid="self"):
    """The allocated blocks of the slabs that it has open, whoever made them."""
    blocks = {}
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if os.readlink(fd).startswith("/memfd:tensorex"):
                blocks[fd.stat().st_ino] = fd.stat().st_blocks
    return 512 * sum(blocks.values())


def open_files(pid="self"):
    return len(os.listdir(f"/proc/{pid}/fd"))


def threads(pid="self"):
    return len(os.listdir(f"/proc/{pid}/task"))
