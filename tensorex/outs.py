"""The caller's `out`: checked whole against a value before anything is written."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, MutableMapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from tensorex.dtypes import dtype_named
from tensorex.errors import InvalidArgumentError
from tensorex.frameworks.base import Framework
from tensorex.memory.layouts import Layout
from tensorex.trees import DEAD, Part, Path, children, format_path, leaves
from tensorex.v1.tensor_pb2 import PartSpec
from tensorex.values import Survey


class Spot(NamedTuple):
    """A tensor of `out`."""

    path: Path
    tensor: Any
    layout: Layout


def _misfit(path: Path, problem: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{format_path('out', path)} {problem}")


class Out:
    def __init__(self, tree: Any) -> None:
        self._tree = tree
        self.spots: dict[Path, Spot] = {}
        self._frameworks: dict[Path, Framework] = {}
        survey = Survey()
        for path, leaf in leaves(tree):
            if described := survey.describe(leaf):
                self._frameworks[path], layout = described
                if not layout.writable:
                    raise _misfit(path, "is read-only")
                if layout.overlaps_itself():
                    raise _misfit(path, "has elements that share memory, as a broadcast does")
                self.spots[path] = Spot(path, leaf, layout)
        survey.finish(writing=True)
        layouts = [spot.layout for spot in self.spots.values()]
        self.gpus = list(dict.fromkeys(each.gpu for each in layouts if each.gpu is not None))
        self.pinned = [each for each in layouts if each.gpu is None and each.ready is not None]

    def fit(self, value: Any, specs: Sequence[PartSpec]) -> list[list[Spot]]:
        """For each part, the distinct tensors that it must fill."""
        found: list[dict[Hashable, Spot]] = [{} for _ in specs]
        for index, spot in self._match(value, self._tree, (), specs):
            found[index][spot.layout.identity()] = spot
        spots = [list(distinct.values()) for distinct in found]
        _check_apart([spot for each in spots for spot in each if spot.layout.nbytes])
        return spots

    def _match(
        self, sent: Any, mine: Any, path: Path, specs: Sequence[PartSpec]
    ) -> Iterator[tuple[int, Spot]]:
        spot = self.spots.get(path)
        if isinstance(sent, Part) and specs[sent.index].dtype:
            yield sent.index, _check_tensor(specs[sent.index], spot, mine, path)
        elif (below := children(sent, path)) is not None:
            _check_container(sent, mine, path)
            for key, child in below:
                yield from self._match(child, mine[key], (*path, key), specs)
        elif sent is not DEAD and (spot is not None or children(mine, path) is not None):
            raise _misfit(path, f"is a {type(mine).__name__}, but a scalar was sent")

    def merge(self, value: Any) -> Any:
        """`out` itself with the value's scalars put in, or a like tree where it cannot be changed.

        `DEAD` shows in the result and leaves `out` alone, so its containers are new ones too.
        """
        return self._merge(value, self._tree, ())[0]

    def _merge(self, sent: Any, mine: Any, path: Path) -> tuple[Any, bool]:
        below = children(sent, path)
        if below is None:
            filled = path in self.spots and sent is not DEAD
            return (self._frameworks[path].written(mine) if filled else sent), sent is DEAD
        merged = {key: self._merge(child, mine[key], (*path, key)) for key, child in below}
        changes = {key: new for key, (new, _) in merged.items() if new is not mine[key]}
        if isinstance(mine, MutableMapping | list):
            for key in [key for key in changes if not merged[key][1]]:
                mine[key] = changes.pop(key)
        if not changes:
            return mine, False
        items = {key: new for key, (new, _) in merged.items()}
        rebuilt = items if isinstance(sent, dict) else type(sent)(items.values())
        return rebuilt, any(dead for _, dead in merged.values())


def _check_tensor(spec: PartSpec, spot: Spot | None, mine: Any, path: Path) -> Spot:
    dtype, shape = dtype_named(spec.dtype), tuple(spec.shape)
    if spot is None:
        raise _misfit(path, f"is a {type(mine).__name__}, but a tensor was sent")
    if (spot.layout.dtype, spot.layout.shape) != (dtype, shape):
        raise _misfit(
            path,
            f"has dtype {spot.layout.dtype} and shape {spot.layout.shape}, "
            f"but dtype {dtype} and shape {shape} were sent",
        )
    return spot


def _check_container(sent: Any, mine: Any, path: Path) -> None:
    if not isinstance(mine, Mapping if isinstance(sent, dict) else list | tuple):
        raise _misfit(path, f"is a {type(mine).__name__}, but a {type(sent).__name__} was sent")
    if isinstance(sent, dict):
        if missing := [key for key in sent if key not in mine]:
            raise _misfit(path, f"lacks the key {missing[0]!r}")
        if extra := [key for key in mine if key not in sent]:
            raise _misfit(path, f"has the key {extra[0]!r}, which was not sent")
    elif len(mine) != len(sent):
        raise _misfit(path, f"has {len(mine)} items, but {len(sent)} were sent")


def _check_apart(spots: list[Spot]) -> None:
    """Two different tensors cannot both be right in one piece of memory."""
    spans = sorted(((spot.layout.bounds(), spot) for spot in spots), key=itemgetter(0))
    reaching: list[tuple[int, Spot]] = []  # addresses are unique across the host and its GPUs
    for (start, end), spot in spans:
        reaching = [(its_end, other) for its_end, other in reaching if its_end > start]
        for _, other in reaching:
            if spot.layout.overlaps(other.layout):
                raise _misfit(
                    spot.path,
                    f"shares memory with {format_path('out', other.path)}, but they were not "
                    "sent tied: tie them at the sender, or give each its own memory",
                )
        reaching.append((end, spot))
