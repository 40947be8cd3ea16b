"""A completion queue that wakes the event loop."""

from __future__ import annotations

import asyncio
import errno
import os
from collections.abc import Callable
from contextlib import ExitStack

from tensorex.errors import TransportError
from tensorex.transports.rdma.device import handles, verbs
from tensorex.transports.rdma.device.devices import Device
from tensorex.transports.rdma.device.handles import Handle


class CompletionQueue:
    def __init__(self, device: Device, capacity: int, on_ready: Callable[[], None]) -> None:
        """`on_ready` runs on the loop when there may be something to `take`."""
        self._capacity = capacity
        loop = asyncio.get_running_loop()
        with ExitStack() as opened, verbs.attempting("create a completion queue"):
            self._channel, descriptor = verbs.open_channel(device.context)
            opened.callback(handles.close, self._channel)
            os.set_blocking(descriptor, False)  # pyverbs would wait with the GIL held
            self.handle = verbs.library().CQ(device.context, self._capacity, None, self._channel)
            opened.callback(handles.close, handles.keep(self.handle))
            self.handle.req_notify()
            loop.add_reader(descriptor, on_ready)
            opened.callback(loop.remove_reader, descriptor)
            self._opened = opened.pop_all()

    def take(self) -> list[Handle]:
        """Every completion so far, in order."""
        try:
            with verbs.attempting("read the completion channel"):
                self._channel.get_cq_event(self.handle)
                self.handle.ack_events(1)
                self.handle.req_notify()  # before the poll, or one could slip in between
        except TransportError as error:
            if verbs.errno_of(error) != errno.EAGAIN:
                raise
        return self.poll()

    def poll(self) -> list[Handle]:
        """As `take`, with no system call. The loop may then be woken for nothing."""
        with verbs.attempting("poll for completions"):
            completions: list[Handle] = self.handle.poll(self._capacity)[1]
        return completions

    def close(self) -> None:
        self._opened.close()
