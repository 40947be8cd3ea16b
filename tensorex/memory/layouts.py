"""Tensors as tensorex sees them, whichever framework owns the memory."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorex.memory.ready_events import ReadyEvent
from tensorex.memory.regions import MEMORY, Allocation, Owner, Region

_WORDS = MEMORY.cast("P")
_DATA_WORD = object.__basicsize__ // _WORDS.itemsize


@dataclass(slots=True, eq=False)
class Layout:
    address: int  # of the first element
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in bytes; None if row-major with no gaps
    owner: Owner
    gpu: int | None = None
    writable: bool = True
    ready: ReadyEvent | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def region(self) -> Region:
        assert self.strides is None
        return Region(self.address, self.nbytes, self.owner, self.gpu, self.ready)

    def packed_in(self, region: Region) -> Layout:
        """A row-major tensor of this dtype and shape."""
        return Layout(region.address, self.dtype, self.shape, None, region.owner, region.gpu)

    def bounds(self) -> tuple[int, int]:
        if self.strides is None:
            return self.address, self.address + self.nbytes
        return np.lib.array_utils.byte_bounds(self._addresses())

    def overlaps(self, other: Layout) -> bool:
        return np.shares_memory(self._addresses(), other._addresses())

    def _addresses(self) -> NDArray[Any]:
        """An array for address arithmetic alone. On a GPU its elements must not be touched."""
        return np.asarray(replace(self, gpu=None))

    def overlaps_itself(self) -> bool:
        """Whether two elements may share an address, as in a broadcast."""
        if self.strides is None:
            return False
        reach = self.dtype.itemsize
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride < reach:
                return True
            reach += stride * (size - 1)
        return False

    @property
    def __array_interface__(self) -> dict[str, Any]:
        """Opaque elements, so that a copy moves bits and never converts."""
        assert self.gpu is None
        size = self.dtype.itemsize
        return {
            "version": 3,
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"=u{size}" if size in (1, 2, 4, 8) else f"|V{size}",
            "data": (self.address, False),
        }


def strides_unless_packed(
    shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int
) -> tuple[int, ...] | None:
    expected = itemsize
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size > 1 and stride != expected and 0 not in shape:
            return strides
        expected *= size
    return None


@dataclass(slots=True, eq=False)
class ArrayOwner:
    array: NDArray[Any]

    def allocation(self) -> Allocation:
        # NumPy refuses to resize an array that has weak references.
        root = self.array
        while isinstance(root.base, np.ndarray):
            root = root.base
        start, end = np.lib.array_utils.byte_bounds(root)
        return Allocation(root, start, end - start)


@dataclass(slots=True, eq=False)
class ObjectOwner:
    owner: object

    def allocation(self) -> None:
        return None


def address_of(array: NDArray[Any]) -> int:
    """`PyArray_DATA`, which NumPy's ABI fixes. `array.ctypes.data` takes twenty times as long."""
    return _WORDS[id(array) // 8 + _DATA_WORD]


def region_of(array: NDArray[Any]) -> Region:
    """The bytes of a contiguous array."""
    return Region(address_of(array), array.nbytes, ArrayOwner(array))
