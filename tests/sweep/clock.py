"""A clock that can jump, so that a `timeout` or a `ttl` runs out at a chosen turn.

To the library a jump looks like a loop that was busy for that long, which it must survive.
"""

import time

_real = time.monotonic
_skipped = 0.0


def install():
    """Call this before importing tensorex, which may bind `time.monotonic` to a name."""
    time.monotonic = lambda: _real() + _skipped


def skip(seconds):
    global _skipped
    _skipped += seconds
