"""Reads and writes .npy, .npz and .safetensors files.

The readers and writers raise a ValueError that says what is wrong with a file or a value.
"""

from __future__ import annotations

import io
import json
import math
import os
import stat
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeAlias
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import save_file

from tensorex.dtypes import dtype_name, dtype_named, is_extended
from tensorex.errors import InvalidArgumentError
from tensorex.quantities import format_size
from tensorex.quoting import quoted
from tensorex_client.cli.files.meter import Counted, Meter

Tensors: TypeAlias = dict[str, NDArray[Any]]
_MEMBER_SUFFIX = ".npy"
_MAX_MEMBER_NAME_BYTES = 2**16 - 1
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


def read_npy(path: Path, meter: Meter) -> NDArray[Any]:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        _begin_reading(meter, size)
        return _read_array(file, size, meter)


def read_npz(path: Path, meter: Meter) -> Tensors:
    """Member by member, since `numpy.load` allocates whatever a header asks for."""
    tensors: Tensors = {}
    with ZipFile(path) as archive:
        _begin_reading(meter, sum(member.file_size for member in archive.infolist()))
        for member in archive.infolist():
            key = member.filename.removesuffix(_MEMBER_SUFFIX)
            if key in tensors:
                raise ValueError(f"two members are named {quoted(key)}")
            try:
                with archive.open(member) as stream:
                    tensors[key] = _read_array(stream, member.file_size, meter)
            except ValueError as error:
                raise ValueError(f"in {quoted(key)}, {error}") from None
    return tensors


def _begin_reading(meter: Meter, size: int) -> None:
    if size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise ValueError(f"its {format_size(size)} are more than this machine's memory")
    meter.begin("reading", size)


def _read_array(stream: IO[bytes], size: int, meter: Meter) -> NDArray[Any]:
    is_first_version = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    dtype_name(dtype)  # refuses objects, and all else that cannot travel
    promised, present = math.prod(shape) * dtype.itemsize, size - stream.tell()
    if promised != present:
        raise ValueError(f"the header promises {promised:,} bytes, but {present:,} follow it")
    stream.seek(0)
    return npy.read_array(Counted(stream, meter), allow_pickle=False)


def write_npy(path: Path, tensors: Tensors, meter: Meter) -> None:
    _begin_writing(meter, tensors)
    (array,) = tensors.values()
    with path.open("wb") as file:
        npy.write_array(Counted(file, meter), array, allow_pickle=False)


def write_npz(path: Path, tensors: Tensors, meter: Meter) -> None:
    """Member by member, since `numpy.savez` takes some names for its own arguments."""
    for key in tensors:
        member = key + _MEMBER_SUFFIX
        if "\0" in key or len(member.encode()) > _MAX_MEMBER_NAME_BYTES:
            raise ValueError(f"a zip archive cannot hold the name {quoted(key)}: use .safetensors")
        if member in tensors:
            raise ValueError(f"NumPy would take {quoted(member)} for {quoted(key)}")
    _begin_writing(meter, tensors)
    with ZipFile(path, "w") as archive:
        for key, array in tensors.items():
            with archive.open(key + _MEMBER_SUFFIX, "w", force_zip64=True) as stream:
                npy.write_array(Counted(stream, meter), array, allow_pickle=False)


def _begin_writing(meter: Meter, tensors: Tensors) -> None:
    headers = io.BytesIO()
    for key, array in tensors.items():
        # NumPy would save the first kind as nameless bytes, and pickle the second.
        if is_extended(array.dtype) or array.dtype.kind == "T":
            remedy = "use .safetensors" if is_extended(array.dtype) else "send it as dtype U"
            raise ValueError(f"{quoted(key)} is {array.dtype}, which NumPy cannot save: {remedy}")
        npy.write_array_header_1_0(headers, npy.header_data_from_array_1_0(array))
    meter.begin("writing", headers.tell() + sum(array.nbytes for array in tensors.values()))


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


@dataclass(frozen=True)
class Format:
    name: str
    read: Callable[[Path, Meter], NDArray[Any] | Tensors]
    write: Callable[[Path, Tensors, Meter], None]
    holds_trees: bool = True

    def load(self, path: Path, meter: Meter) -> NDArray[Any] | Tensors:
        try:
            if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
                raise OSError("it is not a regular file")
            value = self.read(path, meter)
        except OSError as error:
            raise InvalidArgumentError(f"cannot read {str(path)!r}: {cause_of(error)}") from None
        except Exception as error:  # the parsers and decompressors share no narrower class
            raise InvalidArgumentError(
                f"cannot load {str(path)!r} as {self.name}: {cause_of(error)}"
            ) from None
        if isinstance(value, dict) and not value:
            raise InvalidArgumentError(f"{str(path)!r} holds no tensors")
        return value


FORMATS = {
    ".npy": Format("npy", read_npy, write_npy, holds_trees=False),
    ".npz": Format("npz", read_npz, write_npz),
    ".safetensors": Format("safetensors", read_safetensors, write_safetensors),
}


def format_of(path: Path) -> Format:
    if (suffix := path.suffix.lower()) not in FORMATS:
        raise InvalidArgumentError(f"{str(path)!r} must end in one of {', '.join(FORMATS)}")
    return FORMATS[suffix]


def cause_of(error: Exception) -> str:
    """The first line only: NumPy goes on to advise trusting the file."""
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return text.partition("\n")[0][:500]
