"""A tree's scalars and keys on the wire, each as a letter and its value."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from typing import Any

from tensorex.strings import decode_text, encode_text
from tensorex.v1.tensor_pb2 import Scalars

_DOUBLE = struct.Struct("<d")
_DECODERS: dict[bytes, Callable[[bytes], Any]] = {
    b"n": lambda _: None,
    b"b": lambda data: data != b"\0",
    b"i": lambda data: int.from_bytes(data, "little", signed=True),
    b"f": lambda data: _DOUBLE.unpack(data)[0],
    b"s": decode_text,
    b"y": bytes,
}


def encode_scalar(value: Any) -> bytes:
    if isinstance(value, str):
        return b"s" + encode_text(value)
    if value is None:
        return b"n"
    if isinstance(value, bool):
        return b"b" + bytes([value])
    if isinstance(value, int):
        return b"i" + value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
    return b"f" + _DOUBLE.pack(value) if isinstance(value, float) else b"y" + bytes(value)


def decode_scalar(data: bytes) -> Any:
    return _DECODERS[data[:1]](data[1:])


def encode_scalars(values: Iterable[Any]) -> bytes:
    return Scalars(values=map(encode_scalar, values)).SerializeToString()


def decode_scalars(data: bytes) -> list[Any]:
    return list(map(decode_scalar, Scalars.FromString(data).values))
