"""Says on the wire which parts of a tree stand for objects, and builds those at the receiver."""

from __future__ import annotations

import importlib
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, NamedTuple

from tensorex.errors import InvalidArgumentError, ProtocolError
from tensorex.quoting import quoted
from tensorex.threads import waiters
from tensorex.values.classes import tensordicts
from tensorex.values.classes.adapters import STATE_DICT, Instance, blame, with_metadata
from tensorex.values.classes.registry import registered
from tensorex.values.flattening import FlatScalars
from tensorex.values.scalars import decode_scalars, encode_scalars
from tensorex.values.trees import KEY_TYPES, Node, build, count_scalars, format_path

log = logging.getLogger("tensorex")
_loaded: set[str] = set()


class EncodedInstances(NamedTuple):
    """A list of instances, which is itself a tree of scalars."""

    nodes: tuple[Node, ...]
    scalars: bytes

    def decode(self) -> list[Instance]:
        """Anew for each result, since whoever holds a context may change it."""
        listed = build(self.nodes, (), decode_scalars(self.scalars, count_scalars(self.nodes)))
        if type(listed) is not list or not all(map(_is_well_formed, listed)):
            raise ProtocolError("the value's list of classes is malformed")
        return list(map(Instance._make, listed))


def _is_well_formed(item: Any) -> bool:
    is_triple = type(item) is tuple and tuple(map(type, item[:2])) == (tuple, str)
    return is_triple and len(item) == 3 and KEY_TYPES.issuperset(map(type, item[0]))


def encode_instances(instances: Sequence[Instance]) -> EncodedInstances | None:
    if not instances:
        return None
    flat = _flatten(list(map(tuple, instances))) or FlatScalars(list(map(_sendable, instances)))
    return EncodedInstances(tuple(flat.nodes), encode_scalars(flat.scalars))


def _flatten(tree: Any) -> FlatScalars | None:
    try:
        flat = FlatScalars(tree)
    except InvalidArgumentError:
        return None
    return None if flat.tensors else flat


def _sendable(instance: Instance) -> tuple[Any, ...]:
    """A state dict is not refused for its `_metadata`, since its entries are worth having."""
    path, name, context = instance
    if name == STATE_DICT:
        kept = {key: item for key, item in context.items() if _flatten([({key: item},)])}
        if lost := [key for key in context if key not in kept]:
            where = format_path("value", path)
            log.warning("%s._metadata is sent without %s: only scalars fit", where, quoted(lost))
        context = kept
    elif _flatten(context) is None:
        raise InvalidArgumentError(f"{format_path('value', path)}: cannot send {quoted(context)}")
    return path, name, context


def join_instances(lists: Iterable[Sequence[Instance]]) -> list[Instance]:
    """For a tree that several sources make up. Each may have the `_metadata` of some modules."""
    joined: dict[tuple[Any, ...], Instance] = {}
    for instances in lists:
        repeats: dict[tuple[Any, ...], int] = defaultdict(int)
        for instance in instances:
            path, name, context = instance
            repeats[place := (path, name == STATE_DICT)] += 1
            first = joined.setdefault((place, repeats[place]), instance)
            if name == STATE_DICT and type(first.context) is type(context) is dict:
                first.context.update(context | first.context)
    return list(joined.values())


async def buildable(instances: Iterable[Instance], *, has_torch: bool) -> list[Instance]:
    """Those whose class this process knows. The others stay plain containers."""
    known = []
    for instance in instances:
        if instance.name in tensordicts.BUILDERS:
            if not (has_torch and _is_installed(tensordicts.LIBRARY)):
                continue
            if tensordicts.LIBRARY not in _loaded:  # which would hold the loop for seconds
                with blame("value", instance.path, f"cannot import {tensordicts.LIBRARY}"):
                    await waiters.run(partial(importlib.import_module, tensordicts.LIBRARY))
                _loaded.add(tensordicts.LIBRARY)
        elif instance.name != STATE_DICT and instance.name not in registered:
            continue
        known.append(instance)
    return known


@cache
def _is_installed(library: str) -> bool:
    return find_spec(library) is not None


def runs_users_code(instances: Iterable[Instance]) -> bool:
    return any(instance.name in registered for instance in instances)


def build_instances(tree: Any, instances: Sequence[Instance], depth: int = 0) -> Any:
    """Turn parts of a tree into objects, the inner ones first. `depth` is the tree's own."""
    here: list[Instance] = []
    below: dict[Any, list[Instance]] = defaultdict(list)
    for each in instances:
        (here if len(each.path) == depth else below[each.path[depth]]).append(each)
    if below:
        keys = (
            tree if type(tree) is dict else range(len(tree) if type(tree) in (list, tuple) else 0)
        )
        if not all(key in keys for key in below):
            raise ProtocolError("the value names a class for a path that it does not have")
        items = tree if type(tree) is dict else list(tree)
        for key, some in below.items():
            items[key] = build_instances(items[key], some, depth + 1)
        tree = tuple(items) if type(tree) is tuple else items
    for path, name, context in reversed(here):
        with blame("value", path, f"cannot build a {quoted(name)}, so the value was not taken"):
            tree = _builder(name)(tree, context)
    return tree


def _builder(name: str) -> Callable[[Any, Any], Any]:
    if name == STATE_DICT:
        return with_metadata
    return tensordicts.BUILDERS.get(name) or registered[name].unflatten
