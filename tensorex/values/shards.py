"""Leaves that are one block of a larger tensor."""

from __future__ import annotations

import operator
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorex.errors import InvalidArgumentError
from tensorex.quoting import quoted
from tensorex.values.specs import check_shape
from tensorex.values.trees import Flat


class Placement(NamedTuple):
    offset: tuple[int, ...]
    global_shape: tuple[int, ...]

    def check(self, shape: tuple[int, ...]) -> None:
        """Raise unless a block of this shape can lie here."""
        if not len(shape) == len(self.offset) == len(self.global_shape) or not all(
            0 <= start <= limit - size for size, start, limit in zip(shape, *self, strict=True)
        ):
            raise InvalidArgumentError(
                f"a block of shape {quoted(shape)} at offset {quoted(self.offset)} "
                f"does not lie in shape {quoted(self.global_shape)}"
            )


class Shard:
    """The block at `offset` of a tensor of `global_shape`, for `publish` and `fetch`."""

    __slots__ = ("global_shape", "local", "offset")

    def __init__(self, local: Any, *, offset: Sequence[int], global_shape: Sequence[int]) -> None:
        try:
            shape, starts, whole = (
                tuple(map(operator.index, each)) for each in (local.shape, offset, global_shape)
            )
        except (AttributeError, TypeError):
            raise InvalidArgumentError(
                "a Shard takes a tensor, and an offset and a global_shape that are tuples of ints"
            ) from None
        check_shape(whole, 1)
        Placement(starts, whole).check(shape)
        self.local, self.offset, self.global_shape = local, starts, whole

    def __repr__(self) -> str:
        return f"Shard({self.local!r}, offset={self.offset}, global_shape={self.global_shape})"


def unwrap_shards(tree: Flat, root: str) -> dict[int, Placement]:
    """Put each shard's own tensor in its place, and say where those leaves lie in the whole."""
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    placements = {}
    for index, leaf in enumerate(tree.tensors):
        if isinstance(leaf, dtensor):
            try:
                leaf = _shard_of(leaf)
            except InvalidArgumentError as error:
                raise error.reworded(f"{tree.where(root, index)}: {error}") from None
        if isinstance(leaf, Shard):
            tree.tensors[index] = leaf.local
            placements[index] = Placement(leaf.offset, leaf.global_shape)
    return placements


def _shard_of(dtensor: Any) -> Shard:
    mesh, sizes = dtensor.device_mesh, list(dtensor.shape)
    offset, coordinate = [0] * len(sizes), mesh.get_coordinate()
    if coordinate is None:
        raise InvalidArgumentError("this rank is not in the DTensor's mesh: leave the leaf out")
    for axis, placement in enumerate(dtensor.placements):
        if type(placement).__name__ == "Shard":  # as torch.chunk splits
            dim = placement.dim
            step = -(-sizes[dim] // mesh.size(axis))
            start = min(step * coordinate[axis], sizes[dim])
            offset[dim], sizes[dim] = offset[dim] + start, min(step, sizes[dim] - start)
        elif not placement.is_replicate():
            raise InvalidArgumentError(
                f"a DTensor placed as {placement!r} is no block: redistribute it first"
            )
    local = dtensor.detach().to_local()
    local = local.wait() if hasattr(local, "wait") else local  # a collective may be filling it
    if list(local.shape) != sizes:
        raise InvalidArgumentError(
            f"the DTensor's local shape is {tuple(local.shape)}, but its placements give "
            f"{tuple(sizes)}: wrap its local tensor in a tensorex.Shard"
        )
    return Shard(local, offset=offset, global_shape=dtensor.shape)
