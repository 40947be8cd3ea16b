from __future__ import annotations

from typing import Any

import numpy as np

from tensorex.dtypes import DType
from tensorex.errors import InvalidArgumentError
from tensorex.frameworks.base import Framework
from tensorex.frameworks.numpy import NumPy, as_array
from tensorex.memory.layouts import Layout


class Jax(Framework):
    name = "jax"
    tensor_class = "Array"

    def describe(self, tensor: Any) -> Layout:
        try:
            array = np.asarray(tensor)
        except (TypeError, RuntimeError) as error:  # a tracer, a random key, a donated array
            raise InvalidArgumentError(f"this JAX array cannot be read: {error}") from error
        layout = NumPy().describe(array)
        layout.writable = False
        return layout

    def check(self, dtype: DType) -> None:
        if not dtype.isnative or dtype.kind in "mM" or dtype.char in "gG":
            raise InvalidArgumentError(f"JAX has no dtype {dtype}: pass framework='numpy'")
        if self.module.dtypes.canonicalize_dtype(dtype) != dtype:
            raise InvalidArgumentError(
                f"JAX would narrow {dtype}: turn on jax_enable_x64, or pass framework='numpy'"
            )

    def wrap(self, layout: Layout) -> Any:
        return self.module.device_put(as_array(layout), self.module.devices("cpu")[0])
