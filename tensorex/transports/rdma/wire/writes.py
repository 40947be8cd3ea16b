"""A connection on which both ends WRITE, and hear of each other's WRITEs by immediate data.

The peer can write only the memory that is meant for it, and only for as long as it is. No
registration allows remote writes. Type 2 memory windows do, and each works only on the queue pair
that bound it, so its key is of no use to another peer.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from tensorex.concurrency import resolve
from tensorex.errors import TransportError
from tensorex.transports.rdma.device import verbs
from tensorex.transports.rdma.device.devices import Counters, Device
from tensorex.transports.rdma.device.queues import QueuePair
from tensorex.transports.rdma.device.spans import Span
from tensorex.transports.rdma.device.verbs import Binding, Handle, MemoryWindow, RdmaOp
from tensorex.transports.rdma.registration.registry import Registry
from tensorex.v1.rdma_pb2 import RdmaAddress

# A completion wakes the loop, so few WRITEs ask for one. It frees the slots of those before it.
SIGNAL_EVERY = 64
NOTHING = RdmaOp(0, 0, 0, 0, 0)  # a device checks neither key of an empty WRITE


class Write(NamedTuple):
    op: RdmaOp | Binding  # a binding takes its turn among the WRITEs, but stays at this end
    word: int | None = None  # for the peer, once the bytes are in place
    on_done: Callable[[], None] | None = None


class WriteQueue:
    def __init__(
        self,
        device: Device,
        counters: Counters,
        depth: int,
        on_words: Callable[[list[int]], None],
        on_failure: Callable[[str], None],
    ) -> None:
        """The peer must never send more than `depth` words that `on_words` has not been given."""
        self._counters, self._depth = counters, depth
        self._on_words, self._on_failure = on_words, on_failure
        self._loop = asyncio.get_running_loop()
        self._pair = QueuePair(device, self._on_ready, writes=depth)
        self.address = self._pair.address
        self.failure: str | None = None  # why it is closed
        self._unposted: deque[Write] = deque()
        self._posted = self._completed = verbs.RECEIVE_LABEL  # WRITEs are labelled by number
        self._callbacks: dict[int, Callable[[], None]] = {}
        self._flushes: set[asyncio.Future[None]] = set()

    def connect(self, peer: RdmaAddress) -> None:
        self._pair.connect(peer)
        verbs.post_receives(self._pair.handle, self._depth)

    def write(self, write: Write) -> None:
        if self.failure is None:
            self._unposted.append(write)
            self._post()

    def check_open(self) -> None:
        if self.failure is not None:
            raise TransportError(self.failure)

    def new_memory_window(self) -> MemoryWindow:
        self.check_open()
        return self._pair.new_memory_window()

    async def flush(self) -> None:
        """Wait until the peer's device has every WRITE so far, or the queue has closed."""
        if self._completed != self._posted:
            await self.complete(NOTHING)

    async def complete(self, request: RdmaOp | Binding) -> None:
        """Post a request, and wait until it is done or the queue has closed."""
        if self.failure is not None:
            return
        flushed: asyncio.Future[None] = self._loop.create_future()
        self._flushes.add(flushed)
        try:
            self.write(Write(request, on_done=partial(resolve, flushed, None)))
            await flushed
        finally:
            self._flushes.remove(flushed)

    def poll(self) -> bool:
        """Handle what has completed, before the loop is woken for it. False if nothing had."""
        return self.failure is None and self._collect(self._pair.completions.poll)

    def fail(self, failure: str) -> None:
        """Close now, and say so in a later turn, since this may be inside any call."""
        if self.failure is None:
            self.close(failure)
            self._loop.call_soon(self._on_failure, failure)

    def close(self, failure: str) -> None:
        """Once this returns, neither end's WRITEs touch this end's memory."""
        if self.failure is not None:
            return
        self.failure = failure
        self._pair.close()
        self._unposted.clear()
        self._callbacks.clear()
        for flushed in self._flushes:
            resolve(flushed, None)

    def _post(self) -> None:
        while self._unposted and self._posted - self._completed < self._depth:
            op, word, on_done = self._unposted.popleft()
            self._posted += 1
            if on_done is not None:
                self._callbacks[self._posted] = on_done
            signal = on_done is not None or self._posted % SIGNAL_EVERY == 0
            try:
                with verbs.attempting("post to a wire"):
                    if isinstance(op, RdmaOp):
                        self._counters.writes += 1
                        verbs.post_write(self._pair.handle, op, word, self._posted, signal)
                    else:
                        self._counters.bindings += 1
                        verbs.post_binding(self._pair.handle, op, self._posted, signal)
            except TransportError as error:
                self.fail(str(error))

    def _on_ready(self) -> None:
        self._collect(self._pair.completions.take)

    def _collect(self, take: Callable[[], list[Handle]]) -> bool:
        words: list[int] = []
        try:
            if not (completions := take()):
                return False
            for completion in completions:
                if completion.status != verbs.IBV_WC_SUCCESS:
                    raise TransportError(self._pair.explain("a WRITE to", completion.status))
                if completion.wr_id == verbs.RECEIVE_LABEL:
                    words.append(verbs.word_of(completion))
                else:
                    self._completed = completion.wr_id
                    if on_done := self._callbacks.pop(completion.wr_id, None):
                        on_done()
            # Before anything that lets the peer send more.
            verbs.post_receives(self._pair.handle, len(words))
        except TransportError as error:
            self.fail(str(error))
        self._post()
        if words:
            self._on_words(words)
        return True


class WriteAccess(NamedTuple):
    spans: list[Span]  # as the peer names them
    bindings: list[Binding]


class MemoryWindows:
    """A wire's memory windows. They are reused, as making one costs about a registration."""

    def __init__(self, queue: WriteQueue, registry: Registry) -> None:
        self._queue, self._registry = queue, registry
        self._idle: deque[MemoryWindow] = deque()

    def reserve(self, local: Sequence[Span]) -> WriteAccess:
        """Memory windows for spans that the registry holds. Their keys open nothing yet."""
        while len(self._idle) < len(local):
            self._idle.append(self._queue.new_memory_window())
        access = WriteAccess([], [])
        for address, nbytes, key in local:
            window = self._idle.popleft()
            extent = verbs.extent(self._registry.handle(key), address, nbytes)
            access.spans.append(Span(address, nbytes, window.key))
            access.bindings.append(Binding(window, extent))
        return access

    def open(self, access: WriteAccess) -> None:
        """It takes effect before any later WRITE of this end's reaches the peer."""
        for binding in access.bindings:
            self._queue.write(Write(binding))

    def revoke(self, access: WriteAccess, on_done: Callable[[], None]) -> None:
        """The memory must stay registered and reserved until `on_done`, or the queue's end."""
        windows = [binding.window for binding in access.bindings]

        def recycle() -> None:
            self._idle += windows
            on_done()

        for window in windows[:-1]:
            self._queue.write(Write(Binding(window, None)))
        self._queue.write(Write(Binding(windows[-1], None), on_done=recycle))
