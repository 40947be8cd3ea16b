"""String arrays as TensorFlow writes them: every length as a varint, then all the bytes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorex.dtypes import DType


def encode_text(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def decode_text(data: bytes | memoryview) -> str:
    return str(data, "utf-8", "surrogatepass")


def encode_strings(array: NDArray[Any]) -> bytes:
    items = array.ravel().tolist()
    encoded = items if array.dtype.kind == "S" else [encode_text(item) for item in items]
    lengths = bytearray()
    for item in encoded:
        size = len(item)
        while size >= 0x80:
            lengths.append(size & 0x7F | 0x80)
            size >>= 7
        lengths.append(size)
    return b"".join([lengths, *encoded])


def decode_strings(data: memoryview, dtype: DType, shape: tuple[int, ...]) -> NDArray[Any]:
    sizes, position = [], 0
    for _ in range(math.prod(shape)):
        size, shift, byte = 0, 0, 0x80
        while byte & 0x80:
            byte = data[position]
            size |= (byte & 0x7F) << shift
            shift, position = shift + 7, position + 1
        sizes.append(size)
    convert = bytes if dtype.kind == "S" else decode_text
    items = []
    for size in sizes:
        items.append(convert(data[position : position + size]))
        position += size
    return np.array(items, dtype).reshape(shape)
