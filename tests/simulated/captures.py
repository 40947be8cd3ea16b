"""Graph captures in CUDA's global mode, and the calls that invalidate them."""

import threading
from contextlib import contextmanager

GLOBAL, RELAXED = 0, 2  # a thread's modes, from cuda.h


class _Thread(threading.local):
    mode = GLOBAL


class Capture:
    def __init__(self, stream):
        self.stream, self.broken_by = stream, []


class Captures:
    def __init__(self):
        self.thread, self._active = _Thread(), ()

    @property
    def is_relaxed(self):
        return self.thread.mode == RELAXED

    @contextmanager
    def of(self, stream):
        """Fails at its end, as `cuStreamEndCapture` does, if something has invalidated it."""
        capture = stream.capture = Capture(stream)
        self._active += (capture,)
        try:
            yield
        finally:
            stream.capture = None
            self._active = tuple(each for each in self._active if each is not capture)
        assert not capture.broken_by, f"the capture was invalidated by {capture.broken_by}"

    def meet(self, call):
        """CUDA does not list its "potentially unsafe" calls, so every call counts as one."""
        if not self.is_relaxed:
            self.break_all(call)

    def break_all(self, call):
        for capture in self._active:
            capture.broken_by.append(call)

    def blocking(self, stream):
        """The captures that keep a stream from being used: only the legacy stream has any."""
        active = self._active if stream.is_legacy else ()
        return [each for each in active if each.stream.is_blocking]

    def use(self, stream):
        """Work on a capturing stream would go into the user's graph, which is as bad."""
        for capture in filter(None, [stream.capture, *self.blocking(stream)]):
            capture.broken_by.append("work on its stream, or on the legacy stream")
