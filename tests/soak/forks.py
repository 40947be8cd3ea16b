"""Forks a program while it holds results, as a DataLoader or a checkpoint writer does."""

import asyncio
import os
import signal
import time
from contextlib import suppress

from tests.soak.plan import HANG_SECONDS

MEAN_GAP_SECONDS = 20
MOST_SECONDS = 3  # that a child lives, while its parent drops those results and receives others


async def fork_now_and_then(keeper, journal, dice, stop):
    while True:
        with suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), dice.expovariate(1 / MEAN_GAP_SECONDS))
            return
        journal.note("forked", "", status=await fork(keeper, dice.uniform(0, MOST_SECONDS)))


async def fork(keeper, seconds):
    """Returns the child's exit status."""
    if not (pid := os.fork()):
        _be_child(keeper, seconds)
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:  # a thread may be impossible to start
        await asyncio.sleep(0.1)
    return os.waitstatus_to_exitcode(ended[1])


def _be_child(keeper, seconds):
    status = 1
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(HANG_SECONDS)
        for _ in range(2):
            time.sleep(seconds / 2)
            keeper.check(seen_by="a forked child")
        keeper.scribble()  # the parent's own checks show whether this reached it
        status = 0
    finally:
        os._exit(status)
