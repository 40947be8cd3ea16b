"""Byte counts and durations as users write them."""

from __future__ import annotations

import math
import re
from decimal import Decimal
from numbers import Integral, Real

from tensorex.errors import InvalidArgumentError
from tensorex.quoting import quoted

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("b", 1000), ("ib", 1024), ("i", 1024), ("", 1024))
}
_SIZE = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]+)?)(?:\s*([a-z]+))?\s*")


def parse_size(what: str, size: object) -> int:
    if isinstance(size, Integral) and not isinstance(size, bool) and int(size) >= 0:
        return int(size)
    match = _SIZE.fullmatch(size.lower()) if isinstance(size, str) else None
    if match is None or (unit := match[2] or "") not in _UNITS:
        raise InvalidArgumentError(
            f"{what} must be a byte count or text such as '64MiB' or '4GB', not {quoted(size)}"
        )
    return int(float(match[1]) * _UNITS[unit])


def format_size(nbytes: int) -> str:
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if nbytes >= unit:
            return f"{nbytes / unit:.4g} {name}"
    return f"{nbytes} bytes"


def check_seconds(what: str, seconds: object) -> float | None:
    """A duration as a float, or None for no limit."""
    if seconds is None:
        return None
    if isinstance(seconds, float | int | Real | Decimal) and not isinstance(seconds, bool):
        try:
            if (number := float(seconds)) >= 0:
                return None if math.isinf(number) else number
        except (OverflowError, ValueError):
            pass
    raise InvalidArgumentError(
        f"{what} must be a number of seconds, 0 or more, not {quoted(seconds)}"
    )
