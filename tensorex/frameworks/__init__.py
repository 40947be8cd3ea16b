"""The array libraries whose tensors can be sent and received. None is imported until needed."""

from __future__ import annotations

from typing import Any

from tensorex.frameworks.base import Framework
from tensorex.frameworks.cupy import CuPy
from tensorex.frameworks.dlpack import DLPack
from tensorex.frameworks.jax import Jax
from tensorex.frameworks.numpy import NumPy
from tensorex.frameworks.torch import Torch

FRAMEWORKS: dict[str, Framework] = {each.name: each for each in (NumPy(), Torch(), Jax(), CuPy())}
_OTHERS = DLPack()


def framework_of(value: Any) -> Framework | None:
    """The framework of a tensor, or None for anything else."""
    for framework in FRAMEWORKS.values():
        if framework.owns(value):
            return framework
    return _OTHERS if _OTHERS.owns(value) else None
