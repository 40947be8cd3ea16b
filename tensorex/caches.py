"""A cache that is bounded in bytes, for entries whose sizes a user chooses."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")
# Of each cache whose keys are shapes. A job repeats fewer than this, or else it seldom repeats one,
# and then a larger cache would only look like a leak for hours while it filled.
MAX_ENTRIES = 1024


class BoundedCache(Generic[K, V]):
    """The oldest entries make way. The newest always stays, however large it is."""

    def __init__(self, limit: int, on_evict: Callable[[K, V], object] | None = None) -> None:
        self._limit, self._on_evict = limit, on_evict
        self._entries: dict[K, V] = {}
        self._sizes: OrderedDict[K, int] = OrderedDict()
        self._lock = threading.RLock()  # callers take values apart on their own threads
        self.nbytes = 0
        self.get = self._entries.get

    def add(self, key: K, value: V, nbytes: int) -> None:
        with self._lock:
            self.discard(key)
            nbytes = max(nbytes, self._limit // MAX_ENTRIES)
            while self._sizes and self.nbytes + nbytes > self._limit:
                oldest = next(iter(self._sizes))
                evicted = self._entries[oldest]
                self.discard(oldest)
                if self._on_evict is not None:
                    self._on_evict(oldest, evicted)
            self._entries[key], self._sizes[key] = value, nbytes
            self.nbytes += nbytes

    def discard(self, key: K) -> None:
        with self._lock:
            self._entries.pop(key, None)
            self.nbytes -= self._sizes.pop(key, 0)
