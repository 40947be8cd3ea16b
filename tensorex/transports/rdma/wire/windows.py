"""Lets a wire's peer write exactly the memory that is meant for it, for as long as it is.

No registration allows remote writes. Type 2 memory windows do, and each of those answers only on
the queue pair that bound it, so its key is of no use to another peer.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorex.transports.rdma.device import verbs
from tensorex.transports.rdma.device.spans import Span
from tensorex.transports.rdma.device.verbs import Binding, Window
from tensorex.transports.rdma.registration.registry import Registry
from tensorex.transports.rdma.wire.writes import Write, WriteQueue


class Grant(NamedTuple):
    spans: list[Span]  # as the peer names them
    bindings: list[Binding]


class Windows:
    """They are reused, since making one costs about as much as a registration."""

    def __init__(self, queue: WriteQueue, registry: Registry) -> None:
        self._queue, self._registry = queue, registry
        self._idle: deque[Window] = deque()

    def reserve(self, local: Sequence[Span]) -> Grant:
        """Windows for spans that the registry holds. Their keys open nothing yet."""
        while len(self._idle) < len(local):
            self._idle.append(self._queue.new_window())
        grant = Grant([], [])
        for address, nbytes, key in local:
            window = self._idle.popleft()
            extent = verbs.extent(self._registry.handle(key), address, nbytes)
            grant.spans.append(Span(address, nbytes, window.key))
            grant.bindings.append(Binding(window, extent))
        return grant

    def open(self, grant: Grant) -> None:
        """It takes effect before any later WRITE of this end's reaches the peer."""
        for binding in grant.bindings:
            self._queue.write(Write(binding))

    def revoke(self, grant: Grant, on_done: Callable[[], None]) -> None:
        """The memory must stay registered and reserved until `on_done`, or the queue's end."""
        windows = [binding.window for binding in grant.bindings]

        def recycle() -> None:
            self._idle += windows
            on_done()

        for window in windows[:-1]:
            self._queue.write(Write(Binding(window, None)))
        self._queue.write(Write(Binding(windows[-1], None), on_done=recycle))
