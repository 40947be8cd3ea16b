"""A tree's scalars and keys on the wire, each as a letter and its value."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from google.protobuf.message import DecodeError

from tensorex.errors import InvalidArgumentError, ProtocolError
from tensorex.limits import MAX_DESCRIPTION_BYTES
from tensorex.quantities import format_size
from tensorex.quoting import quoted
from tensorex.v1.tensor_pb2 import Scalars
from tensorex.values.strings import decode_text, encode_text

_DOUBLE = struct.Struct("<d")
_DECODERS: dict[bytes, Callable[[bytes], Any]] = {
    b"n": {b"": None}.__getitem__,
    b"b": {b"\0": False, b"\1": True}.__getitem__,
    b"i": lambda data: int.from_bytes(data, "little", signed=True),
    b"f": lambda data: _DOUBLE.unpack(data)[0],
    b"s": decode_text,
    b"y": bytes,
}


def description_too_large() -> InvalidArgumentError:
    return InvalidArgumentError(
        f"the tree's keys, shapes and scalars are over the limit of "
        f"{format_size(MAX_DESCRIPTION_BYTES)}: put long lists in arrays"
    )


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
    try:
        return _DECODERS[data[:1]](data[1:])
    except (KeyError, struct.error):
        raise ProtocolError(f"{quoted(data[:32])} is not a scalar") from None


def encode_each(values: Iterable[Any]) -> Iterator[bytes]:
    """Stops at the limit, since one long value may appear a million times."""
    room = MAX_DESCRIPTION_BYTES
    for data in map(encode_scalar, values):
        room -= len(data)
        if room < 0:
            raise description_too_large()
        yield data


def encode_scalars(values: Iterable[Any]) -> bytes:
    return Scalars(values=encode_each(values)).SerializeToString()


def decode_scalars(data: bytes, count: int) -> list[Any]:
    if len(data) > MAX_DESCRIPTION_BYTES:
        raise ProtocolError(str(description_too_large()))
    try:
        values = Scalars.FromString(data).values
    except DecodeError as error:
        raise ProtocolError(f"the value's scalars are malformed: {error}") from None
    if len(values) != count:
        raise ProtocolError(f"the value's tree has {count} scalars, but {len(values)} came")
    return list(map(decode_scalar, values))
