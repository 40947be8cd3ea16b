"""A value of any shape as the named arrays that a file can hold."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorex.quoting import quoted

Tensors: TypeAlias = dict[str, NDArray[Any]]


def is_tree(value: Any) -> bool:
    return isinstance(value, dict | list | tuple)


def flatten(value: Any, name: str) -> Tensors:
    """Each leaf under its path, joined by dots. A value that is one leaf goes under `name`."""
    tensors: Tensors = {}
    for path, leaf in _leaves(value, ()):
        key = ".".join(path) if path else name
        if key in tensors:
            raise ValueError(f"two leaves would both be named {quoted(key)}")
        tensors[key] = _array(key, leaf)
    if not tensors:
        raise ValueError("the value holds no tensors")
    return tensors


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if not is_tree(value):
        yield path, value
        return
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaves(child, (*path, str(key)))


def _array(key: str, leaf: Any) -> NDArray[Any]:
    array = np.asarray(leaf)
    # NumPy drops the NULs that end a string.
    if array.dtype.kind == "O" or (isinstance(leaf, str | bytes) and array.item() != leaf):
        raise ValueError(f"{quoted(key)} is {quoted(leaf)}, which no array can hold")
    return array
