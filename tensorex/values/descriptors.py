"""What a value is apart from its bytes and scalars. It is worked out once, and sent once."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from tensorex.caches import BoundedCache
from tensorex.dtypes import dtype_named
from tensorex.errors import InvalidArgumentError, ProtocolError
from tensorex.limits import MAX_CONTAINERS, MAX_LEAVES, MAX_RANK
from tensorex.memory.allocator import ALIGNMENT, BUNDLE_BYTES, SMALL_LEAF_BYTES
from tensorex.quantities import KIB, MIB
from tensorex.quoting import quoted
from tensorex.v1 import tensor_pb2 as pb
from tensorex.values.checks import (
    check_description_size,
    check_parts,
    check_placements,
    check_strings,
    check_ties,
    check_value_size,
    count_tensor_leaves,
)
from tensorex.values.frameworks import FRAMEWORKS
from tensorex.values.scalars import decode_scalar, decode_scalars, encode_each
from tensorex.values.shards import Placement
from tensorex.values.specs import Spec, spec_of
from tensorex.values.trees import (
    KEY_TYPES,
    NOTHING,
    SCALAR,
    SINGLE,
    TENSOR,
    Branch,
    Node,
    Path,
    build,
    check_counts,
    walk,
)

T = TypeVar("T")
PARSED_BYTES = 32 * MIB  # of opened manifests, in the whole process
_BRANCHES: dict[int, type[Any]] = {pb.Node.DICT: dict, pb.Node.LIST: list, pb.Node.TUPLE: tuple}
_KINDS: dict[type[Any], Any] = {branch: kind for kind, branch in _BRANCHES.items()}


@dataclass(eq=False, repr=False)
class Manifest:
    """An opened manifest. A part is one tensor, or a bundle of small ones."""

    nodes: tuple[Node, ...]
    specs: Sequence[Spec]  # one for each tensor, as are `parts` and `offsets`
    ties: Sequence[int]  # each tensor leaf's tensor, or empty if no leaves are tied
    parts: Sequence[int]
    offsets: Sequence[int]
    placements: Mapping[int, Placement] = field(default_factory=dict)  # of leaves that are shards

    def __post_init__(self) -> None:
        self.fits = list(map(attrgetter("fit"), self.specs))
        self.single = self.specs[0] if self.nodes == SINGLE and self.specs[0].is_raw else None

    @cached_property
    def _sharers(self) -> NDArray[np.intp]:
        """For each tensor, how many are in its part."""
        parts = np.array(self.parts, np.int64)
        return np.bincount(parts)[parts]

    @cached_property
    def unbundled(self) -> list[int]:
        """The tensors that have a part of their own."""
        return list(np.flatnonzero(self._sharers == 1).tolist())

    @cached_property
    def bundled(self) -> list[int]:
        return list(np.flatnonzero(self._sharers > 1).tolist())

    @cached_property
    def large(self) -> list[int]:
        """The tensors that become results where they lie."""
        return [i for i, s in enumerate(self.specs) if s.is_raw and s.nbytes >= SMALL_LEAF_BYTES]

    @cached_property
    def order(self) -> list[int]:
        """The tensors, as their bytes follow one another."""
        return sorted(range(len(self.specs)), key=lambda i: (self.parts[i], self.offsets[i]))

    @cached_property
    def inline_offsets(self) -> list[int] | None:
        """Where each tensor starts if the parts are back to back. None if some are encoded."""
        offsets, end = [0] * len(self.specs), 0
        for index in self.order:
            offsets[index], end = end, end + self.specs[index].nbytes
        return offsets if all(spec.is_raw for spec in self.specs) else None

    @cached_property
    def other_leaves(self) -> list[tuple[Path, Node]]:
        """The scalars and `DEAD`s."""
        if SCALAR not in self.nodes and NOTHING not in self.nodes:
            return []
        return [(path, node) for path, node in walk(self.nodes) if node in (SCALAR, NOTHING)]

    @cached_property
    def scalar_count(self) -> int:
        return self.nodes.count(SCALAR)

    def build(self, tensors: list[Any], scalars: list[Any]) -> Any:
        """The tree, from one object for each tensor however many leaves are tied to it."""
        return build(
            self.nodes, map(tensors.__getitem__, self.ties) if self.ties else tensors, scalars
        )

    def serialise(self) -> bytes:
        nodes, specs = _numbered(self.nodes), _numbered(self.specs)
        dicts = (node for node in nodes if isinstance(node, Branch) and node.kind is dict)
        keys = encode_each(chain.from_iterable(node.keys for node in dicts))
        return pb.Manifest(
            distinct_nodes=[_node_to_wire(node, keys) for node in nodes],
            nodes=map(nodes.__getitem__, self.nodes),
            distinct_specs=map(_spec_to_wire, specs),
            specs=map(specs.__getitem__, self.specs),
            parts=self.parts,
            offsets=self.offsets,
            ties=self.ties,
            placements=[{"leaf": leaf, **its._asdict()} for leaf, its in self.placements.items()],
        ).SerializeToString()


class Descriptor:
    """A manifest and the sizes of its parts. Only the two ends open it."""

    def __init__(self, manifest: bytes, sizes: Sequence[int]) -> None:
        self.manifest, self.sizes, self.nbytes = manifest, sizes, sum(sizes)

    @cached_property
    def parsed(self) -> Manifest:
        """Raises ProtocolError unless the manifest is sound, and agrees with the sizes."""
        try:
            check_description_size(self.manifest, self.sizes, b"")
            check_value_size(self.nbytes)
            return self.keep(_parse(pb.Manifest.FromString(self.manifest), self.sizes))
        except (DecodeError, InvalidArgumentError) as error:
            raise ProtocolError(f"the value's manifest is malformed: {error}") from None

    def keep(self, parsed: Manifest) -> Manifest:
        """Remember the opened manifest for a while. It takes many times the bytes that travel."""
        self.parsed = parsed
        _opened.add(weakref.ref(self), None, self.parsed_bytes(parsed))
        return parsed

    def parsed_bytes(self, parsed: Manifest) -> int:
        """An estimate, which errs on the high side."""
        objects = len(parsed.specs) + len(parsed.nodes) + len(parsed.ties) + len(parsed.placements)
        return 2 * KIB + 160 * objects + 8 * len(self.manifest)

    def read_scalars(self, scalars: bytes) -> list[Any]:
        """Raises ProtocolError unless they are sound, and as many as the tree has."""
        count = self.parsed.scalar_count
        return decode_scalars(scalars, count) if scalars or count else []


def _close(descriptor: weakref.ref[Descriptor], _: None) -> None:
    if (alive := descriptor()) is not None:
        vars(alive).pop("parsed", None)


_opened = BoundedCache(PARSED_BYTES, _close)


def _parse(wire: pb.Manifest, sizes: Sequence[int]) -> Manifest:
    # Lengths come first, so that no Python object is made for what is beyond a limit.
    per_leaf = wire.distinct_specs, wire.specs, wire.ties, wire.placements
    check_counts(max(map(len, per_leaf)), len(wire.nodes) - MAX_LEAVES)
    if len(wire.distinct_nodes) > len(wire.nodes) or len(wire.distinct_specs) > len(wire.specs):
        raise InvalidArgumentError("it defines more nodes or specs than it uses")
    if not len(wire.specs) == len(wire.parts) == len(wire.offsets):
        raise InvalidArgumentError("its tensors' specs, parts and offsets differ in number")
    check_counts(sum(len(node.keys) for node in wire.distinct_nodes) - MAX_CONTAINERS, 0)
    nodes = tuple(_look_up("node", list(map(_node_from_wire, wire.distinct_nodes)), wire.nodes[:]))
    distinct, numbers = list(map(_spec_from_wire, wire.distinct_specs)), wire.specs[:]
    specs = _look_up("spec", distinct, numbers)
    ties, parts, offsets = wire.ties[:], wire.parts[:], wire.offsets[:]
    check_ties(ties, count_tensor_leaves(nodes), len(specs))
    check_parts(distinct, numbers, parts, offsets, sizes)
    if not all(spec.is_raw for spec in distinct):
        check_strings(specs, parts, sizes)
    placements = {
        each.leaf: Placement(_dimensions(each.offset), _dimensions(each.global_shape))
        for each in wire.placements
    }
    if len(placements) < len(wire.placements):
        raise InvalidArgumentError("a leaf has two placements")
    check_placements(placements, specs, ties)
    return Manifest(nodes, specs, ties, parts, offsets, placements)


def _look_up(what: str, distinct: list[T], numbers: list[int]) -> list[T]:
    try:
        return list(map(distinct.__getitem__, numbers))
    except IndexError:
        raise InvalidArgumentError(f"it names {what} {max(numbers)} of {len(distinct)}") from None


def arrange(
    sizes: Sequence[int], unbundled: Sequence[int]
) -> tuple[list[int], list[int], list[int]]:
    """Give some tensors a part each, and bundle the rest.

    Returns each tensor's part and offset, and each part's size.
    """
    nbytes = np.array(sizes, np.int64)
    parts, offsets = np.full(len(sizes), -1), np.zeros(len(sizes), np.int64)
    parts[list(unbundled)] = range(len(unbundled))
    part_sizes = [sizes[index] for index in unbundled]
    # With the best aligned sizes first, each tensor is as aligned as its size, with no padding.
    rest = np.flatnonzero(parts < 0)
    capped = nbytes[rest] | ALIGNMENT
    rest = rest[np.argsort(-(capped & -capped), kind="stable")]
    ends = np.cumsum(nbytes[rest])
    first, base = 0, 0
    while first < len(rest):
        last = int(np.searchsorted(ends, base + BUNDLE_BYTES, side="right"))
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


def _node_to_wire(node: Any, keys: Iterator[bytes]) -> pb.Node:
    if isinstance(node, int):
        return pb.Node(kind=pb.Node.Kind.Name(node))
    own = islice(keys, len(node.keys)) if node.kind is dict else ()
    return pb.Node(kind=_KINDS[node.kind], size=len(node.keys), keys=own, flat=node.flat)


def _node_from_wire(node: pb.Node) -> Node:
    if node.kind in (TENSOR, SCALAR, NOTHING):
        return node.kind
    kind = _BRANCHES.get(node.kind)
    if kind is None:
        raise InvalidArgumentError(f"a node is of the unknown kind {node.kind}")
    if kind is not dict:
        return Branch(kind, range(node.size), node.flat)
    keys = tuple(map(decode_scalar, node.keys[:]))
    if not KEY_TYPES.issuperset(map(type, keys)):
        raise InvalidArgumentError("a dict has a key that is no str or int")
    if not node.size == len(keys) == len(set(keys)):
        raise InvalidArgumentError(f"a dict of size {node.size} has {len(set(keys))} distinct keys")
    return Branch(dict, keys, node.flat)


def _spec_to_wire(spec: Spec) -> pb.TensorSpec:
    return pb.TensorSpec(dtype=spec.dtype_name, shape=spec.shape, framework=spec.framework)


def _spec_from_wire(spec: pb.TensorSpec) -> Spec:
    framework, shape = spec.framework, _dimensions(spec.shape)
    if not spec.dtype:
        if shape or framework not in ("str", "bytes"):
            raise InvalidArgumentError("a tensor that is no str or bytes has no dtype")
        return spec_of(framework, None, ())
    if framework not in FRAMEWORKS:
        raise InvalidArgumentError(f"{quoted(framework)} is not a framework")
    return spec_of(framework, dtype_named(spec.dtype), shape)


def _dimensions(repeated: Sequence[int]) -> tuple[int, ...]:
    """One more than the limit is enough to have the rest refused."""
    return tuple(repeated[: MAX_RANK + 1])
