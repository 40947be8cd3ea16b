"""Puts a value's scalars into an `out` whose tensors have been filled."""

from __future__ import annotations

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from typing import Any

from tensorex.values.classes.adapters import STATE_DICT, Instance, blame, with_metadata
from tensorex.values.classes.instances import build_instances
from tensorex.values.flattening import Flat
from tensorex.values.scalars import is_same
from tensorex.values.trees import DEAD, Path

Change = tuple[Path, Any]
_NO_CHANGE: Any = object()  # it only makes the merge visit a path


class Merge:
    """Containers that can be changed are. The others are replaced by like ones.

    `DEAD` shows in the result and leaves `out` alone, so the containers around it are new too.
    """

    def __init__(self, out: Flat, instances: Sequence[Instance]) -> None:
        self._out = out
        self._changed: dict[int, Any] = {}  # by id, and kept so that no id is reused
        self._instances: dict[Path, list[Instance]] = defaultdict(list)
        for instance in instances:
            self._instances[instance.path].append(instance)

    def result(self, changes: list[Change]) -> Any:
        changes = [*((path, _NO_CHANGE) for path, _ in self._out.objects), *changes]
        return self._merge(self._out.root, changes, (), False)[0] if changes else self._out.root

    def _merge(
        self, mine: Any, changes: list[Change], path: Path, is_flattened: bool
    ) -> tuple[Any, bool]:
        """Put in the changes at and below a node. Also says whether the result holds a `DEAD`."""
        here = [new for at, new in changes if len(at) == len(path) and new is not _NO_CHANGE]
        found = self._out.flattened(mine)
        is_container = found or type(mine) in (dict, list)
        if is_container and any(new is not _NO_CHANGE for _, new in changes):
            if id(mine) in self._changed:  # `[[0] * n] * m` cannot hold different rows
                mine = copy.copy(mine)
            self._changed[id(mine)] = mine
        is_scalar = here and type(here[-1]) not in (list, tuple)
        if found and not (is_scalar and type(found[1]) in (dict, list, tuple)):
            tree, holds_dead = self._merge(found[1], changes, path, True)
            if holds_dead:
                return tree, True
            with blame("out", path, f"cannot fill a {type(mine).__name__}"):
                return self._add_metadata(found[0].update(mine, tree), path), False
        if here:
            return self._replace(mine, here[-1], path, is_flattened), here[-1] is DEAD
        below: dict[Any, list[Change]] = defaultdict(list)
        for change in changes:
            if len(change[0]) > len(path):
                below[change[0][len(path)]].append(change)
        merged = {k: self._merge(mine[k], some, (*path, k), False) for k, some in below.items()}
        news = {key: new for key, (new, _) in merged.items() if new is not mine[key]}
        if type(mine) is not tuple:
            for key in [key for key in news if not merged[key][1]]:
                mine[key] = news.pop(key)
        if not news:
            return mine, False
        holds_dead = any(dead for _, dead in merged.values())
        if type(mine) is dict:
            return mine | news, holds_dead
        return type(mine)(news.get(index, item) for index, item in enumerate(mine)), holds_dead

    def _replace(self, mine: Any, new: Any, path: Path, is_flattened: bool) -> Any:
        if type(new) in (list, tuple):  # a long one, of scalars
            if type(mine) is list:
                mine[:] = new
                return mine
            new = tuple(new)
        elif not is_flattened and new is not DEAD and path in self._instances:
            return build_instances(new, self._instances[path], len(path))
        return mine if is_same(mine, new) else new

    def _add_metadata(self, mine: Any, path: Path) -> Any:
        for instance in self._instances.get(path, ()):
            if instance.name == STATE_DICT and isinstance(mine, OrderedDict):
                with_metadata(mine, instance.context)
        return mine
