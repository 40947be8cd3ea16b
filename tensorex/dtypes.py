"""The dtypes that can travel, and their names on the wire."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from tensorex.errors import InvalidArgumentError
from tensorex.quoting import quoted

DType: TypeAlias = np.dtype[Any]

_EXTENDED = ("bfloat16", "float8_")
_USER_DEFINED = 2
_VARIABLE_TEXT = np.dtypes.StringDType()
# What PyTorch or safetensors has and NumPy lacks, as the bits of each element. NumPy sees a
# structured dtype whose one field bears the name.
_OPAQUE = {
    name: np.dtype([(name, bits)], align=True)
    for bits, names in {
        "u1": (
            *("float4_e2m1fn_x2", "bits1x8", "bits2x4", "bits4x2", "bits8"),
            *(f"{kind}{width}" for kind in ("int", "uint") for width in range(1, 8)),
        ),
        "u2": ("bits16",),
        "V3": ("float6_e2m3fn_x4", "float6_e3m2fn_x4"),
        "u4": ("complex32",),
    }.items()
    for name in names
}
_OPAQUE_NAMES = {dtype: name for name, dtype in _OPAQUE.items()}
_WIRE_NAME = re.compile(
    r"T|[a-z]{3,7}[0-9]{0,3}(_[a-z0-9]{1,16})?"
    r"|[<>|][iufcSUmM][0-9]{1,10}(\[([1-9][0-9]{0,9})?[a-zA-Z]{1,2}\])?"
)


def is_string(dtype: DType) -> bool:
    return dtype.kind in "SUT"


def is_extended(dtype: DType) -> bool:
    """Whether it is one of the ml_dtypes types that can be sent: bfloat16 or a float8."""
    return dtype.isbuiltin == _USER_DEFINED and dtype.name.startswith(_EXTENDED)


def is_opaque(dtype: DType) -> bool:
    """Whether NumPy can hold its bits, but cannot compute with them."""
    return dtype in _OPAQUE_NAMES


def is_unknown_to_jax_and_cupy(dtype: DType) -> bool:
    is_unusual = is_opaque(dtype) or dtype.kind in "mM"
    return is_unusual or not dtype.isnative or dtype.type in (np.longdouble, np.clongdouble)


@lru_cache(maxsize=256)
def dtype_name(dtype: DType) -> str:
    if is_opaque(dtype):
        return _OPAQUE_NAMES[dtype]
    if not dtype.isnative and dtype.type.__module__ == "ml_dtypes":
        raise InvalidArgumentError(f"{dtype.type.__name__} can be sent only in native byte order")
    if is_extended(dtype) or (dtype.kind in "biufc" and dtype.isbuiltin != _USER_DEFINED):
        return dtype.name if dtype.isnative else dtype.str
    if dtype.kind in "SUmM":
        return dtype.str
    if dtype == _VARIABLE_TEXT:
        return "T"
    raise InvalidArgumentError(
        f"arrays of dtype {dtype!s:.200} cannot be sent, as nothing is ever pickled: use a "
        "number, bool or string dtype, or a dict or list of arrays"
    )


@lru_cache(maxsize=256)
def dtype_named(name: str) -> DType:
    """The inverse of `dtype_name`. A name is checked first, as NumPy's parser accepts far more."""
    if name in _OPAQUE:
        return _OPAQUE[name]
    if not _WIRE_NAME.fullmatch(name) or dtype_name(dtype := parse_dtype(name)) != name:
        raise InvalidArgumentError(f"{quoted(name)} is not a dtype that tensorex knows")
    return dtype


def parse_dtype(dtype: Any) -> DType:
    """A NumPy, PyTorch or JAX dtype, or the name of one."""
    spelling = str(dtype)
    if spelling.startswith("torch.") and spelling[6:] in _OPAQUE:
        return _OPAQUE[spelling[6:]]
    if spelling.removeprefix("torch.").startswith(_EXTENDED):
        import ml_dtypes  # noqa: F401  (it teaches NumPy these names, and is slow to load)
    try:
        parsed: DType = np.dtype(spelling[6:] if spelling.startswith("torch.") else dtype)
    except (OverflowError, SyntaxError, TypeError, ValueError):
        raise InvalidArgumentError(f"{quoted(dtype)} is not a dtype that tensorex knows") from None
    dtype_name(parsed)
    return parsed
