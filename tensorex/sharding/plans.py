"""Plans a `fetch`: one value, as the reader wants it, made of boxes of what its sources hold."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorex.errors import InvalidArgumentError, ProtocolError
from tensorex.limits import MAX_CHUNK_BOXES, MAX_CHUNK_BYTES
from tensorex.memory.allocator import SMALL_LEAF_BYTES
from tensorex.sharding.geometry import Move, Stored, Tile
from tensorex.values.checks import check_value_size
from tensorex.values.descriptors import Descriptor, Manifest, arrange
from tensorex.values.outs import Out
from tensorex.values.scalars import encode_scalars
from tensorex.values.shards import Placement
from tensorex.values.specs import Spec, spec_of
from tensorex.values.trees import DEAD, Flat, Path, build, format_path

CHUNK_BYTES = MAX_CHUNK_BYTES  # a reader may ask for less


class Published(NamedTuple):
    source: str
    descriptor: Descriptor
    scalars: bytes


@dataclass(frozen=True, slots=True)
class _Held:
    """A tensor leaf at one source."""

    source: int
    tensor: int
    spec: Spec
    global_shape: tuple[int, ...]
    tile: Tile


@dataclass(frozen=True, slots=True)
class _Wanted:
    """A tensor leaf of `out`."""

    shape: tuple[int, ...]
    placement: Placement | None
    identity: Hashable


@dataclass(frozen=True, slots=True)
class _Made:
    """A tensor leaf of the result."""

    tensor: int


_ALL = object()


class Assembly:
    """The plan of one read. It raises, naming the leaf, if the sources disagree or leave a gap."""

    def __init__(self, sources: Sequence[Published], out: Out | None) -> None:
        self._sources, self._root = sources, "value" if out is None else "out"
        self._numbers: dict[Hashable, int] = {}
        self._specs: list[Spec] = []
        self._sizes: list[int] = []
        self._covers: list[tuple[Tile, list[tuple[_Held, Tile]]]] = []
        trees = [(index, _tree_of(index, each)) for index, each in enumerate(sources)]
        result = Flat(self._select(trees, _ALL if out is None else _wishes_of(out), ()))
        ties = [leaf.tensor for leaf in result.tensors]
        unbundled = [
            index
            for index, spec in enumerate(self._specs)
            if not spec.is_raw or spec.nbytes >= SMALL_LEAF_BYTES
        ]
        check_value_size(sum(self._sizes))
        parts, offsets, sizes = arrange(self._sizes, unbundled)
        self.descriptor, self.scalars = Descriptor(b"", sizes), encode_scalars(result.scalars)
        tied = ties if len(ties) > len(self._specs) else ()
        self.descriptor.parsed = Manifest(tuple(result.nodes), self._specs, tied, parts, offsets)
        moves: list[list[Move]] = [[] for _ in sources]
        for index, (wanted, cover) in enumerate(self._covers):
            target = Stored(wanted, parts[index], offsets[index])
            for held, tile in cover:
                moves[held.source] += self._move(held, tile, target).split(CHUNK_BYTES)
        # In the source's order, so that readers who want the same bytes ask for the same chunks.
        self.chunks = [list(_chunks(sorted(each))) for each in moves]

    def _select(self, found: list[tuple[int, Any]], wanted: Any, path: Path) -> Any:
        """The result below a path, from each source's node there."""
        found = [(source, node) for source, node in found if node is not DEAD]
        if not found:
            return DEAD
        first = found[0][1]
        self._check_agreement(path, [(source, _kind(node)) for source, node in found])
        if isinstance(first, _Held):
            return self._select_tensor([node for _, node in found], wanted, path)
        if not isinstance(first, dict | list | tuple):
            return first
        below = [(source, _children(node)) for source, node in found]
        if _kind(wanted) == _kind(first):
            wishes = _children(wanted)
        else:  # what does not fit is refused when it is written to `out`
            wishes = {key: _ALL for _, children in below for key in children}
        result = {}
        for key, wish in wishes.items():
            holders = [(source, children[key]) for source, children in below if key in children]
            if not holders:
                raise self._refusal((*path, key), "was not published")
            result[key] = self._select(holders, wish, (*path, key))
        return result if isinstance(first, dict) else type(first)(result.values())

    def _select_tensor(self, holders: list[_Held], wanted: Any, path: Path) -> _Made:
        first = holders[0]
        self._check_agreement(path, [(held.source, _describe(held)) for held in holders])
        tile = Tile.at([0] * len(first.global_shape), first.global_shape)
        if isinstance(wanted, _Wanted) and wanted.placement is not None:
            if wanted.placement.global_shape != first.global_shape:
                raise self._refusal(
                    path,
                    f"has global shape {wanted.placement.global_shape}, "
                    f"but {first.global_shape} was published",
                )
            tile = Tile.at(wanted.placement.offset, wanted.shape)
        identity = tile, *((held.source, held.tensor, held.tile) for held in holders)
        if isinstance(wanted, _Wanted):
            # Leaves of `out` that are tied are one tensor if any source says so too.
            aliases = [(wanted.identity, tile, held.source, held.tensor) for held in holders]
            for alias in aliases:
                if alias in self._numbers:
                    return _Made(self._numbers[alias])
            self._numbers |= dict.fromkeys(aliases, self._numbers.get(identity, len(self._specs)))
        if identity not in self._numbers:
            self._numbers[identity] = len(self._specs)
            self._add(holders, tile, path)
        return _Made(self._numbers[identity])

    def _add(self, holders: list[_Held], wanted: Tile, path: Path) -> None:
        first = holders[0]
        spec = spec_of(first.spec.framework, first.spec.dtype, wanted.shape)
        if spec.is_raw:
            size, cover = spec.nbytes, self._cover(holders, wanted, path)
        elif first.tile == wanted:
            size = self._encoded_size(first)
            cover = [(first, wanted)] if size else []
        else:
            raise self._refusal(path, "holds strings, which cannot be resharded")
        self._specs.append(spec)
        self._sizes.append(size)
        self._covers.append((wanted, cover))

    def _cover(self, holders: list[_Held], wanted: Tile, path: Path) -> list[tuple[_Held, Tile]]:
        """Tiles that make up the wanted one with no overlap."""
        cover, missing = [], [] if wanted.is_empty else [wanted]
        turn = holders[0].tensor % len(holders)  # so that replicas share the work
        for held in holders[turn:] + holders[:turn]:
            still_missing: list[Tile] = []
            for gap in missing:
                if (common := gap & held.tile).is_empty:
                    still_missing.append(gap)
                else:
                    cover.append((held, common))
                    still_missing += gap.without(common)
            missing = still_missing
        if missing:
            raise self._refusal(path, f"needs the block {missing[0]}, which no source holds")
        return cover

    def _move(self, held: _Held, tile: Tile, target: Stored) -> Move:
        manifest = self._sources[held.source].descriptor.parsed
        source = Stored(held.tile, manifest.parts[held.tensor], manifest.offsets[held.tensor])
        if held.spec.dtype is not None and held.spec.is_raw:
            return Move.of(tile, source, target, held.spec.dtype.itemsize)
        whole = Tile((), ())
        ends = source._replace(tile=whole), target._replace(tile=whole)
        return Move.of(whole, *ends, self._encoded_size(held))

    def _encoded_size(self, held: _Held) -> int:
        descriptor = self._sources[held.source].descriptor
        return descriptor.sizes[descriptor.parsed.parts[held.tensor]]

    def _refusal(self, path: Path, problem: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{format_path(self._root, path)} {problem}")

    def _check_agreement(self, path: Path, descriptions: list[tuple[int, str]]) -> None:
        """Raises unless every source has the same description of a node."""
        here, this = descriptions[0]
        for there, that in descriptions:
            if that != this:
                one, other = self._sources[here].source, self._sources[there].source
                raise self._refusal(path, f"is {this} at {one}, but {that} at {other}")


def _tree_of(source: int, published: Published) -> Any:
    try:
        manifest = published.descriptor.parsed
        scalars = published.descriptor.read_scalars(published.scalars)
    except ProtocolError as error:
        raise error.reworded(f"at {published.source}, {error}") from None

    def held(leaf: int, tensor: int) -> _Held:
        spec = manifest.specs[tensor]
        offset, whole = manifest.placements.get(leaf) or ((0,) * len(spec.shape), spec.shape)
        return _Held(source, tensor, spec, whole, Tile.at(offset, spec.shape))

    leaves = (held(*each) for each in enumerate(manifest.ties or range(len(manifest.specs))))
    return build(manifest.nodes, leaves, scalars)


def _wishes_of(out: Out) -> Any:
    tree, specs = out.leaves.tree, out.leaves.specs
    leaves = (
        _Wanted(spec.shape, out.placements.get(leaf), out.leaves.identity(leaf))
        for leaf, spec in enumerate(specs)
    )
    return build(tree.nodes, leaves, tree.scalars)


def _kind(node: Any) -> str:
    if isinstance(node, dict | list | tuple):
        return "a dict" if isinstance(node, dict) else "a list"
    return "a tensor" if isinstance(node, _Held) else "a scalar"


def _children(node: Any) -> dict[Any, Any]:
    return node if isinstance(node, dict) else dict(enumerate(node))


def _describe(held: _Held) -> str:
    if held.spec.dtype is None:
        return f"a {held.spec.framework}"
    return f"of dtype {held.spec.dtype} and global shape {held.global_shape}"


def _chunks(moves: list[Move]) -> Iterator[list[Move]]:
    chunk: list[Move] = []
    bytes_left = CHUNK_BYTES
    for move in moves:
        if move.source.nbytes > bytes_left or len(chunk) == MAX_CHUNK_BOXES:
            yield chunk
            chunk, bytes_left = [], CHUNK_BYTES
        chunk.append(move)
        bytes_left -= move.source.nbytes
    if chunk:
        yield chunk
