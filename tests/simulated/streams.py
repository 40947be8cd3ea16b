"""Simulated streams and events."""

import itertools
import mmap
import os
import queue
import threading
import time
import weakref

import numpy as np

LATENESS = 0.001  # seconds before an idle stream starts on new work
EVENTS = weakref.WeakValueDictionary()  # by handle


class Stream:
    _numbers = itertools.count(1)

    def __init__(self, gpu, faults):
        self.gpu, self.ptr = gpu, next(self._numbers)
        self._work = queue.SimpleQueue()
        threading.Thread(target=_run, args=(self._work, faults), daemon=True).start()
        weakref.finalize(self, self._work.put, None).atexit = False

    def queue(self, work):
        self._work.put(work)

    def synchronize(self):
        assert threading.current_thread() is not threading.main_thread(), "it blocks the loop"
        self.finish()

    def finish(self):
        reached = threading.Event()
        self.queue(reached.set)
        reached.wait()


def _run(jobs, faults):
    while True:
        idle = jobs.empty()
        if (job := jobs.get()) is None:
            return
        if idle:
            time.sleep(LATENESS)
        try:
            job()
        except Exception as error:
            faults.append(error)
        del job


class Event:
    """Counts records and completions, in shared memory if another process is to see it."""

    def __init__(self, gpu, fd=None):
        self.gpu, self.handle, self.fd = gpu, id(self), fd
        self._counts = np.zeros(2, np.int64)
        if fd is not None:
            self._counts = np.frombuffer(mmap.mmap(fd, 16), np.int64)
            weakref.finalize(self, os.close, fd)
        EVENTS[self.handle] = self

    def record(self, stream):
        self._counts[0] += 1
        stream.queue(lambda recorded=int(self._counts[0]): self._counts.put(1, recorded))

    def hold_up(self, stream):
        def wait(recorded=int(self._counts[0])):
            while self._counts[1] < recorded:
                time.sleep(LATENESS)

        stream.queue(wait)

    def done(self):
        return bool(self._counts[1] >= self._counts[0])
