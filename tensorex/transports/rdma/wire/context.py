"""What the wires of one transport share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple

from tensorex.memory.allocator import Allocator
from tensorex.memory.regions import Region
from tensorex.transports.rdma.device.counters import Counters
from tensorex.transports.rdma.device.spans import Span
from tensorex.transports.rdma.registration.registry import Registry


class RdmaContext(NamedTuple):
    allocator: Allocator
    counters: Counters
    exposed: Registry  # of memory that wires open windows onto, on their device
    # Keeps memory registered for this end to write from, and says with which device.
    sources: Callable[[Sequence[Region]], AbstractAsyncContextManager[tuple[int, list[Span]]]]
    quota_bytes: int  # how much of both kinds can be registered at once
    serves_gpus: bool  # no other device can be nearer to a GPU
