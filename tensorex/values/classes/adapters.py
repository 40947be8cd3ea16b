"""How each kind of object becomes a plain tree, is built from one, and takes one as an `out`."""

from __future__ import annotations

import copy
import dataclasses
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

from tensorex.errors import InvalidArgumentError
from tensorex.quoting import printable
from tensorex.values.frameworks import framework_of
from tensorex.values.scalars import is_same
from tensorex.values.trees import Path, format_path

STATE_DICT = "tensorex.state_dict"


class Instance(NamedTuple):
    """Says that the tree at a path stands for an object."""

    path: Path
    name: str  # of its class
    context: Any  # a tree of scalars that the class needs as well, such as a batch size


@contextmanager
def blame(root: str, path: Sequence[Any], what: str) -> Iterator[None]:
    """Around code that is the user's or a library's, which may raise anything."""
    try:
        yield
    except Exception as error:
        cause = printable(f"{type(error).__name__}: {error}"[:500])
        raise InvalidArgumentError(f"{format_path(root, path)}: {what}: {cause}") from error


class Adapter(ABC):
    is_container = False  # in `out`, a scalar that is sent in its place is a misfit

    def __init__(self, cls: type[Any], name: str | None = None) -> None:
        """Only a class that has a name is built again by a receiver."""
        self.cls, self.name = cls, name

    @abstractmethod
    def flatten(self, obj: Any) -> Any:
        """The tree that travels in its place. Whatever that holds is flattened in its turn."""

    def context(self, obj: Any) -> Any:
        return None

    def classes(self, obj: Any, tree: Any) -> list[tuple[str, Any]]:
        """The names and contexts that travel with it. The receiver applies the last first."""
        return [] if self.name is None else [(self.name, self.context(obj))]

    def unflatten(self, tree: Any, context: Any) -> Any:
        return self.cls(tree)

    @abstractmethod
    def update(self, out: Any, tree: Any) -> Any:
        """Make `out` hold its tree, which has been filled, or return a like object that does."""

    def changes(self, out: Any, tree: dict[Any, Any]) -> dict[Any, Any]:
        """What `out` does not hold yet: new scalars, and tensors of which it gave only copies."""
        held = self.flatten(out)
        return {key: item for key, item in tree.items() if not is_same(held.get(key), item)}


class SequenceAdapter(Adapter):
    """Named tuples, and other kinds of list and tuple."""

    is_container = True

    def flatten(self, obj: Any) -> Any:
        return tuple(obj) if isinstance(obj, tuple) else list(obj)

    def context(self, obj: Any) -> Any:
        return getattr(obj, "_fields", None)

    def unflatten(self, tree: Any, context: Any) -> Any:
        if not hasattr(self.cls, "_fields"):
            return self.cls(tree)
        fields = dict(zip(context, tree, strict=True))
        if fields.keys() != set(self.cls._fields):
            raise ValueError(f"it has the fields {self.cls._fields}, but {context} were sent")
        return self.cls._make(map(fields.get, self.cls._fields))

    def update(self, out: Any, tree: Any) -> Any:
        if is_same(self.flatten(out), tree):
            return out
        if not isinstance(out, tuple):
            out[:] = tree
            return out
        is_buildable = self.name is not None or hasattr(out, "_fields")
        return self.unflatten(tree, self.context(out)) if is_buildable else tree


class MappingAdapter(Adapter):
    is_container = True

    def flatten(self, obj: Any) -> Any:
        # Some mappings iterate over other things than their keys, and some make keys attributes.
        return {key: obj[key] for key in self.cls.keys(obj)}

    def classes(self, obj: Any, tree: Any) -> list[tuple[str, Any]]:
        metadata = _attributes(obj).get("_metadata")
        outer = [(STATE_DICT, metadata)] if isinstance(metadata, Mapping) else []
        return outer + super().classes(obj, tree)

    def unflatten(self, tree: Any, context: Any) -> Any:
        return self.cls(**tree) if dataclasses.is_dataclass(self.cls) else self.cls(tree)

    def update(self, out: Any, tree: Any) -> Any:
        changes = self.changes(out, tree)
        if changes and not isinstance(out, MutableMapping):
            return tree if self.name is None else self.unflatten(tree, None)
        for key, item in changes.items():
            out[key] = item
        return out


def _attributes(obj: Any) -> dict[str, Any]:
    return vars(obj) if type(obj).__dictoffset__ else {}


def with_metadata(mapping: Any, metadata: Any) -> Any:
    """PyTorch's modules read their versions from a state dict's `_metadata` as they load it."""
    mapping = OrderedDict(mapping) if type(mapping) is dict else mapping
    vars(mapping)["_metadata"] = OrderedDict(metadata)
    return mapping


class DataclassAdapter(Adapter):
    """It is built without its constructor, whose `__post_init__` has run once at the sender."""

    def flatten(self, obj: Any) -> Any:
        fields = self._field_names()
        tree = {name: getattr(obj, name) for name in fields if hasattr(obj, name)}
        others = {
            name: item
            for name, item in _attributes(obj).items()
            if not (name in tree or name.startswith("__") or self._is_cached(name))
        }
        if self.name is not None:
            return tree | others
        for name, item in others.items():
            if framework_of(item) or name == "_modules":  # as a `torch.nn.Module` has
                raise ValueError(f"{name} is no field, so it would be lost: register the class")
        return tree

    def _field_names(self) -> list[str]:
        return [field.name for field in dataclasses.fields(self.cls)]

    def _is_cached(self, name: str) -> bool:
        return isinstance(getattr(self.cls, name, None), cached_property)

    def context(self, obj: Any) -> Any:
        return self._field_names()

    def unflatten(self, tree: Any, context: Any) -> Any:
        if set(context) != set(fields := self._field_names()):
            raise ValueError(f"it has the fields {fields}, but {context} were sent")
        obj = object.__new__(self.cls)
        for name, item in tree.items():
            object.__setattr__(obj, name, item)
        return obj

    def update(self, out: Any, tree: Any) -> Any:
        changes = self.changes(out, tree)
        if changes and self.cls.__dataclass_params__.frozen:
            out = copy.copy(out)
        for name, item in changes.items():
            object.__setattr__(out, name, item)
        return out


class FunctionAdapter(Adapter):
    """For a class that was registered with functions of its own."""

    def __init__(
        self,
        cls: type[Any],
        name: str,
        flatten: Callable[[Any], Any],
        unflatten: Callable[[Any], Any],
    ) -> None:
        super().__init__(cls, name)
        self._flatten, self._unflatten = flatten, unflatten

    def flatten(self, obj: Any) -> Any:
        return self._flatten(obj)

    def unflatten(self, tree: Any, context: Any) -> Any:
        return self._unflatten(tree)

    def update(self, out: Any, tree: Any) -> Any:
        return out if is_same(self.flatten(out), tree) else self.unflatten(tree, None)
