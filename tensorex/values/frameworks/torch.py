from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, cast

from numpy.typing import NDArray

from tensorex.dtypes import DType, is_extended, parse_dtype
from tensorex.errors import FailedPreconditionError, InvalidArgumentError
from tensorex.memory.gpu.cuda import out_of_memory
from tensorex.memory.layouts import Layout
from tensorex.memory.regions import Allocation
from tensorex.values.frameworks.base import Framework
from tensorex.values.specs import Spec, spec_of

_numpy_dtype = lru_cache(maxsize=64)(parse_dtype)


@lru_cache(maxsize=1024)
def _spec(dtype: Any, shape: Sequence[int]) -> Spec:
    return spec_of("torch", _numpy_dtype(dtype), tuple(shape))


@dataclass(slots=True, eq=False)
class TorchOwner:
    tensor: Any

    def allocation(self) -> Allocation | None:
        import torch

        if not self.tensor.is_cpu:
            return None
        storage = self.tensor.untyped_storage()
        if storage.resizable():
            # A storage that shrank and regrew could have new pages at its old address.
            # Showing it to NumPy fixes its size for good.
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
        return Allocation(storage, storage.data_ptr(), storage.nbytes())


@dataclass(slots=True, eq=False)
class _TorchEvent:
    """PyTorch's own event, so that marking a pinned host tensor needs no CuPy."""

    event: Any

    @property
    def handle(self) -> int:
        return int(self.event.cuda_event)

    def done(self) -> bool:
        return bool(self.event.query())


class Torch(Framework):
    name = "torch"
    tensor_class = "Tensor"

    def describe(self, tensor: Any) -> Layout:
        if tensor.layout != self.module.strided or tensor.is_quantized or tensor.is_nested:
            raise InvalidArgumentError(
                "sparse, quantised and nested tensors cannot be sent: send their dense components"
            )
        if not (tensor.is_cpu or tensor.is_cuda):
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
        gpu = None if plain.is_cpu else plain.get_device()
        return Layout(address, dtype, tuple(plain.shape), strides, TorchOwner(plain), gpu, not lazy)

    def locate(self, tensor: Any, writing: bool) -> tuple[Spec, int] | None:
        torch = self.module
        if type(tensor) is not torch.Tensor and type(tensor) is not torch.nn.Parameter:
            return None
        try:
            if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_neg():
                return None
            spec, address = _spec(tensor.dtype, tensor.shape), tensor.data_ptr()
        except RuntimeError:  # it is sparse, nested or a wrapper
            return None
        assert spec.dtype is not None
        has_memory = address > tensor.storage_offset() * spec.dtype.itemsize
        if not has_memory or (spec.dtype.kind == "c" and tensor.is_conj()):
            return None
        return None if torch.cuda.is_initialized() and tensor.is_pinned() else (spec, address)

    def owner(self, tensor: Any) -> TorchOwner:
        return TorchOwner(tensor.detach())

    def uses_streams(self) -> bool:
        return bool(self.module.cuda.is_initialized())

    def mark(self, layouts: Sequence[Layout], streams: dict[int, Any]) -> None:
        cuda, markers = self.module.cuda, {}
        if not cuda.is_initialized():
            return
        for layout in layouts:
            gpu = layout.gpu
            # A pinned host tensor may be the target of a copy that is still queued.
            if gpu is not None or cast(TorchOwner, layout.owner).tensor.is_pinned():
                if gpu not in markers:
                    stream = streams[gpu] if gpu in streams else cuda.current_stream(gpu)
                    markers[gpu] = _TorchEvent(stream.record_event())
                layout.ready = markers[gpu]

    def streams(self) -> dict[int, Any]:
        cuda = getattr(sys.modules.get(self.name), "cuda", None)
        if cuda is None or not cuda.is_initialized():
            return {}
        return {gpu: cuda.current_stream(gpu) for gpu in range(cuda.device_count())}

    def empty(self, shape: tuple[int, ...], dtype: DType, gpu: int, stream: Any) -> Any:
        torch = self.module
        if not torch.cuda.is_available():
            raise FailedPreconditionError(
                "this PyTorch cannot use the GPU: install a CUDA build, or pass framework='cupy'"
            )
        try:
            with torch.cuda.device(gpu), torch.cuda.stream(stream):
                return torch.empty(shape, dtype=self._dtype(dtype), device=f"cuda:{gpu}")
        except torch.cuda.OutOfMemoryError as error:
            raise out_of_memory(str(error).partition(". GPU")[0]) from None

    def check(self, dtype: DType) -> None:
        self._dtype(dtype)

    def wrapper(self, dtype: DType) -> Callable[[NDArray[Any]], Any]:
        self.check(dtype)
        return self.from_numpy if is_extended(dtype) else self.module.from_numpy

    def from_numpy(self, array: NDArray[Any]) -> Any:
        if is_extended(array.dtype):
            bits = array.view(f"i{array.itemsize}")
            return self.module.from_numpy(bits).view(self._dtype(array.dtype))
        return self.module.from_numpy(array)

    @lru_cache(maxsize=64)  # noqa: B019
    def _dtype(self, dtype: DType) -> Any:
        found = getattr(self.module, dtype.name, None)
        if not dtype.isnative or not isinstance(found, self.module.dtype):
            raise InvalidArgumentError(f"PyTorch has no dtype {dtype}: pass framework='numpy'")
        return found
