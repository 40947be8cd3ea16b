"""The safetensors format. A ValueError says what is wrong with a file or a value."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import save_file

from tensorex.dtypes import dtype_named
from tensorex.quoting import quoted
from tensorex_client.cli.files.flattening import Tensors
from tensorex_client.cli.files.meter import Meter

_HEADER_LENGTH_BYTES = 8
_METADATA = "__metadata__"
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def read_safetensors(path: Path, meter: Meter) -> Tensors:
    """Views of the mapped file, which may therefore be larger than the machine's memory."""
    meter.begin("opening")
    with path.open("rb") as file:
        # The library checks the file, but its NumPy loader copies and has no float8.
        safe_open(path, "numpy")
        header = json.loads(file.read(int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")))
        start = file.tell()
        content = np.asarray(np.memmap(file, np.uint8, "r"))[start:]
    header.pop(_METADATA, None)
    return {name: _view(name, entry, content) for name, entry in header.items()}


def _view(name: str, entry: dict[str, Any], content: NDArray[np.uint8]) -> NDArray[Any]:
    if entry["dtype"] not in _DTYPES:
        raise ValueError(f"{name!r} has dtype {entry['dtype']}, which tensorex cannot send")
    start, end = entry["data_offsets"]
    return content[start:end].view(dtype_named(_DTYPES[entry["dtype"]])).reshape(entry["shape"])


def write_safetensors(path: Path, tensors: Tensors, meter: Meter) -> None:
    """The arrays must be contiguous, as those that were received are."""
    if _METADATA in tensors:
        raise ValueError(f"safetensors keeps the name {_METADATA!r} for itself: use .npz")
    for key, array in tensors.items():
        if array.dtype.name not in _DTYPES.values():
            raise ValueError(f"{quoted(key)} is {array.dtype}, which safetensors has no dtype for")
    meter.begin("writing")  # the library reports no progress
    save_file(tensors, path)
