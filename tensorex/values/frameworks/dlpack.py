"""Tensors of any other library, through the DLPack protocol."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

from tensorex.dtypes import DType, dtype_named
from tensorex.errors import InvalidArgumentError
from tensorex.memory.gpu.driver import cuda
from tensorex.memory.gpu.library import out_of_memory, relaxed_on_stream
from tensorex.memory.layouts import Layout, ObjectOwner, strides_unless_packed
from tensorex.values.frameworks.base import Framework, mark_streams
from tensorex.values.frameworks.torch import Torch

_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED = 1, 2, 3, 13
_READ_ONLY_OR_COPIED = 0b11
_TORCH = Torch()
_gates: dict[int, Any] = {}
_SIZED_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BYTE_CODES = dict(
    enumerate(
        [
            "bool",
            *("float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fn"),
            *("float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
        ],
        start=6,
    )
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DLPack(Framework):
    """Such tensors arrive as NumPy arrays, or as CuPy's on a GPU."""

    name = "numpy"

    def owns(self, value: Any) -> bool:
        return hasattr(type(value), "__dlpack__")

    def describe(self, tensor: Any) -> Layout:
        kind, gpu = tensor.__dlpack_device__()
        if kind in (_CPU, _CUDA_HOST):
            return read_capsule(export_capsule(tensor))
        if kind in (_CUDA, _CUDA_MANAGED):
            return read_capsule(_export_on_gpu(tensor, gpu), gpu)
        raise InvalidArgumentError(f"tensors on DLPack device type {kind} cannot be sent")

    def mark(self, layouts: Sequence[Layout], streams: dict[int, Any]) -> None:
        mark_streams(layouts, _gate)


def _gate(gpu: int) -> Any:
    """The stream that producers are asked to order after their own. It only carries events."""
    return _gates.get(gpu) or _gates.setdefault(gpu, cuda().new_stream(gpu))


def _export_on_gpu(tensor: Any, gpu: int) -> object:
    """A producer on a capturing stream would draw the gate into its capture, and so spoil that.

    DLPack does not tell which stream that is, so those of the known libraries are checked.
    """
    gate, handles = _gate(gpu), {cuda().current_stream(gpu).ptr}
    if (stream := _TORCH.streams().get(gpu)) is not None:
        handles.add(stream.cuda_stream)
    with relaxed_on_stream(gpu, *handles):
        return export_capsule(tensor, stream=gate.ptr)


def raise_if_exhausted(error: Exception) -> None:
    """XLA has no error type for a full device, only a status in the text."""
    if "RESOURCE_EXHAUSTED" in str(error):
        raise out_of_memory(str(error).splitlines()[0]) from None


def export_capsule(tensor: Any, **options: Any) -> object:
    try:
        try:
            return tensor.__dlpack__(max_version=(1, 1), **options)
        except TypeError:  # how the protocol tells a producer from before version 1
            return tensor.__dlpack__(**options)
    except (BufferError, RuntimeError) as error:
        raise_if_exhausted(error)  # JAX reports it when the array is first used
        raise InvalidArgumentError(f"the tensor cannot be shared by DLPack: {error}") from error


def read_capsule(capsule: object, gpu: int | None = None) -> Layout:
    name = _capsule_name(capsule)
    pointer, writable = _capsule_pointer(capsule, name), True
    if name == b"dltensor_versioned":
        versioned = _VersionedTensor.from_address(pointer)
        tensor, writable = versioned.tensor, not versioned.flags & _READ_ONLY_OR_COPIED
    else:
        tensor = _Tensor.from_address(pointer)
    dtype, shape = _dtype(tensor), tuple(tensor.shape[: tensor.ndim])
    strides = None
    if tensor.strides:
        steps = tuple(step * dtype.itemsize for step in tensor.strides[: tensor.ndim])
        strides = strides_unless_packed(shape, steps, dtype.itemsize)
    address = tensor.data + tensor.byte_offset
    # The capsule is never marked as used, so its own destructor releases the tensor.
    return Layout(address, dtype, shape, strides, ObjectOwner(capsule), gpu, writable)


def _dtype(tensor: _Tensor) -> DType:
    if tensor.lanes == 1 and tensor.code in _BYTE_CODES:
        return dtype_named(_BYTE_CODES[tensor.code])
    if tensor.lanes == 1 and tensor.code in _SIZED_CODES:
        return dtype_named(f"{_SIZED_CODES[tensor.code]}{tensor.bits}")
    raise InvalidArgumentError(f"DLPack type {tensor.code} of {tensor.lanes} lanes cannot be sent")
