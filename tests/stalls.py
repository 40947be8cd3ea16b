"""Stops the threads that copy, so that a test can end a call in mid-copy."""

import asyncio
import ctypes
import ssl
import threading
import time
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

import tensorex as tx
from tests.harness import eventually, patience

TIMEOUT = 0.5  # seconds: ample for a call to begin its copy
LINGER = 0.5  # how long threads stay held after that: longer than a withdrawal takes


class Stall:
    """Holds each thread that is about to touch some memory, until `release` or for `seconds`.

    The limit is for calls that rightly wait for their threads before they end.
    """

    def __init__(self, address, nbytes, seconds):
        self._span, self._deadline = range(address, address + nbytes), time.monotonic() + seconds
        self._loop_thread = threading.current_thread()
        self._released, self.reached = threading.Event(), threading.Event()
        self.late = False  # the memory was touched after `release`

    def release(self):
        self._released.set()

    def release_within(self, seconds):
        self._deadline = time.monotonic() + seconds

    def _hold(self, *addresses):
        if not any(isinstance(each, int) and each in self._span for each in addresses):
            return
        if threading.current_thread() is self._loop_thread:
            time.sleep(0.01)  # a loop that has copied for so long leaves the rest to threads
        else:
            self.reached.set()
            while time.monotonic() < self._deadline and not self._released.wait(0.005):
                pass
        self.late |= self._released.is_set()

    @contextmanager
    def in_place(self):
        memmove, send = ctypes.memmove, ssl.SSLSocket.send

        def held_memmove(target, source, nbytes):
            self._hold(target, source)
            return memmove(target, source, nbytes)

        def held_send(sock, data, *flags):
            self._hold(np.frombuffer(data, np.uint8).ctypes.data)
            return send(sock, data, *flags)

        with patch("ctypes.memmove", held_memmove), patch("ssl.SSLSocket.send", held_send):
            yield self


def stalled(address, nbytes, seconds):
    """Call this on the event loop's thread."""
    return Stall(address, nbytes, seconds).in_place()


async def end_in_mid_copy(call, address, nbytes, ending):
    """Have `call(timeout=...)` end by "timeout" or "cancel" while a thread copies that memory.

    Returns the stall, whose threads are still held unless the call waited for them.
    """
    timeout = TIMEOUT if ending == "timeout" else None
    with stalled(address, nbytes, TIMEOUT + LINGER if timeout else patience()) as stall:
        task = asyncio.create_task(call(timeout=timeout))
        await eventually(lambda: stall.reached.is_set() or task.done())
        assert stall.reached.is_set(), f"the call ended before a thread copied: {task}"
        if ending == "cancel":
            stall.release_within(LINGER)
            task.cancel()
        (outcome,) = await asyncio.gather(task, return_exceptions=True)
    expected = tx.DeadlineExceededError if timeout else asyncio.CancelledError
    assert isinstance(outcome, expected), repr(outcome)
    return stall
