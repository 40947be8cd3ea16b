"""Trees of dicts, lists and tuples, to and from the manifest's flat list of nodes."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Final, NamedTuple, TypeAlias

import numpy as np

from tensorex.errors import InvalidArgumentError
from tensorex.strings import decode_text, encode_text
from tensorex.v1.tensor_pb2 import Node

MAX_DEPTH = 100
MAX_INLINE_LEAF = 1024  # a longer str or bytes is a part, and takes the bulk path

Path: TypeAlias = tuple[str | int, ...]


class Dead(enum.Enum):
    """The type of `DEAD`: a successful delivery that says "this branch produced nothing"."""

    DEAD = "DEAD"

    def __repr__(self) -> str:
        return "tensorex.DEAD"


DEAD: Final = Dead.DEAD


class Part:
    """Stands in a decoded tree for a leaf whose bytes travel apart from it."""

    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index


class Leaf(NamedTuple):
    path: Path
    value: Any


def format_path(root: str, path: Path) -> str:
    return root + "".join(f"[{key!r}]" for key in path)


def children(node: Any, path: Path) -> Iterable[tuple[Any, Any]] | None:
    """The keys and values of a container, or None for a leaf."""
    if len(path) > MAX_DEPTH:
        raise InvalidArgumentError(f"the tree holds itself, or is over {MAX_DEPTH} levels deep")
    if isinstance(node, list | tuple):
        return enumerate(node)
    return node.items() if isinstance(node, Mapping) else None


def leaves(node: Any, path: Path = ()) -> Iterator[Leaf]:
    below = children(node, path)
    if below is None:
        yield Leaf(path, node)
    for key, child in below or ():
        yield from leaves(child, (*path, key))


def encode_tree(
    node: Any, add: Callable[..., object], add_part: Callable[[Any], int], path: Path = ()
) -> None:
    """Call `add` with each node's fields. `add_part` takes each leaf but small scalars."""
    below = children(node, path)
    if below is None:
        try:
            add(**(_scalar_fields(node, MAX_INLINE_LEAF) or {"part": add_part(node)}))
        except InvalidArgumentError as error:
            raise error.reworded(f"{format_path('value', path)}: {error}") from None
        return
    keyed = not isinstance(node, list | tuple)
    kind = "dict_size" if keyed else "list_size" if isinstance(node, list) else "tuple_size"
    add(**{kind: len(node)})
    for key, child in below:
        if keyed:
            add(**_key_fields(key, path))
        encode_tree(child, add, add_part, (*path, key))


def _key_fields(key: Any, path: Path) -> dict[str, Any]:
    if isinstance(key, str):
        return {"text": encode_text(key)}
    if isinstance(key, int) and not isinstance(key, bool):
        return _scalar_fields(key, 0)
    where = format_path("value", path)
    raise InvalidArgumentError(f"{where} has the key {key!r}, but keys must be str or int")


def _scalar_fields(leaf: Any, max_length: int) -> dict[str, Any]:
    if isinstance(leaf, np.ndarray | np.number):  # np.float64 is also a float
        return {}
    if leaf is None or leaf is DEAD:
        return {"none" if leaf is None else "dead": True}
    if isinstance(leaf, bool):
        return {"boolean": leaf}
    if isinstance(leaf, int):
        return {"integer": leaf.to_bytes(leaf.bit_length() // 8 + 1, "little", signed=True)}
    if isinstance(leaf, float):
        return {"real": leaf}
    if isinstance(leaf, str | bytes) and len(leaf) <= max_length:
        return {"text": encode_text(leaf)} if isinstance(leaf, str) else {"data": bytes(leaf)}
    return {}


def decode_tree(nodes: Iterator[Node]) -> Any:
    """The tree, with a `Part` for each leaf that travels apart."""
    node = next(nodes)
    match kind := node.WhichOneof("kind"):
        case "part":
            return Part(node.part)
        case "text":
            return decode_text(node.text)
        case "dict_size":
            return {decode_tree(nodes): decode_tree(nodes) for _ in range(node.dict_size)}
        case "list_size":
            return [decode_tree(nodes) for _ in range(node.list_size)]
        case "tuple_size":
            return tuple([decode_tree(nodes) for _ in range(node.tuple_size)])
        case "integer":
            return int.from_bytes(node.integer, "little", signed=True)
        case "none":
            return None
        case "dead":
            return DEAD
    return getattr(node, kind)


def substitute(tree: Any, parts: list[Any]) -> Any:
    """Put each part in the place of its `Part`."""
    if isinstance(tree, Part):
        return parts[tree.index]
    if isinstance(tree, dict):
        return {key: substitute(child, parts) for key, child in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)([substitute(child, parts) for child in tree])
    return tree
