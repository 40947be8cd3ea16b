from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from tensorex.dtypes import DType, is_unknown_to_jax_and_cupy
from tensorex.errors import InvalidArgumentError
from tensorex.memory.gpu.driver import cuda, loaded
from tensorex.memory.gpu.library import relaxed_on_stream
from tensorex.memory.layouts import Layout, ObjectOwner
from tensorex.values.frameworks.base import Framework, mark_streams


class CuPy(Framework):
    name = "cupy"
    tensor_class = "ndarray"
    on_host = False

    def describe(self, tensor: Any) -> Layout:
        strides = None if tensor.flags.c_contiguous or not tensor.size else tensor.strides
        owner = ObjectOwner(tensor)
        return Layout(tensor.data.ptr, tensor.dtype, tensor.shape, strides, owner, tensor.device.id)

    def mark(self, layouts: Sequence[Layout], streams: dict[int, Any]) -> None:
        mark_streams(layouts, lambda gpu: streams.get(gpu) or cuda().current_stream(gpu))

    def streams(self) -> dict[int, Any]:
        count = len(cuda().uuids) if loaded() else 0
        return {gpu: cuda().current_stream(gpu) for gpu in range(count)}

    def on_stream(self, gpu: int, stream: Any = None) -> AbstractContextManager[None]:
        return relaxed_on_stream(gpu, (stream or cuda().current_stream(gpu)).ptr)

    def check(self, dtype: DType) -> None:
        if is_unknown_to_jax_and_cupy(dtype):
            raise InvalidArgumentError(f"CuPy has no dtype {dtype}: pass device='cpu'")

    def empty(self, shape: tuple[int, ...], dtype: DType, gpu: int, stream: Any) -> Any:
        try:
            return cuda().new_array(gpu, stream, shape, dtype)
        except (TypeError, ValueError) as error:
            raise _lacks(dtype) from error

    def wrap(self, layout: Layout) -> Any:
        try:
            return cuda().array_over(layout)
        except (TypeError, ValueError) as error:
            raise _lacks(layout.dtype) from error


def _lacks(dtype: DType) -> InvalidArgumentError:
    return InvalidArgumentError(f"this CuPy has no dtype {dtype}: use PyTorch or JAX for it")
