"""Spells in which this process can open no more descriptors, or start no more threads."""

import os
import resource
import threading
from itertools import count, islice

_USUAL = resource.getrlimit(resource.RLIMIT_NOFILE)


def limit_descriptors(spare):
    """The limit is on a descriptor's number, so the gaps among the open ones count as spare."""
    free = (fd for fd in count() if not os.path.lexists(f"/proc/self/fd/{fd}"))
    resource.setrlimit(resource.RLIMIT_NOFILE, (next(islice(free, spare, None)), _USUAL[1]))


def limit_threads():
    """RLIMIT_NPROC does not bind root, but no stack of this size fits in the address space."""
    threading.stack_size(2**60)


def lift():
    resource.setrlimit(resource.RLIMIT_NOFILE, _USUAL)
    threading.stack_size(0)
