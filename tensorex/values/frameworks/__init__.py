"""The array libraries whose tensors can be sent and received. None is imported until needed."""

from __future__ import annotations

from typing import Any

from tensorex.values.frameworks.base import Framework
from tensorex.values.frameworks.cupy import CuPy
from tensorex.values.frameworks.dlpack import DLPack
from tensorex.values.frameworks.jax import Jax
from tensorex.values.frameworks.numpy import NumPy
from tensorex.values.frameworks.torch import Torch

FRAMEWORKS: dict[str, Framework] = {each.name: each for each in (NumPy(), Torch(), Jax(), CuPy())}
_OTHERS = DLPack()
_by_type: dict[type, Framework] = {}


def framework_of(value: Any) -> Framework | None:
    """The framework of a tensor, or None for anything else."""
    found = _by_type.get(type(value))
    if found is None:
        found = next((each for each in (*FRAMEWORKS.values(), _OTHERS) if each.owns(value)), None)
        if found is not None:
            _by_type[type(value)] = found
    return found
