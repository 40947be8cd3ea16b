"""Reads and writes .safetensors files, with their metadata.

The library checks a file. Its NumPy loader copies and has no float8, and it cannot write float6.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from tensorex.dtypes import dtype_name, dtype_named
from tensorex.quoting import quoted
from tensorex.values.classes.adapters import MappingAdapter
from tensorex.values.classes.registry import install
from tensorex_client.cli.files.meter import Counted, Meter

Tensors: TypeAlias = dict[str, NDArray[Any]]
CLASS_NAME = "tensorex.safetensors"
_WORD_BYTES = 8  # the header's length takes as many, and the tensors begin at a multiple of it
_WRITE_BYTES = 16 << 20
_METADATA = "__metadata__"
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F4": "float4_e2m1fn_x2",
    "F6_E2M3": "float6_e2m3fn_x4",
    "F6_E3M2": "float6_e3m2fn_x4",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_CODES = {name: code for code, name in _DTYPES.items()}
# How many numbers one element of an array holds. A file's shape counts the numbers.
_PACKED = {"F4": 2, "F6_E2M3": 4, "F6_E3M2": 4}


class TensorsWithMetadata(Tensors):
    """A program that receives one gets a plain dict."""

    def __init__(self, tensors: Tensors, metadata: dict[str, str]) -> None:
        super().__init__(tensors)
        self.metadata = metadata


class _Adapter(MappingAdapter):
    def context(self, obj: Any) -> Any:
        return obj.metadata

    def unflatten(self, tree: Any, context: Any) -> Any:
        return tree


install(_Adapter(TensorsWithMetadata, CLASS_NAME))


def read_safetensors(path: Path, meter: Meter) -> Tensors:
    """Views of the mapped file, which may therefore be larger than the machine's memory."""
    meter.begin("opening")
    with path.open("rb") as file:
        safe_open(path, "numpy")
        header = json.loads(file.read(int.from_bytes(file.read(_WORD_BYTES), "little")))
        start = file.tell()
        content = np.asarray(np.memmap(file, np.uint8, "r"))[start:]
    metadata = header.pop(_METADATA, None)
    tensors = {name: _view(name, entry, content) for name, entry in header.items()}
    return tensors if metadata is None else TensorsWithMetadata(tensors, metadata)


def _view(name: str, entry: dict[str, Any], content: NDArray[np.uint8]) -> NDArray[Any]:
    code, shape, (start, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
    if code not in _DTYPES:
        raise ValueError(f"{name!r} has dtype {code}, which tensorex cannot send")
    if packed := _PACKED.get(code):
        if shape[-1] % packed:
            raise ValueError(f"{name!r} is {code}, so its last size must be a multiple of {packed}")
        shape[-1] //= packed
    return content[start:end].view(dtype_named(_DTYPES[code])).reshape(shape)


def write_safetensors(path: Path, tensors: Tensors, meter: Meter) -> None:
    if _METADATA in tensors:
        raise ValueError(f"safetensors keeps the name {_METADATA!r} for itself: use .npz")
    header: dict[str, Any] = {}
    if isinstance(tensors, TensorsWithMetadata):
        header[_METADATA] = tensors.metadata
    arrays, end = [], 0
    # The best aligned come first, so that each is aligned with no padding.
    for key, array in sorted(tensors.items(), key=lambda each: -each[1].dtype.alignment):
        arrays.append(array := array.astype(array.dtype.newbyteorder("<"), "C", copy=False))
        header[key] = _entry(key, array) | {"data_offsets": [end, end := end + array.nbytes]}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _WORD_BYTES)
    meter.begin("writing", _WORD_BYTES + len(text) + end)
    with path.open("wb") as file:
        (counted := Counted(file, meter)).write(len(text).to_bytes(_WORD_BYTES, "little") + text)
        for array in arrays:
            data = array.reshape(-1).view(np.uint8)
            for start in range(0, len(data), _WRITE_BYTES):
                counted.write(data[start : start + _WRITE_BYTES].data)
    safe_open(path, "numpy")  # so that a file which the library would refuse is never kept


def _entry(key: str, array: NDArray[Any]) -> dict[str, Any]:
    if (code := _CODES.get(dtype_name(array.dtype))) is None:
        raise ValueError(f"{quoted(key)} is {array.dtype}, which safetensors has no dtype for")
    shape = list(array.shape)
    if packed := _PACKED.get(code):
        shape = [*shape[:-1], packed * (shape[-1] if shape else 1)]
    return {"dtype": code, "shape": shape}
