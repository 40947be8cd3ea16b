"""What tensorex needs from an array library."""

from __future__ import annotations

import importlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tensorex.dtypes import DType
from tensorex.errors import InvalidArgumentError
from tensorex.memory.gpu.cuda import Event
from tensorex.memory.gpu.driver import cuda
from tensorex.memory.gpu.library import relaxed
from tensorex.memory.layouts import Layout
from tensorex.memory.regions import Owner
from tensorex.threads import waiters
from tensorex.values.specs import Spec


def is_instance(value: Any, module: str, name: str) -> bool:
    """Of a class whose module need not be loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


class Framework(ABC):
    name: ClassVar[str]  # also its module's
    tensor_class: ClassVar[str]
    on_host: ClassVar[bool] = True
    on_gpu: ClassVar[bool] = True

    def has_tensors(self, *, on_gpu: bool) -> bool:
        return self.on_gpu if on_gpu else self.on_host

    @cached_property
    def installed(self) -> bool:
        return find_spec(self.name) is not None

    @cached_property
    def module(self) -> Any:
        return importlib.import_module(self.name)

    @property
    def loaded(self) -> bool:
        return "module" in vars(self)

    async def load(self) -> None:
        """Import the library off the event loop, which it would hold for seconds."""
        if not self.loaded:
            await waiters.run(partial(getattr, self, "module"))

    def owns(self, value: Any) -> bool:
        return is_instance(value, self.name, self.tensor_class)

    def is_wrapper(self, tensor: Any) -> bool:
        """Whether tensors of its class may only stand for another, as a shard does."""
        return False

    @abstractmethod
    def describe(self, tensor: Any) -> Layout:
        """Where a tensor's elements lie, without a copy."""

    def locate(self, tensor: Any, writing: bool) -> tuple[Spec, int] | None:
        """A quick `describe` for a contiguous host tensor that is ready: its spec and address.

        None leaves a tensor to `describe`, which also explains whatever is wrong with it.
        """
        return None

    def owner(self, tensor: Any) -> Owner:
        """What keeps a located tensor's memory valid."""
        return self.describe(tensor).owner

    def check(self, dtype: DType) -> None:  # noqa: B027
        """Raise InvalidArgumentError if the library cannot hold this dtype exactly."""

    def own_dtype(self, dtype: DType) -> Any:
        """As the library's tensors show it."""
        return dtype

    def cast_on_host(self, source: NDArray[Any], target: NDArray[Any]) -> None:
        """Convert elements with the library's own rounding."""
        with np.errstate(all="ignore"):
            np.copyto(target, source, "unsafe")

    def cast_on_gpu(self, tensor: Any, dtype: DType) -> Any:
        """A new tensor, made on the current stream."""
        return tensor.astype(dtype)

    def wrap(self, layout: Layout) -> Any:
        """A tensor over packed memory, which it keeps alive."""
        return self.from_numpy(np.asarray(layout).view(layout.dtype))

    def from_numpy(self, array: NDArray[Any]) -> Any:
        """A tensor over the memory of a packed array."""
        raise InvalidArgumentError(f"{self.name} has no host tensors")

    def wrapper(self, dtype: DType) -> Callable[[NDArray[Any]], Any]:
        """`check` and `from_numpy` in one, to be kept and called for many arrays of a dtype."""

        def wrap(array: NDArray[Any]) -> Any:
            self.check(dtype)  # JAX's answer changes with its settings
            return self.from_numpy(array)

        return wrap

    def uses_streams(self) -> bool:
        """Whether its tensors may depend on the caller's CUDA streams, and so need `mark`."""
        return True

    def mark(self, layouts: Sequence[Layout], streams: dict[int, Any]) -> None:  # noqa: B027
        """Make described tensors wait for what is queued on `streams`, or else the current ones."""

    def follow_readers(self, layouts: Sequence[Layout]) -> None:  # noqa: B027
        """Before `mark`, for tensors that are to be written, if it covers only their writers."""

    def written(self, tensor: Any) -> Any:
        """What to return for a tensor of `out` that was filled behind the library's back."""
        return tensor

    def streams(self) -> dict[int, Any]:
        """The caller's current stream on each GPU, if the library uses any yet."""
        return {}

    def on_stream(self, gpu: int, stream: Any = None) -> AbstractContextManager[None]:
        """Around the library's work on one of `streams`, or else on the current stream.

        It keeps that work from harming a graph capture, and raises if the stream is part of one.
        """
        return relaxed()

    def empty(self, shape: tuple[int, ...], dtype: DType, gpu: int, stream: Any) -> Any:
        """A new GPU tensor, for use on one of `streams`, or on the default. This blocks."""
        raise InvalidArgumentError(f"{self.name} has no GPU tensors")


def mark_streams(layouts: Sequence[Layout], stream_of: Callable[[int], Any]) -> None:
    """Record one event for each GPU."""
    events: dict[int, Event] = {}
    for layout in layouts:
        if layout.gpu is not None:
            if layout.gpu not in events:
                events[layout.gpu] = cuda().mark(layout.gpu, stream_of(layout.gpu))
            layout.ready = events[layout.gpu]
