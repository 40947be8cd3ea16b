from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorex.dtypes import DType, is_unknown_to_jax_and_cupy
from tensorex.errors import FailedPreconditionError, InvalidArgumentError
from tensorex.memory.layouts import Layout
from tensorex.values.frameworks.base import Framework
from tensorex.values.frameworks.dlpack import DLPack, raise_if_exhausted
from tensorex.values.frameworks.numpy import NumPy


class Jax(Framework):
    name = "jax"
    tensor_class = "Array"

    def describe(self, tensor: Any) -> Layout:
        try:
            if any(device.platform != "cpu" for device in tensor.devices()):
                layout = DLPack().describe(tensor)
                layout.writable = True  # as `out`, at the caller's word: see docs/gpu.md
                return layout
            layout = NumPy().describe(np.asarray(tensor))
        # A tracer, a random key, or an array that was donated or is spread over devices.
        except (AttributeError, BufferError, RuntimeError, TypeError) as error:
            raise InvalidArgumentError(f"this JAX array cannot be read: {error}") from error
        layout.writable = False
        return layout

    def mark(self, layouts: Sequence[Layout], streams: dict[int, Any]) -> None:
        DLPack().mark(layouts, streams)

    def follow_readers(self, layouts: Sequence[Layout]) -> None:
        # DLPack orders us after an array's producer. A new array's comes after all that is queued.
        for gpu in {layout.gpu for layout in layouts if layout.gpu is not None}:
            with self.on_stream(gpu):
                DLPack().describe(self.empty((8,), np.dtype(np.uint8), gpu, None))

    def written(self, tensor: Any) -> Any:
        # A new array over the same buffer: the old one may remember its old values on the host.
        rebuild = self.module.make_array_from_single_device_arrays
        return rebuild(tensor.shape, tensor.sharding, [tensor])

    def empty(self, shape: tuple[int, ...], dtype: DType, gpu: int, stream: Any) -> Any:
        jax = self.module
        try:
            (device,) = (d for d in jax.local_devices(backend="gpu") if d.local_hardware_id == gpu)
        except (RuntimeError, ValueError) as error:
            raise FailedPreconditionError(
                f"this JAX cannot use cuda:{gpu}: install jax[cuda], or pass framework='cupy'"
            ) from error
        try:
            with jax.default_device(device):
                return jax.device_put(jax.numpy.zeros(shape, dtype), device)
        except (RuntimeError, ValueError) as error:
            raise_if_exhausted(error)
            raise

    def check(self, dtype: DType) -> None:
        if is_unknown_to_jax_and_cupy(dtype):
            raise InvalidArgumentError(f"JAX has no dtype {dtype}: pass framework='numpy'")
        if self.module.dtypes.canonicalize_dtype(dtype) != dtype:
            raise InvalidArgumentError(
                f"JAX would narrow {dtype}: turn on jax_enable_x64, or pass framework='numpy'"
            )

    def cast_on_host(self, source: NDArray[Any], target: NDArray[Any]) -> None:
        for array in (source, target):  # the caller may have had 64 bits on its own thread only
            self.check(array.dtype)
        np.copyto(target, self.from_numpy(source).astype(target.dtype))

    def from_numpy(self, array: NDArray[Any]) -> Any:
        return self.module.device_put(array, self.module.devices("cpu")[0])
