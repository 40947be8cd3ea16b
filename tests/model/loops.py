"""Event loops that turn only when told to, on a clock that moves only when told to."""

import asyncio
import heapq
import math
from collections import deque


class Clock:
    now = 1000.0

    def monotonic(self):
        return self.now


class _Task(asyncio.Task):
    """A set of these has the same order on every run, which a set of plain ones has not."""

    def __init__(self, number, coro, **options):
        self._number = number
        super().__init__(coro, **options)

    def __hash__(self):
        return self._number


class SteppedLoop(asyncio.AbstractEventLoop):
    """One stands for a process."""

    def __init__(self, clock, crashes):
        self.clock, self._crashes = clock, crashes
        self.ready = deque()
        self._timers = []
        self._count = 0
        self.tasks = {}

    def time(self):
        return self.clock.now

    def call_soon(self, callback, *args, context=None):
        self.ready.append(handle := asyncio.Handle(callback, args, self, context))
        return handle

    call_soon_threadsafe = call_soon

    def call_at(self, when, callback, *args, context=None):
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        self._count += 1
        heapq.heappush(self._timers, (when, self._count, handle))
        return handle

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self.time() + delay, callback, *args, context=context)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, **options):
        self._count += 1
        task = _Task(self._count, coro, loop=self, **options)
        self.tasks[task] = None
        task.add_done_callback(self.tasks.pop)
        return task

    def get_debug(self):
        return False

    def is_running(self):
        return True

    def is_closed(self):
        return False

    def call_exception_handler(self, context):
        self._crashes.append(context.get("exception") or AssertionError(context["message"]))

    def _timer_handle_cancelled(self, handle):
        pass

    def next_timer(self):
        while self._timers and self._timers[0][2].cancelled():
            heapq.heappop(self._timers)
        return self._timers[0][0] if self._timers else math.inf

    def ring_timers(self):
        while self.next_timer() <= self.clock.now:
            self.ready.append(heapq.heappop(self._timers)[2])

    def turn(self):
        asyncio._set_running_loop(self)
        try:
            for _ in range(len(self.ready)):
                if not (handle := self.ready.popleft()).cancelled():
                    handle._run()
        finally:
            asyncio._set_running_loop(None)

    def finish(self, task):
        """Run alone, on a clock of its own, until a task is done."""
        now, self.clock = self.clock.now, Clock()
        self.clock.now = now
        while self.ready or not task.done():
            if not self.ready:
                self.clock.now = max(self.clock.now, self.next_timer())
                assert self.clock.now < now + 60, "it never ended"
                self.ring_timers()
            self.turn()
        task.result()
