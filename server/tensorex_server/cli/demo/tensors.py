"""The demo's tensors: read from a safetensors file, or made up."""

from __future__ import annotations

from pathlib import Path
from typing import Any, cast

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tensorex.quantities import MIB
from tensorex_client.cli.files.flattening import Tensors as Tensors
from tensorex_client.cli.files.formats import FORMATS
from tensorex_client.cli.files.meter import Meter

_COMPARED_BYTES = MIB  # at a time, as a comparison allocates as much again


def load_tensors(path: Path) -> Tensors:
    return cast(Tensors, FORMATS[".safetensors"].load(path, Meter()))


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
