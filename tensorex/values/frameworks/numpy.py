from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorex.errors import InvalidArgumentError
from tensorex.memory.layouts import ArrayOwner, Layout, address_of
from tensorex.values.frameworks.base import Framework
from tensorex.values.specs import Spec, spec_of


class NumPy(Framework):
    name = "numpy"
    on_gpu = False

    def owns(self, value: Any) -> bool:
        return isinstance(value, np.ndarray | np.generic) and not isinstance(value, str | bytes)

    def describe(self, tensor: Any) -> Layout:
        if type(tensor) is not np.ndarray:
            if isinstance(tensor, np.ma.MaskedArray):
                raise InvalidArgumentError(
                    "a masked array would lose its mask: send .data and .mask"
                )
            layout = self.describe(np.asarray(tensor))
            layout.writable &= isinstance(tensor, np.ndarray)
            return layout
        flags = tensor.flags
        return Layout(
            address_of(tensor),
            tensor.dtype,
            tensor.shape,
            None if flags.c_contiguous else tensor.strides,
            ArrayOwner(tensor),
            None,
            flags.writeable,
        )

    def locate(self, tensor: Any, writing: bool) -> tuple[Spec, int] | None:
        if type(tensor) is not np.ndarray:
            return None
        flags = tensor.flags
        if not flags.c_contiguous or (writing and not flags.writeable):
            return None
        return spec_of("numpy", tensor.dtype, tensor.shape), address_of(tensor)

    def owner(self, tensor: Any) -> ArrayOwner:
        return ArrayOwner(tensor)

    def uses_streams(self) -> bool:
        return False

    def wrapper(self, dtype: np.dtype[Any]) -> Callable[[NDArray[Any]], Any]:
        return self.from_numpy

    def from_numpy(self, array: NDArray[Any]) -> Any:
        return array
