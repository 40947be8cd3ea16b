from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, cast

from numpy.typing import NDArray

from tensorex.dtypes import DType, dtype_name, is_extended, is_opaque, parse_dtype
from tensorex.errors import FailedPreconditionError, InvalidArgumentError
from tensorex.memory.gpu.library import out_of_memory, relaxed, relaxed_on_stream
from tensorex.memory.layouts import Layout
from tensorex.memory.regions import Allocation
from tensorex.values.frameworks.base import Framework
from tensorex.values.frameworks.torch_subclasses import check_holds_its_elements, without_subclass
from tensorex.values.specs import Spec, spec_of

_numpy_dtype = lru_cache(maxsize=64)(parse_dtype)


@lru_cache(maxsize=1024)
def _spec(dtype: Any, shape: Sequence[int]) -> Spec:
    return spec_of("torch", _numpy_dtype(dtype), tuple(shape))


def _is_foreign(dtype: DType) -> bool:
    """Whether `torch.from_numpy` refuses it."""
    return is_extended(dtype) or is_opaque(dtype)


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
    has_passed: bool = False

    @property
    def handle(self) -> int:
        return int(self.event.cuda_event)

    def done(self) -> bool:
        if not self.has_passed:
            try:
                with relaxed():
                    self.has_passed = bool(self.event.query())
            except RuntimeError as error:
                raise FailedPreconditionError(f"a CUDA call failed: {error}") from error
        return self.has_passed


class Torch(Framework):
    name = "torch"
    tensor_class = "Tensor"

    def is_wrapper(self, tensor: Any) -> bool:
        return type(tensor).__torch_dispatch__ is not self.module.Tensor.__torch_dispatch__

    def _is_plain(self, tensor: Any) -> bool:
        return type(tensor) is self.module.Tensor or type(tensor) is self.module.nn.Parameter

    def describe(self, tensor: Any) -> Layout:
        torch = self.module
        is_dense = (
            self._is_plain(tensor) and tensor.layout == torch.strided and not tensor.is_nested
        )
        if not is_dense or tensor.is_quantized or not (tensor.is_cpu or tensor.is_cuda):
            check_holds_its_elements(tensor, torch)
        try:
            return self._describe(tensor)
        except RuntimeError:
            check_holds_its_elements(tensor, torch)
            raise

    def _describe(self, tensor: Any) -> Layout:
        lazy = tensor.is_conj() or tensor.is_neg()  # its memory does not hold its values
        if not lazy and self._is_plain(tensor):
            plain = tensor.detach()
        else:  # which may take a copy
            with self.on_stream(tensor.get_device()) if tensor.is_cuda else nullcontext():
                plain = tensor.detach().resolve_conj().resolve_neg() if lazy else tensor.detach()
                if not self._is_plain(tensor):
                    plain, is_copy = without_subclass(tensor, plain, self.module)
                    lazy |= is_copy
        address, dtype = plain.data_ptr(), _numpy_dtype(plain.dtype)
        if plain.numel() and not (address and plain.untyped_storage().nbytes()):
            check_holds_its_elements(tensor, self.module)
            raise InvalidArgumentError(
                f"this {type(tensor).__name__} has no memory: it was freed, or is being traced"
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
        if not has_memory or (spec.dtype.kind in "cV" and tensor.is_conj()):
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
                    with self.on_stream(stream.device_index, stream):
                        markers[gpu] = _TorchEvent(stream.record_event())
                layout.ready = markers[gpu]

    def streams(self) -> dict[int, Any]:
        cuda = getattr(sys.modules.get(self.name), "cuda", None)
        if cuda is None or not cuda.is_initialized():
            return {}
        return {gpu: cuda.current_stream(gpu) for gpu in range(cuda.device_count())}

    def on_stream(self, gpu: int, stream: Any = None) -> AbstractContextManager[None]:
        cuda = self.module.cuda
        if not (cuda.is_initialized() or cuda.is_available()):
            raise FailedPreconditionError(
                "this PyTorch cannot use the GPU: install a CUDA build, or pass framework='cupy'"
            )
        if stream is None:
            stream = cuda.current_stream(gpu)
        return relaxed_on_stream(gpu, stream.cuda_stream)

    def empty(self, shape: tuple[int, ...], dtype: DType, gpu: int, stream: Any) -> Any:
        torch = self.module
        try:
            with torch.cuda.device(gpu), torch.cuda.stream(stream):
                return torch.empty(shape, dtype=self._dtype(dtype), device=f"cuda:{gpu}")
        except torch.cuda.OutOfMemoryError as error:
            raise out_of_memory(str(error).partition(". GPU")[0]) from None

    def check(self, dtype: DType) -> None:
        self._dtype(dtype)

    def own_dtype(self, dtype: DType) -> Any:
        return self._dtype(dtype)

    def cast_on_host(self, source: NDArray[Any], target: NDArray[Any]) -> None:
        self.from_numpy(target).copy_(self.from_numpy(source))

    def cast_on_gpu(self, tensor: Any, dtype: DType) -> Any:
        return tensor.detach().to(self._dtype(dtype))

    def wrapper(self, dtype: DType) -> Callable[[NDArray[Any]], Any]:
        self.check(dtype)
        return self.from_numpy if _is_foreign(dtype) else self.module.from_numpy

    def from_numpy(self, array: NDArray[Any]) -> Any:
        if _is_foreign(array.dtype):
            bits = array.view(f"i{array.itemsize}")
            return self.module.from_numpy(bits).view(self._dtype(array.dtype))
        return self.module.from_numpy(array)

    @lru_cache(maxsize=64)  # noqa: B019
    def _dtype(self, dtype: DType) -> Any:
        name = dtype_name(dtype)
        found = getattr(self.module, name, None)
        if not dtype.isnative or not isinstance(found, self.module.dtype):
            raise InvalidArgumentError(f"PyTorch has no dtype {name}: pass framework='numpy'")
        return found
