"""Tells the PyTorch tensors whose memory holds their elements from those that are more."""

from __future__ import annotations

import re
from typing import Any

from tensorex.errors import InvalidArgumentError
from tensorex.values.frameworks.base import is_instance

_COLLECTIVES = "torch.distributed._functional_collectives"
_REGISTER = "or give its class a `flatten` and an `unflatten` with tensorex.register"
_SCALE_NAMES = re.compile("(^|_)(scales?|quant|absmax|SCB)($|_)")


def finished(leaf: Any) -> Any:
    """Wait for the collective that is filling a tensor, as any use of that tensor would."""
    return leaf.wait() if is_instance(leaf, _COLLECTIVES, "AsyncCollectiveTensor") else leaf


def check_holds_its_elements(tensor: Any, torch: Any) -> None:
    """Raise unless a tensor's own memory is all that there is to it."""
    cls = type(tensor)
    if torch.nn.parameter.is_lazy(tensor):
        problem = "has no elements yet: run its module once"
    elif hasattr(cls, "local_shards"):
        problem = "is split over ranks: `publish` one of its `local_shards()` as a tensorex.Shard"
    elif torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        problem = "is inside `vmap`, `grad` or another transform: use what that returns"
    elif tensor.is_nested:
        problem = "is nested: use the list from its `unbind()`, or `to_padded_tensor()`"
    elif tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor):
        problem = "is fake or on the meta device, so it has no elements"
    elif cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        problem = f"computes its elements: make it plain, {_REGISTER}"
    elif name := _scale_of(tensor, torch):
        problem = f"would arrive without its `{name}`: send that beside its `.data`, {_REGISTER}"
    elif tensor.is_quantized:
        problem = "is quantised: use its `dequantize()`, or its `int_repr()` and its scales"
    elif tensor.layout != torch.strided:
        problem = f"is sparse or opaque ({tensor.layout}): use its `to_dense()`, or its components"
    elif not (tensor.is_cpu or tensor.is_cuda):
        problem = f"is on the {tensor.device} device: move it to the host or to a CUDA GPU"
    elif _multiplies_oddly(tensor, torch):
        problem = f"computes its elements: make it plain, {_REGISTER}"
    else:
        return
    raise InvalidArgumentError(f"this {cls.__name__} {problem}")


def _scale_of(tensor: Any, torch: Any) -> str | None:
    """The attribute in which a subclass keeps its scales, going by the names that libraries use."""
    attributes = {} if type(tensor) in (torch.Tensor, torch.nn.Parameter) else vars(tensor)
    names = (name for name, item in attributes.items() if item is not None and item is not False)
    return next(filter(_SCALE_NAMES.search, names), None)


def _multiplies_oddly(tensor: Any, torch: Any) -> bool:
    """Whether a subclass that has state of its own, times one, is not what its memory holds."""
    handler = next(base for base in type(tensor).__mro__ if "__torch_function__" in vars(base))
    if handler.__module__.partition(".")[0] == "torch" or not vars(tensor):
        return False
    with torch.no_grad():
        product = torch.mul(tensor, True)
    with torch._C.DisableTorchFunctionSubclass():
        is_alike = (product.shape, product.dtype) == (tensor.shape, tensor.dtype)
        return not (is_alike and torch.allclose(product, tensor, 0, 0, equal_nan=True))


def without_subclass(tensor: Any, detached: Any, torch: Any) -> tuple[Any, bool]:
    """A plain tensor, and whether it is a copy: a subclass's `detach` may compute its elements."""
    said = detached.shape, detached.dtype
    with torch._C.DisableTorchFunctionSubclass():
        plain = torch.Tensor.detach(detached)
        if (plain.shape, plain.dtype) != said:
            raise InvalidArgumentError(
                f"this {type(tensor).__name__} stores its elements in another form: "
                f"make it plain, {_REGISTER}"
            )
        return plain, plain.data_ptr() != torch.Tensor.data_ptr(tensor)
