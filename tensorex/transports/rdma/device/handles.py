"""Keeps pyverbs objects from closing themselves, above all in a forked child.

A child shares its parent's device context, so a destructor that ran there would destroy the
parent's queue pair or registration. Every object is therefore held until `close`, and whatever is
open at exit is left to the kernel.
"""

from __future__ import annotations

import ctypes
import os
from typing import Any, TypeAlias

Handle: TypeAlias = Any  # a pyverbs object


def _immortal_table() -> dict[Handle, int | None]:
    table: dict[Handle, int | None] = {}
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(table))
    return table


_open = _immortal_table()


def keep(handle: Handle, fd: int | None = None) -> Handle:
    """Hold an object until it is closed. `fd` is its file descriptor, which a child loses."""
    _open[handle] = fd
    return handle


def close(handle: Handle) -> None:
    """Close an object, unless it is closed already or was inherited."""
    if handle in _open:
        handle.close()
        del _open[handle]


def _disown() -> None:
    """An inherited file descriptor would keep the parent's memory pinned after its death."""
    global _open
    inherited, _open = _open, _immortal_table()
    for fd in inherited.values():
        if fd is not None:
            null = os.open(os.devnull, os.O_RDWR)
            os.dup2(null, fd, inheritable=False)
            os.close(null)


os.register_at_fork(after_in_child=_disown)
