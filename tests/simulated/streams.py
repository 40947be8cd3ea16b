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
STREAMS, EVENTS = weakref.WeakValueDictionary(), weakref.WeakValueDictionary()  # by handle


class Stream:
    _numbers = itertools.count(1 << 40)
    capture = None

    def __init__(self, cuda, gpu, is_blocking, is_legacy):
        self._cuda, self.gpu, self.ptr = cuda, gpu, next(self._numbers)
        self.is_blocking, self.is_legacy = is_blocking, is_legacy
        self._work, self._unfinished = queue.SimpleQueue(), []
        arguments = self._work, self._unfinished, cuda.faults
        threading.Thread(target=_run, args=arguments, daemon=True).start()
        weakref.finalize(self, self._work.put, None).atexit = False
        STREAMS[self.ptr] = self

    def __enter__(self):
        self._cuda.thread.streams.append(self)

    def __exit__(self, *_):
        self._cuda.thread.streams.pop()

    @property
    def is_idle(self):
        return not self._unfinished

    def queue(self, work):
        self._cuda.captures.use(self)
        if self._cuda.is_instant and self.is_idle:
            return work()
        self._unfinished.append(None)
        self._work.put(work)

    def synchronize(self):
        is_main = threading.current_thread() is threading.main_thread()
        assert self.is_idle or not is_main, "it blocks the loop"
        self.finish()

    def finish(self):
        if not self.is_idle:
            self._work.put(reached := threading.Event())
            reached.wait()


def _run(jobs, unfinished, faults):
    while True:
        idle = jobs.empty()
        if (job := jobs.get()) is None:
            return
        if isinstance(job, threading.Event):
            job.set()
            continue
        if idle:
            time.sleep(LATENESS)
        try:
            job()
        except Exception as error:
            faults.append(error)
        del job
        unfinished.pop()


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
