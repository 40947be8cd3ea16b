"""Remembers registrations for as long as their allocations live."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from tensorex.memory.slabs import on_death
from tensorex.threads import call_on
from tensorex.transports.rdma.registration.pieces import Cut
from tensorex.transports.rdma.registration.quotas import Pin, lock


@dataclass(eq=False)
class _Entry:
    key: int
    anchor: weakref.ref[object]
    extent: tuple[int, int]
    pins: dict[int, Pin] = field(default_factory=dict)  # by the piece's address
    stop_watching: Callable[[], object] = lambda: None


class Cache:
    """Keyed by the anchor and never by address, which a new allocation may reuse.

    Callers hold the lock.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._entries: dict[int, _Entry] = {}
        self._homes: dict[Pin, tuple[_Entry, int]] = {}

    def find(self, cut: Cut) -> Pin | None:
        entry = self._entry(cut)
        return entry.pins.get(cut.piece) if entry else None

    def add(self, cut: Cut, pin: Pin) -> None:
        entry = self._entry(cut)
        if entry is None:
            anchor, address, nbytes = cut.allocation
            entry = _Entry(id(anchor), weakref.ref(anchor), (address, nbytes))
            # A finaliser runs on any thread and inside any statement, so it only leaves word.
            entry.stop_watching = on_death(anchor, call_on, self._loop, self._drain, entry)
            self._entries[entry.key] = entry
        entry.pins[cut.piece] = pin
        self._homes[pin] = entry, cut.piece

    def remove(self, pin: Pin) -> None:
        entry, piece = self._homes.pop(pin)
        del entry.pins[piece]
        if not entry.pins:
            self._unlist(entry)

    def _entry(self, cut: Cut) -> _Entry | None:
        anchor, address, nbytes = cut.allocation
        entry = self._entries.get(id(anchor))
        if entry is None or (entry.anchor() is anchor and entry.extent == (address, nbytes)):
            return entry
        # Either the id has passed to a new object, or the anchor's memory has moved.
        self._unlist(entry)
        self._loop.call_soon(self._drain, entry)
        return None

    def _unlist(self, entry: _Entry) -> None:
        entry.stop_watching()
        if self._entries.get(entry.key) is entry:
            del self._entries[entry.key]

    def _drain(self, entry: _Entry) -> None:
        """One piece in each turn of the loop, because deregistering holds the GIL too."""
        with lock:
            if entry.pins:
                pin = next(iter(entry.pins.values()))
                pin.quota.retire(pin)
                self._loop.call_soon(self._drain, entry)
