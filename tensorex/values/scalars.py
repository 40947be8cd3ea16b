"""A tree's scalars and keys on the wire, each as a letter and its value."""

from __future__ import annotations

import math
import operator
import struct
from collections import UserString
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import groupby
from numbers import Integral, Rational
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from tensorex.errors import InvalidArgumentError, ProtocolError
from tensorex.limits import MAX_DESCRIPTION_BYTES
from tensorex.quantities import format_size
from tensorex.quoting import quoted
from tensorex.v1.tensor_pb2 import Scalars
from tensorex.values.strings import decode_text, encode_text

NO_SCALAR: Any = object()
LONG_RUN = 32  # so many scalars are quicker to handle together than one by one
RUN_TYPES = {int, float, bool, type(None)}
_PLAIN_TYPES = {str, bytes, *RUN_TYPES}
_FIELD = 0x0A  # how protobuf begins each of `Scalars.values`, before its length
_RUN_DTYPES = {(b"b", 1): "?", (b"f", 8): "<f8", **{(b"i", n): f"<i{n}" for n in (1, 2, 4, 8)}}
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


def plain_scalar(value: Any) -> Any:
    """The None, bool, int, float, str or bytes that equals a value, or else NO_SCALAR."""
    if type(value) in _PLAIN_TYPES:
        return value
    if isinstance(value, str | bytes | int | float):
        return decode_scalar(encode_scalar(value))
    if isinstance(value, UserString):
        return value.data
    if isinstance(value, np.bool_ | np.float16 | np.float32):
        return value.item()
    with suppress(ArithmeticError, TypeError, ValueError):
        if isinstance(value, bytearray | memoryview) and operator.eq(value, bytes(value)):
            return bytes(value)
        if isinstance(value, Integral):
            return operator.index(value)
        if isinstance(value, Rational | Decimal):
            number = float(value)
            equals = [math.trunc(value), number] if math.isfinite(number) else [number]
            return next((each for each in equals if each == value), NO_SCALAR)
    return NO_SCALAR


def is_same(one: Any, other: Any) -> bool:
    """Whether two trees have the very same objects as leaves, or scalars with the same bits."""
    if one is other or (kind := type(one)) is not type(other):
        return one is other
    if kind is dict:
        return one.keys() == other.keys() and all(is_same(one[key], other[key]) for key in one)
    if kind is list or kind is tuple:
        return len(one) == len(other) and all(map(is_same, one, other))
    return kind in _PLAIN_TYPES and encode_scalar(one) == encode_scalar(other)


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


def encode_each(values: Iterable[Any], room: int = MAX_DESCRIPTION_BYTES) -> Iterator[bytes]:
    """Stops at the limit, since one long value may appear a million times."""
    for data in map(encode_scalar, values):
        room -= len(data)
        if room < 0:
            raise description_too_large()
        yield data


def encode_scalars(values: Sequence[Any]) -> bytes:
    if len(values) < LONG_RUN:
        return Scalars(values=encode_each(values)).SerializeToString()
    data, runs, done, index = bytearray(), [], 0, 0

    def encode_up_to(end: int) -> None:  # joined protobufs parse as one
        some = encode_each(values[done:end], MAX_DESCRIPTION_BYTES - len(data))
        data.extend(Scalars(values=some).SerializeToString())

    for kind, group in groupby(values, type):
        count = len(alike := list(group))
        if count >= LONG_RUN and (fields := _encode_run(kind, alike)):
            encode_up_to(index)
            runs.append(Scalars.Run(first=index, count=count, offset=len(data)))
            data += fields
            done = index + count
        index += count
    encode_up_to(index)
    return b"".join((data, Scalars(runs=runs).SerializeToString()))


def _run_fields(letter: bytes, width: int) -> np.dtype[Any]:
    header = [("field", "u1"), ("length", "u1"), ("letter", "S1")]
    return np.dtype([*header, ("value", _RUN_DTYPES[letter, width])])


def _encode_run(kind: type, values: list[Any]) -> bytes:
    """Nothing unless they are numbers of a fixed width."""
    if kind not in (int, float, bool):
        return b""
    try:
        numbers = np.fromiter(values, kind, len(values))
    except OverflowError:
        return b""
    letter, width = encode_scalar(values[0])[:1], numbers.itemsize
    if kind is int:
        width = np.min_scalar_type(min(int(numbers.min()), ~int(numbers.max()))).itemsize
    fields = np.empty(len(values), _run_fields(letter, width))
    fields["field"], fields["length"], fields["letter"] = _FIELD, 1 + width, letter
    fields["value"] = numbers
    return fields.tobytes()


def decode_scalars(data: bytes, count: int) -> list[Any]:
    if len(data) > MAX_DESCRIPTION_BYTES:
        raise ProtocolError(str(description_too_large()))
    try:
        wire = Scalars.FromString(data)
    except DecodeError as error:
        raise ProtocolError(f"the value's scalars are malformed: {error}") from None
    if len(values := wire.values) != count:
        raise ProtocolError(f"the value's tree has {count} scalars, but {len(values)} came")
    if count < LONG_RUN and not wire.runs:
        return list(map(decode_scalar, values))
    scalars: list[Any] = []
    for run in wire.runs:
        if not (run.count >= LONG_RUN and len(scalars) <= run.first <= count - run.count):
            raise ProtocolError("a run of the value's scalars is short, or out of place")
        scalars += map(decode_scalar, values[len(scalars) : run.first])
        scalars += _decode_run(data, run, values[run.first])
    scalars += map(decode_scalar, values[len(scalars) :])
    return scalars


def _decode_run(data: bytes, run: Scalars.Run, first: bytes) -> Any:
    with suppress(KeyError, ValueError):
        fields = np.frombuffer(data, _run_fields(first[:1], len(first) - 1), run.count, run.offset)
        headers = fields.view(np.uint8).reshape(run.count, -1)[:, :3].T
        if all(map(np.all, map(np.equal, headers, (_FIELD, len(first), first[0])))):
            return fields["value"].tolist()
    raise ProtocolError("a run of the value's scalars is not what it says")
