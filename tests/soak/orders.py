"""Takes a process's orders from its standard input, and breaks its own connections on demand."""

import json
import os
import random
import socket
import stat
import sys
import threading
from contextlib import suppress

from tests.soak import limits

LIMITS = {
    "limit descriptors": limits.limit_descriptors,
    "limit threads": limits.limit_threads,
    "lift limits": limits.lift,
}


def take_orders(on_other=None):
    threading.Thread(target=_listen, args=[on_other], daemon=True).start()


def _listen(on_other):
    # Not sys.stdin, whose lock a daemon thread must not hold when the interpreter exits.
    for line in open(sys.stdin.fileno(), "rb", buffering=0, closefd=False):  # noqa: SIM115
        order, *arguments = json.loads(line)
        if order == "cut":
            print(_cut(*arguments), flush=True)
        elif order in LIMITS:
            LIMITS[order](*arguments)
            print("done", flush=True)
        else:
            on_other(order, *arguments)
    os._exit(1)  # the soak has gone


def _cut(plane, control_ports, seed):
    """Shut down some of this process's connections, and say how many."""
    dice, count = random.Random(seed), 0
    share = dice.choice([0.3, 1])
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # it listens, or has just been closed
            if stat.S_ISSOCK(os.fstat(fd).st_mode):
                with socket.socket(fileno=os.dup(fd)) as sock:
                    if _plane_of(sock, control_ports) == plane and dice.random() < share:
                        sock.shutdown(socket.SHUT_RDWR)
                        count += 1
    return count


def _plane_of(sock, control_ports):
    ends = sock.getsockname(), sock.getpeername()
    if sock.family == socket.AF_UNIX:
        return "data" if any(ends) else None  # an unnamed pair wakes the event loop
    return "control" if any(end[1] in control_ports for end in ends) else "data"
