"""The demo's tensors: read from a safetensors file, or made up."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from tensorex.dtypes import dtype_named
from tensorex.errors import InvalidArgumentError
from tensorex.quantities import MIB

Tensors: TypeAlias = dict[str, NDArray[Any]]

_HEADER_LENGTH_BYTES = 8
_COMPARED_BYTES = MIB  # at a time, as a comparison allocates as much again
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


def load_tensors(path: Path) -> Tensors:
    """Views of the mapped file, which may therefore be larger than the machine's memory."""
    try:
        with path.open("rb") as file:
            # The library checks the file, but its NumPy loader copies and has no float8.
            safe_open(path, "numpy")
            header = json.loads(
                file.read(int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little"))
            )
            start = file.tell()
            content = np.asarray(np.memmap(file, np.uint8, "r"))[start:]
        header.pop("__metadata__", None)
        tensors = {name: _view(name, entry, content) for name, entry in header.items()}
    except OSError as error:
        raise InvalidArgumentError(
            f"cannot read {str(path)!r}: {error.strerror or error}"
        ) from None
    except (SafetensorError, ValueError) as error:
        raise InvalidArgumentError(f"cannot load {str(path)!r} as safetensors: {error}") from None
    if not tensors:
        raise InvalidArgumentError(f"{str(path)!r} holds no tensors")
    return tensors


def _view(name: str, entry: dict[str, Any], content: NDArray[np.uint8]) -> NDArray[Any]:
    if entry["dtype"] not in _DTYPES:
        raise ValueError(f"{name!r} has dtype {entry['dtype']}, which tensorex cannot send")
    start, end = entry["data_offsets"]
    return content[start:end].view(dtype_named(_DTYPES[entry["dtype"]])).reshape(entry["shape"])


def make_tensors() -> Tensors:
    """Random weights in the shape of a small model, in several dtypes."""
    random, width = np.random.default_rng(), 1024
    tensors: Tensors = {"embedding": random.random((4 * width, width), np.float32)}
    for layer, dtype in enumerate((np.float32, np.float16, ml_dtypes.bfloat16) * 2):
        for name, shape in (("weight", (width, width)), ("bias", (width,))):
            tensors[f"layers.{layer}.{name}"] = random.random(shape, np.float32).astype(dtype)
    return tensors


def total_bytes(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def split(tensors: Tensors, limit: int) -> list[Tensors]:
    """Batches of at most `limit` bytes. A larger tensor is a batch of its own."""
    batches: list[Tensors] = []
    room = -1
    for name, tensor in tensors.items():
        if tensor.nbytes > room:
            batches.append({})
            room = limit
        batches[-1][name] = tensor
        room -= tensor.nbytes
    return batches


def differences(sent: Tensors, received: Tensors) -> list[str]:
    """The names that are missing, extra, or changed in dtype, shape or any bit."""
    changed = [name for name in sent if name in received and not _same(sent[name], received[name])]
    return sorted(sent.keys() ^ received.keys()) + changed


def _same(left: NDArray[Any], right: NDArray[Any]) -> bool:
    if (left.dtype, left.shape) != (right.dtype, right.shape):
        return False
    # As bytes, because a NaN differs from itself and -0.0 equals 0.0.
    ours, theirs = (tensor.reshape(-1).view(np.uint8) for tensor in (left, right))
    spans = (slice(at, at + _COMPARED_BYTES) for at in range(0, left.nbytes, _COMPARED_BYTES))
    return all(np.array_equal(ours[span], theirs[span]) for span in spans)
