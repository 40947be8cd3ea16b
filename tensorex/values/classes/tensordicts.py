"""The containers of the `tensordict` library, which is imported only when one of them arrives."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tensorex.values.classes.adapters import Adapter
from tensorex.values.frameworks import FRAMEWORKS
from tensorex.values.scalars import is_same

LIBRARY = "tensordict"
_TENSOR_DICT, _LAZY_STACK = "tensordict.TensorDict", "tensordict.LazyStackedTensorDict"
_DATA, _DATA_STACK = "tensordict.NonTensorData", "tensordict.NonTensorStack"
_UNBATCHED = "tensordict.UnbatchedTensor"


def adapter_for(cls: type[Any], name: str | None) -> Adapter | None:
    library = sys.modules.get(LIBRARY)
    if library is None or not hasattr(library, "NonTensorStack"):  # it may be half imported
        return None
    if issubclass(cls, getattr(library, "UnbatchedTensor", ())):
        return _UnbatchedAdapter(cls, _UNBATCHED)
    if issubclass(cls, library.NonTensorStack):
        return _DataStackAdapter(cls, _DATA_STACK)
    if _is_data(cls):
        return _DataAdapter(cls, _DATA)
    if issubclass(cls, library.TensorDictBase):
        return _TensorDictAdapter(cls, _TENSOR_DICT)
    return _TensorClassAdapter(cls, name) if library.is_tensorclass(cls) else None


class _TensorDictAdapter(Adapter):
    """A dict of its entries. A lazy stack whose members do not match is a list of those."""

    is_container = True

    def flatten(self, obj: Any) -> Any:
        if _is_ragged(obj):
            return list(obj.tensordicts)
        return {key: obj.get(key) for key in obj.keys()}  # noqa: SIM118

    def context(self, obj: Any) -> Any:
        names = obj.names if any(obj.names) else None
        return list(obj.batch_size), names, obj.device is not None

    def classes(self, obj: Any, tree: Any) -> list[tuple[str, Any]]:
        return [_stack_class(obj)] if type(tree) is list else super().classes(obj, tree)

    def update(self, out: Any, tree: Any) -> Any:
        if type(tree) is list:
            is_held = all(a is b for a, b in zip(tree, out.tensordicts, strict=True))
            return out if is_held else _lazy_stack(tree, _stack_class(out)[1])
        library, torch = sys.modules[LIBRARY], sys.modules["torch"]
        is_view = isinstance(out, library.TensorDictBase) and not isinstance(
            out, library.TensorDict | library.TensorDictParams
        )
        for key, item in self.changes(out, tree).items():
            if torch.is_tensor(item) or (is_view and not _is_data(item)):  # `out` gave a copy
                with torch.no_grad(), _finished_on_gpus(item):
                    out.set_(key, item)
            else:
                out = out.copy().unlock_() if out.is_locked else out
                out.set(key, item)
        return out


@contextmanager
def _finished_on_gpus(item: Any) -> Iterator[None]:
    """Waits for the block's copies of an item, since the caller's streams know nothing of them."""
    cuda = sys.modules["torch"].cuda
    with ExitStack() as stack:
        for gpu in _gpus_of(item) if cuda.is_initialized() else ():
            stack.enter_context(FRAMEWORKS["torch"].on_stream(gpu))
            stack.callback(cuda.current_stream(gpu).synchronize)
        yield


def _gpus_of(entry: Any) -> set[int]:
    library = sys.modules[LIBRARY]
    if not library.is_tensor_collection(entry) or _is_data(entry):
        is_on_gpu = isinstance(entry, sys.modules["torch"].Tensor) and entry.is_cuda
        return {entry.get_device()} if is_on_gpu else set()
    if library.is_tensorclass(entry):
        return _gpus_of(entry._tensordict)
    # A lazy stack's own values are stacked copies, which a ragged one cannot make.
    items = entry.tensordicts if _is_lazy(entry) else entry.values()
    return {gpu for item in items for gpu in _gpus_of(item)}


def _stack_class(stack: Any) -> tuple[str, Any]:
    return _LAZY_STACK, (stack.stack_dim, stack.names[stack.stack_dim])


def _is_lazy(obj: Any) -> bool:
    return isinstance(obj, sys.modules[LIBRARY].LazyStackedTensorDict)


def _is_data(entry: Any) -> bool:
    """Whether it is an entry, or the class of one, that holds Python objects and no tensors."""
    return bool(getattr(entry, "_is_non_tensor", False))


def _is_ragged(obj: Any) -> bool:
    if not _is_lazy(obj):
        return False
    outlines = map(_outline, obj.tensordicts)
    first = next(outlines, None)
    return first is None or any(outline != first for outline in outlines)


def _outline(entry: Any) -> Any:
    library = sys.modules[LIBRARY]
    if library.is_tensor_collection(entry) and not _is_data(entry):
        if _is_lazy(entry):
            return list(map(_outline, entry.tensordicts))
        return entry.shape, {key: _outline(item) for key, item in entry.items()}
    is_tensor = isinstance(entry, sys.modules["torch"].Tensor)
    return (entry.shape, entry.dtype, entry.device) if is_tensor else None


class _DataAdapter(Adapter):
    """An entry that is no tensor, and is the same for the whole batch."""

    def flatten(self, obj: Any) -> Any:
        return obj.data

    def context(self, obj: Any) -> Any:
        return list(obj.batch_size)

    def update(self, out: Any, tree: Any) -> Any:
        return out if tree is out.data else _data(tree, self.context(out))


class _DataStackAdapter(_DataAdapter):
    """An entry that has an object for each element of the batch, as nested lists."""

    def flatten(self, obj: Any) -> Any:
        return obj.tolist()

    def update(self, out: Any, tree: Any) -> Any:
        return out if is_same(tree, out.tolist()) else _data_stack(tree, self.context(out))


class _UnbatchedAdapter(Adapter):
    """A tensor whose shape has nothing to do with the batch."""

    def flatten(self, obj: Any) -> Any:
        data = getattr(obj, "_data", obj)  # which has it depends on the versions of both libraries
        return data.as_subclass(sys.modules["torch"].Tensor)

    def update(self, out: Any, tree: Any) -> Any:
        return out


class _TensorClassAdapter(_TensorDictAdapter):
    def flatten(self, obj: Any) -> Any:
        tree = super().flatten(obj._tensordict)
        absent = dict.fromkeys(field.name for field in dataclasses.fields(obj))
        return tree if type(tree) is list else absent | tree

    def classes(self, obj: Any, tree: Any) -> list[tuple[str, Any]]:
        stack = [_stack_class(obj._tensordict)] if type(tree) is list else []
        return Adapter.classes(self, obj, tree) + stack

    def unflatten(self, tree: Any, context: Any) -> Any:
        if type(tree) is dict:
            tree = _tensor_dict({k: item for k, item in tree.items() if item is not None}, context)
        return self.cls.from_tensordict(tree)

    def update(self, out: Any, tree: Any) -> Any:
        if type(tree) is not list:
            return super().update(out, tree)
        stack = super().update(out._tensordict, tree)
        return out if stack is out._tensordict else self.unflatten(stack, None)


def _tensor_dict(entries: dict[str, Any], context: Any) -> Any:
    batch_size, names, has_device = context
    made = sys.modules[LIBRARY].TensorDict(_checked(entries, dict), batch_size, names=names)
    if has_device and made.auto_device_().device is None and not list(made.keys(True, True)):
        return made.to("cpu")
    return made


def _lazy_stack(members: list[Any], context: Any) -> Any:
    stack, (dim, name) = sys.modules[LIBRARY].LazyStackedTensorDict, context
    return stack(*_checked(members, list), stack_dim=dim, stack_dim_name=name)


def _checked(tree: Any, kind: type) -> Any:
    """An empty array could stand for any number of rows."""
    if type(tree) is not kind:
        raise TypeError(f"a {type(tree).__name__} was sent in place of a {kind.__name__}")
    return tree


def _unbatched(tensor: Any, _: None) -> Any:
    return sys.modules[LIBRARY].UnbatchedTensor(tensor)


def _data(data: Any, batch_size: list[int]) -> Any:
    return sys.modules[LIBRARY].NonTensorData(data=data, batch_size=batch_size)


def _data_stack(rows: Any, batch_size: list[int]) -> Any:
    if not batch_size:
        return _data(rows, [])
    return sys.modules[LIBRARY].NonTensorStack(
        *(_data_stack(row, batch_size[1:]) for row in _checked(rows, list))
    )


BUILDERS: dict[str, Callable[[Any, Any], Any]] = {
    _TENSOR_DICT: _tensor_dict,
    _LAZY_STACK: _lazy_stack,
    _UNBATCHED: _unbatched,
    _DATA: _data,
    _DATA_STACK: _data_stack,
}
