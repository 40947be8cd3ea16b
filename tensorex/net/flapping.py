"""Remembers, from one session to the next, the wires that open and then break.

A session ends with its wire, so one that always chose the same broken wire would never get far.
Which of wire and stream broke first cannot be told, so every early end counts against the wire.
"""

from __future__ import annotations

import math
import time
from collections import OrderedDict
from typing import TypeAlias

BREAKS = 3  # in a row, after which a wire is passed over
SOUND_SECONDS = 30.0  # one that lasted this long is not to blame
MAX_REMEMBERED = 4096

Path: TypeAlias = tuple[int, int, str]  # the incarnations of both ends, and the transport
_breaks: OrderedDict[Path, tuple[int, float]] = OrderedDict()  # how many, and when the last was


def note_end(path: Path, opened: float) -> bool:
    """Returns whether this was the break that had it passed over."""
    count, now = _breaks.pop(path, (0, 0.0))[0] + 1, time.monotonic()
    if now - opened > SOUND_SECONDS:
        return False
    _breaks[path] = count, now
    if len(_breaks) > MAX_REMEMBERED:
        _breaks.popitem(last=False)
    return count == BREAKS


def seconds_passed_over(path: Path) -> float:
    """Infinite for a wire that is not."""
    count, last = _breaks.get(path, (0, 0.0))
    return time.monotonic() - last if count >= BREAKS else math.inf
