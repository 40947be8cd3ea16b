"""Trees of dicts, lists and tuples, to and from flat lists of nodes, tensors and scalars."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Final, NamedTuple, TypeAlias

import numpy as np

from tensorex.errors import InvalidArgumentError
from tensorex.limits import MAX_CONTAINERS, MAX_DEPTH, MAX_LEAVES
from tensorex.quoting import quoted
from tensorex.values.scalars import decode_scalar, encode_scalar

MAX_SCALAR_LENGTH = 1024  # a longer str or bytes takes the bulk path, as a tensor does
UNCOUNTED_ITEMS = 1 << 15  # a tree with more is checked against the limits before it is unfolded

Path: TypeAlias = tuple[Any, ...]


class Dead(enum.Enum):
    """The type of `DEAD`: a successful delivery that says "this branch produced nothing"."""

    DEAD = "DEAD"

    def __repr__(self) -> str:
        return "tensorex.DEAD"


DEAD: Final = Dead.DEAD


class Branch(NamedTuple):
    kind: type[Any]  # dict, list or tuple
    keys: Sequence[Any]  # a range, unless it is a dict
    flat: bool  # every child is a tensor, and has no node of its own


Node: TypeAlias = int | Branch
TENSOR, SCALAR, NOTHING = range(3)
SINGLE: Final = (TENSOR,)
KEY_TYPES = {str, int}
_CONTAINERS = (list, tuple, Mapping)
_tensor_types: set[type] = {np.ndarray}  # those met so far that are no container or scalar


class Flat:
    """A tree taken apart in pre-order. Whatever is no container or scalar counts as a tensor."""

    __slots__ = ("_items", "nodes", "odd_keys", "root", "scalars", "tensors")

    def __init__(self, tree: Any) -> None:
        self.nodes: list[Node] = []
        self.tensors: list[Any] = []
        self.scalars: list[Any] = []
        self.odd_keys = False  # some key is not exactly a str or an int
        self.root, self._items = tree, 0
        self._add(tree, 0)

    def tensor_paths(self) -> Iterator[Path]:
        for path, node in walk(self.nodes):
            if node == TENSOR:
                yield path
            elif isinstance(node, Branch) and node.flat:
                yield from ((*path, key) for key in node.keys)

    def where(self, root: str, index: int) -> str:
        """Names a tensor for an error, as in `value['w'][0]`."""
        return format_path(root, next(islice(self.tensor_paths(), index, None)))

    def _add(self, node: Any, depth: int) -> None:
        if type(node) in _tensor_types:
            self.nodes.append(TENSOR)
            self.tensors.append(node)
        elif isinstance(node, (list, tuple)):
            self._add_branch(
                list if isinstance(node, list) else tuple, range(len(node)), node, depth
            )
        elif isinstance(node, Mapping):
            self.odd_keys |= not KEY_TYPES.issuperset(map(type, node))
            self._add_branch(dict, tuple(node), list(node.values()), depth)
        elif node is DEAD:
            self.nodes.append(NOTHING)
        elif _is_scalar(node):
            self.nodes.append(SCALAR)
            self.scalars.append(node)
        else:
            if not isinstance(node, str | bytes):
                _tensor_types.add(type(node))
            self.nodes.append(TENSOR)
            self.tensors.append(node)

    def _add_branch(
        self, kind: type[Any], keys: Sequence[Any], below: Sequence[Any], depth: int
    ) -> None:
        if depth >= MAX_DEPTH and below:
            raise too_deep()
        self._items += len(below)
        if self._items > UNCOUNTED_ITEMS >= self._items - len(below):
            _count(self.root, 0, {})
        nodes, place = self.nodes, len(self.nodes)
        if _tensor_types.issuperset(map(type, below)):
            self.tensors += below
            return nodes.append(Branch(kind, keys, True))
        nodes.append(NOTHING)
        for child in below:
            self._add(child, depth + 1)
        flat = not any(islice(reversed(nodes), len(nodes) - place - 1))
        if flat:
            del nodes[place + 1 :]
        nodes[place] = Branch(kind, keys, flat)


def _count(container: Any, depth: int, known: dict[int, tuple[int, int, Any]]) -> tuple[int, int]:
    """Leaves and containers. One that is shared counts wherever it appears, but is visited once."""
    if id(container) not in known:
        below = list(container.values()) if isinstance(container, Mapping) else container
        if depth >= MAX_DEPTH and below:
            raise too_deep()
        kinds = {kind for kind in set(map(type, below)) if issubclass(kind, _CONTAINERS)}
        inner = [child for child in below if type(child) in kinds] if kinds else []
        leaves, containers = len(below) - len(inner), 1
        check_counts(leaves, containers + len(inner))
        for child in inner:
            its_leaves, its_containers = _count(child, depth + 1, known)
            leaves, containers = leaves + its_leaves, containers + its_containers
            check_counts(leaves, containers)
        known[id(container)] = leaves, containers, container  # kept, or its id could be reused
    return known[id(container)][:2]


def check_counts(leaves: int, containers: int) -> None:
    if leaves > MAX_LEAVES:
        raise InvalidArgumentError(
            f"the tree is over the limit of {MAX_LEAVES} leaves: put long lists in arrays"
        )
    if containers > MAX_CONTAINERS:
        raise InvalidArgumentError(
            f"the tree is over the limit of {MAX_CONTAINERS} dicts, lists and tuples"
        )


def too_deep() -> InvalidArgumentError:
    return InvalidArgumentError(
        f"the tree holds itself, or is over the limit of {MAX_DEPTH} levels deep"
    )


def _is_scalar(leaf: Any) -> bool:
    if isinstance(leaf, str | bytes):
        return len(leaf) <= MAX_SCALAR_LENGTH
    # np.float64 is also a float.
    return leaf is None or (isinstance(leaf, int | float) and not isinstance(leaf, np.number))


def build(nodes: Iterable[Node], tensors: Iterable[Any], scalars: Iterable[Any]) -> Any:
    """Put a tree together again."""
    return _build(iter(nodes), iter(tensors), iter(scalars))


def _build(nodes: Iterator[Node], tensors: Iterator[Any], scalars: Iterator[Any]) -> Any:
    node = next(nodes)
    if isinstance(node, int):
        return DEAD if node == NOTHING else next(scalars if node == SCALAR else tensors)
    kind, keys, flat = node
    below = islice(tensors, len(keys)) if flat else [_build(nodes, tensors, scalars) for _ in keys]
    return dict(zip(keys, below, strict=True)) if kind is dict else kind(below)


def walk(nodes: Iterable[Node], path: Path = ()) -> Iterator[tuple[Path, Node]]:
    """Every node with its path. The tensors of a flat branch have no nodes."""
    rest = iter(nodes)
    node = next(rest)
    yield path, node
    if isinstance(node, Branch) and not node.flat:
        for key in node.keys:
            yield from walk(rest, (*path, key))


def with_plain_keys(nodes: list[Node]) -> list[Node]:
    """Turn keys such as enums into the str or int that will arrive, and refuse any other."""
    return [
        node._replace(keys=_plain_keys(node.keys, path))
        if isinstance(node, Branch) and node.kind is dict
        else node
        for path, node in walk(nodes)
    ]


def _plain_keys(keys: Sequence[Any], path: Path) -> tuple[Any, ...]:
    plain: dict[str | int, None] = {}
    for key in keys:
        if isinstance(key, bool) or not isinstance(key, str | int):
            problem = "but keys must be str or int"
        elif (own := key if type(key) in KEY_TYPES else decode_scalar(encode_scalar(key))) in plain:
            problem = "which would arrive equal to another"
        else:
            plain[own] = None
            continue
        where = format_path("value", path)
        raise InvalidArgumentError(f"{where} has the key {quoted(key)}, {problem}")
    return tuple(plain)


def format_path(root: str, path: Path) -> str:
    return root + "".join(f"[{quoted(key)}]" for key in path)
