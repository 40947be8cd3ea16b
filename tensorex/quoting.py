"""Shows text from users and files: briefly however large it is, and safely on a terminal."""

from __future__ import annotations

import reprlib


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 2, 200, 200

    def repr_int(self, x: int, level: int) -> str:
        # Python refuses to print thousands of digits.
        return repr(x) if x.bit_length() <= 128 else f"<an int of {x.bit_length()} bits>"


quoted = _Brief().repr


def printable(text: str) -> str:
    """One line, with control characters spelled out so that a terminal does not obey them."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
