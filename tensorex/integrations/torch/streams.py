"""Carries a caller's place on its CUDA streams over to another thread."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import cuda

from tensorex.memory.gpu.library import relaxed, relaxed_on_stream


def gpus_of(tensors: Iterable[torch.Tensor]) -> list[Any]:
    return list({tensor.device: None for tensor in tensors if tensor.is_cuda})


class SideStreams:
    """A stream of one group's own on each GPU, so that the caller's later kernels can overlap."""

    def __init__(self) -> None:
        self._streams: dict[Any, Any] = {}

    @staticmethod
    def mark(tensors: Iterable[torch.Tensor]) -> dict[Any, Any]:
        """On the calling thread: record an event on the current stream of each tensor's GPU."""
        events = {}
        for gpu in gpus_of(tensors):
            stream = cuda.current_stream(gpu)
            with relaxed_on_stream(stream.device_index, stream.cuda_stream):
                events[gpu] = stream.record_event()
        return events

    @staticmethod
    def select(gpus: Iterable[Any]) -> None:
        """On a thread of the group's. Leaving a stream selects the thread's earlier GPU again,
        which would make a context on GPU 0."""
        for gpu in gpus:
            cuda.set_device(gpu)

    @contextmanager
    def after(self, events: dict[Any, Any]) -> Iterator[None]:
        """On any thread: a block whose kernels and transfers follow the events, and end with it."""
        with ExitStack() as stack:
            if events:
                stack.enter_context(relaxed())
            for gpu, event in events.items():
                if gpu not in self._streams:
                    self._streams[gpu] = cuda.Stream(gpu)
                stream = self._streams[gpu]
                stream.wait_event(event)
                stack.enter_context(cuda.stream(stream))
                # The caller may then free its tensors, whose use here the allocator cannot see.
                stack.callback(stream.synchronize)
            yield
