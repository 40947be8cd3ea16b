"""The dtypes that can travel, and their names on the wire."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from tensorex.errors import InvalidArgumentError

DType: TypeAlias = np.dtype[Any]

EXTENDED: dict[str, DType] = {
    name: np.dtype(getattr(ml_dtypes, name))
    for name in dir(ml_dtypes)
    if name == "bfloat16" or name.startswith("float8_")
}
_VARIABLE_TEXT = np.dtypes.StringDType()


def is_string(dtype: DType) -> bool:
    return dtype.kind in "SUT"


def is_numpys_alone(dtype: DType) -> bool:
    """Whether it is one that no GPU library has."""
    return not dtype.isnative or dtype.kind in "mM" or dtype.type in (np.longdouble, np.clongdouble)


@lru_cache(maxsize=256)
def dtype_name(dtype: DType) -> str:
    if EXTENDED.get(dtype.name) is dtype or (dtype.kind in "biufc" and dtype.isbuiltin < 2):
        return dtype.name if dtype.isnative else dtype.str
    if dtype.kind in "SUmM":
        return dtype.str
    if dtype == _VARIABLE_TEXT:
        return "T"
    raise InvalidArgumentError(
        f"arrays of dtype {dtype} cannot be sent, as nothing is ever pickled: use a number, bool "
        "or string dtype, or a dict or list of arrays"
    )


@lru_cache(maxsize=256)
def dtype_named(name: str) -> DType:
    return parse_dtype(EXTENDED.get(name, name))


def parse_dtype(dtype: Any) -> DType:
    """A NumPy, PyTorch or JAX dtype, or the name of one."""
    spelling = str(dtype)
    try:
        parsed: DType = np.dtype(spelling[6:] if spelling.startswith("torch.") else dtype)
    except (TypeError, ValueError):
        raise InvalidArgumentError(f"{dtype!r} is not a dtype that tensorex knows") from None
    dtype_name(parsed)
    return parsed
