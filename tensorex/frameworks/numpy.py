from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorex.errors import InvalidArgumentError
from tensorex.frameworks.base import Framework
from tensorex.memory.layouts import ArrayKeeper, Layout


class NumPy(Framework):
    name = "numpy"
    on_gpu = False

    def owns(self, value: Any) -> bool:
        return isinstance(value, np.ndarray | np.generic)

    def describe(self, tensor: Any) -> Layout:
        if type(tensor) is not np.ndarray and isinstance(tensor, np.ma.MaskedArray):
            raise InvalidArgumentError("a masked array would lose its mask: send .data and .mask")
        array = np.asarray(tensor)
        flags = array.flags
        return Layout(
            array.ctypes.data,
            array.dtype,
            array.shape,
            None if flags.c_contiguous else array.strides,
            ArrayKeeper(array),
            writable=flags.writeable and isinstance(tensor, np.ndarray),
        )

    def wrap(self, layout: Layout) -> NDArray[Any]:
        return as_array(layout)


def as_array(layout: Layout) -> NDArray[Any]:
    return np.asarray(layout).view(layout.dtype)
