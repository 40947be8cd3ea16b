"""What a value is apart from its bytes and scalars. It is worked out once, and sent once."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorex.dtypes import DType, dtype_name, dtype_named, is_string
from tensorex.memory.space import ALIGNMENT, SHARED_BLOCK_BYTES
from tensorex.scalars import decode_scalar, encode_scalar
from tensorex.shards import Placement
from tensorex.trees import LONE, TENSOR, Branch, Node, Path, walk
from tensorex.v1 import tensor_pb2 as pb

_BRANCHES: dict[int, type[Any]] = {pb.Node.DICT: dict, pb.Node.LIST: list, pb.Node.TUPLE: tuple}
_KINDS: dict[type[Any], Any] = {branch: kind for kind, branch in _BRANCHES.items()}


class Spec:
    """A tensor's framework, dtype and shape. A long str or bytes has no dtype."""

    __slots__ = ("dtype", "dtype_name", "fit", "framework", "is_raw", "nbytes", "shape")

    def __init__(self, framework: str, dtype: DType | None, shape: tuple[int, ...]) -> None:
        self.framework, self.dtype, self.shape = framework, dtype, shape
        self.dtype_name = "" if dtype is None else dtype_name(dtype)
        self.fit = () if dtype is None else (dtype, shape)  # what an `out` must match
        self.is_raw = dtype is not None and not is_string(dtype)  # else it travels encoded
        self.nbytes = 0 if dtype is None else math.prod(shape) * dtype.itemsize


# Specs are compared by identity, which is quick. One that was forgotten only misses a cache.
spec_of = lru_cache(maxsize=16_384)(Spec)


class Contents:
    """An opened manifest. A part is one tensor, or a bundle of small ones."""

    def __init__(
        self,
        nodes: tuple[Node, ...],
        specs: Sequence[Spec],
        ties: Sequence[int],
        parts: Sequence[int],
        offsets: Sequence[int],
        placements: Mapping[int, Placement] | None = None,
    ) -> None:
        self.placements = placements or {}  # of the leaves that are shards
        self.nodes, self.specs, self.ties = nodes, specs, ties
        self.parts, self.offsets = parts, offsets
        self.fits = list(map(attrgetter("fit"), specs))
        self.lone = specs[0] if nodes == LONE and specs[0].is_raw else None

    @cached_property
    def _is_loose(self) -> NDArray[np.bool_]:
        parts = np.array(self.parts, np.int64)
        is_loose: NDArray[np.bool_] = np.bincount(parts)[parts] == 1
        return is_loose

    @cached_property
    def loose(self) -> list[int]:
        """The tensors that have a part of their own."""
        return list(np.flatnonzero(self._is_loose).tolist())

    @cached_property
    def bundled(self) -> list[int]:
        return list(np.flatnonzero(~self._is_loose).tolist())

    @cached_property
    def other_leaves(self) -> list[tuple[Path, Node]]:
        """The scalars and `DEAD`s."""
        if all(isinstance(node, Branch) or node == TENSOR for node in self.nodes):
            return []
        leaves = walk(self.nodes, into_flat=False)
        return [(path, node) for path, node in leaves if isinstance(node, int) and node != TENSOR]

    def serialise(self) -> bytes:
        nodes, specs = _numbered(self.nodes), _numbered(self.specs)
        return pb.Manifest(
            distinct_nodes=map(_node_to_wire, nodes),
            nodes=map(nodes.__getitem__, self.nodes),
            distinct_specs=map(_spec_to_wire, specs),
            specs=map(specs.__getitem__, self.specs),
            parts=self.parts,
            offsets=self.offsets,
            ties=self.ties,
            placements=[{"leaf": leaf, **its._asdict()} for leaf, its in self.placements.items()],
        ).SerializeToString()

    @staticmethod
    def parse(manifest: bytes) -> Contents:
        wire = pb.Manifest.FromString(manifest)
        nodes = list(map(_node_from_wire, wire.distinct_nodes))
        specs = [
            spec_of(each.framework, dtype_named(each.dtype) if each.dtype else None, (*each.shape,))
            for each in wire.distinct_specs
        ]
        return Contents(
            tuple(map(nodes.__getitem__, wire.nodes[:])),
            list(map(specs.__getitem__, wire.specs[:])),
            wire.ties[:],
            wire.parts[:],
            wire.offsets[:],
            {
                each.leaf: Placement((*each.offset,), (*each.global_shape,))
                for each in wire.placements
            },
        )


class Form:
    """A manifest and the sizes of its parts. Only the two ends open it."""

    def __init__(self, manifest: bytes, sizes: Sequence[int]) -> None:
        self.manifest, self.sizes, self.nbytes = manifest, sizes, sum(sizes)

    @cached_property
    def contents(self) -> Contents:
        return Contents.parse(self.manifest)


def arrange(sizes: Sequence[int], loose: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
    """Give some tensors a part each, and bundle the rest.

    Returns each tensor's part and offset, and each part's size.
    """
    nbytes = np.array(sizes, np.int64)
    parts, offsets = np.full(len(sizes), -1), np.zeros(len(sizes), np.int64)
    parts[list(loose)] = range(len(loose))
    part_sizes = [sizes[index] for index in loose]
    # With the best aligned sizes first, each tensor is as aligned as its size, with no padding.
    rest = np.flatnonzero(parts < 0)
    capped = nbytes[rest] | ALIGNMENT
    rest = rest[np.argsort(-(capped & -capped), kind="stable")]
    ends = np.cumsum(nbytes[rest])
    first, base = 0, 0
    while first < len(rest):
        last = int(np.searchsorted(ends, base + SHARED_BLOCK_BYTES, side="right"))
        members = rest[first:last]
        parts[members], offsets[members] = (
            len(part_sizes),
            ends[first:last] - nbytes[members] - base,
        )
        part_sizes.append(int(ends[last - 1]) - base)
        first, base = last, int(ends[last - 1])
    return parts.tolist(), offsets.tolist(), part_sizes


def _numbered(items: Sequence[Any]) -> dict[Any, int]:
    return {item: number for number, item in enumerate(dict.fromkeys(items))}


def _node_to_wire(node: Any) -> pb.Node:
    if isinstance(node, int):
        return pb.Node(kind=pb.Node.Kind.Name(node))
    keys = map(encode_scalar, node.keys) if node.kind is dict else ()
    return pb.Node(kind=_KINDS[node.kind], size=len(node.keys), keys=keys, flat=node.flat)


def _node_from_wire(node: pb.Node) -> Node:
    kind = _BRANCHES.get(node.kind)
    if kind is None:
        return node.kind
    keys = tuple(map(decode_scalar, node.keys[:])) if kind is dict else range(node.size)
    return Branch(kind, keys, node.flat)


def _spec_to_wire(spec: Spec) -> pb.TensorSpec:
    return pb.TensorSpec(dtype=spec.dtype_name, shape=spec.shape, framework=spec.framework)
