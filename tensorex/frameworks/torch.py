from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from tensorex.dtypes import EXTENDED, DType, parse_dtype
from tensorex.errors import InvalidArgumentError
from tensorex.frameworks.base import Framework
from tensorex.frameworks.numpy import as_array
from tensorex.memory.layouts import Layout
from tensorex.memory.regions import Allocation

_numpy_dtype = lru_cache(maxsize=64)(parse_dtype)


@dataclass(slots=True, eq=False)
class TorchKeeper:
    tensor: Any

    def allocation(self) -> Allocation:
        import torch

        storage = self.tensor.untyped_storage()
        if storage.resizable():
            # A storage that shrank and regrew could have new pages at its old address.
            # Showing it to NumPy fixes its size for good.
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
        return Allocation(storage, storage.data_ptr(), storage.nbytes())


class Torch(Framework):
    name = "torch"
    tensor_class = "Tensor"

    def describe(self, tensor: Any) -> Layout:
        if tensor.layout != self.module.strided or tensor.is_quantized or tensor.is_nested:
            raise InvalidArgumentError(
                "sparse, quantised and nested tensors cannot be sent: send their dense components"
            )
        if not tensor.is_cpu:
            raise InvalidArgumentError(f"tensors on the {tensor.device} device cannot be sent")
        lazy = tensor.is_conj() or tensor.is_neg()  # its memory does not hold its values
        plain = tensor.detach().resolve_conj().resolve_neg() if lazy else tensor.detach()
        address, dtype = plain.data_ptr(), _numpy_dtype(plain.dtype)
        if plain.numel() and not (address and plain.untyped_storage().nbytes()):
            raise InvalidArgumentError(
                f"this {type(tensor).__name__} has no memory of its own: send its local tensor"
            )
        packed = plain.is_contiguous()
        strides = None if packed else tuple(step * dtype.itemsize for step in plain.stride())
        keeper = TorchKeeper(plain)
        return Layout(address, dtype, tuple(plain.shape), strides, keeper, writable=not lazy)

    def check(self, dtype: DType) -> None:
        self._dtype(dtype)

    def wrap(self, layout: Layout) -> Any:
        if layout.dtype.type in _EXTENDED_TYPES:
            bits = np.asarray(layout).view(f"i{layout.dtype.itemsize}")
            return self.module.from_numpy(bits).view(self._dtype(layout.dtype))
        return self.module.from_numpy(as_array(layout))

    @lru_cache(maxsize=64)  # noqa: B019
    def _dtype(self, dtype: DType) -> Any:
        found = getattr(self.module, dtype.name, None)
        if not dtype.isnative or not isinstance(found, self.module.dtype):
            raise InvalidArgumentError(f"PyTorch has no dtype {dtype}: pass framework='numpy'")
        return found


_EXTENDED_TYPES = {dtype.type for dtype in EXTENDED.values()}
