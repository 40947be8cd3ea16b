"""What tensorex needs from an array library."""

from __future__ import annotations

import importlib
import sys
from abc import ABC, abstractmethod
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any, ClassVar

from tensorex.dtypes import DType
from tensorex.memory.layouts import Layout
from tensorex.threads import waiters


class Framework(ABC):
    name: ClassVar[str]  # also its module's
    tensor_class: ClassVar[str]

    @cached_property
    def installed(self) -> bool:
        return find_spec(self.name) is not None

    @cached_property
    def module(self) -> Any:
        return importlib.import_module(self.name)

    async def load(self) -> None:
        """Import the library off the event loop, which it would hold for seconds."""
        if "module" not in vars(self):
            await waiters.run(partial(getattr, self, "module"))

    def owns(self, value: Any) -> bool:
        return isinstance(value, getattr(sys.modules.get(self.name), self.tensor_class, ()))

    @abstractmethod
    def describe(self, tensor: Any) -> Layout:
        """Where a tensor's elements lie, without a copy."""

    def check(self, dtype: DType) -> None:  # noqa: B027
        """Raise InvalidArgumentError if the library cannot hold this dtype exactly."""

    @abstractmethod
    def wrap(self, layout: Layout) -> Any:
        """A tensor over packed host memory, which it keeps alive."""
