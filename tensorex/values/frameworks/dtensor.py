"""Works out which elements of a PyTorch `DTensor` this rank holds."""

from __future__ import annotations

import math
from itertools import accumulate
from operator import mul
from typing import Any

from tensorex.errors import InvalidArgumentError

Ranges = list[range]  # of the global indexes on one axis, in the local tensor's order


def local_ranges(dtensor: Any) -> list[Ranges]:
    mesh, placements = dtensor.device_mesh, dtensor.placements
    if (coordinate := mesh.get_coordinate()) is None:
        raise InvalidArgumentError("this rank is not in the DTensor's mesh: leave the leaf out")
    for placement in placements:
        if type(placement).__name__ not in ("Shard", "_StridedShard", "Replicate"):
            raise InvalidArgumentError(
                f"a DTensor placed as {placement!r} holds no part of the whole tensor: "
                "redistribute it first"
            )
    ranges = [[range(size)] for size in dtensor.shape]
    for mesh_dim, groups in _splits(dtensor):
        dim = placements[mesh_dim].dim
        # A strided shard takes its chunk of each of several groups.
        pieces = (_chunk(ranges[dim], groups, group) for group in range(groups))
        mine = (_chunk(piece, mesh.size(mesh_dim), coordinate[mesh_dim]) for piece in pieces)
        ranges[dim] = _joined([each for some in mine for each in some])
    return ranges


def _splits(dtensor: Any) -> list[tuple[int, int]]:
    """The mesh's dimensions in the order in which they split the tensor, each with its groups."""
    spec, placements = dtensor._spec, dtensor.placements
    factors = {
        mesh_dim: int(getattr(placement, "split_factor", 1))
        for mesh_dim, placement in enumerate(placements)
        if not placement.is_replicate()
    }
    if math.prod(factors.values()) == 1:
        order = [each for entry in getattr(spec, "shard_order", None) or () for each in entry[1]]
        return [(mesh_dim, 1) for mesh_dim in order or factors]
    if getattr(spec, "use_strided_shard_as_shard_order", True) and (
        order := _order_meant_by(factors, placements, dtensor.device_mesh)
    ):
        return [(mesh_dim, 1) for mesh_dim in order]
    return list(factors.items())


def _order_meant_by(factors: dict[int, int], placements: Any, mesh: Any) -> list[int]:
    """FSDP writes "after the mesh's later dimensions" as a split factor, which is their product.

    If shards are uneven, only that reading gives the rows that a rank really holds.
    """
    orders: dict[int, list[int]] = {}
    for mesh_dim in reversed(factors):
        order = orders.setdefault(placements[mesh_dim].dim, [])
        products = list(accumulate(map(mesh.size, order), mul, initial=1))
        if factors[mesh_dim] not in products:
            return []
        order.insert(products.index(factors[mesh_dim]), mesh_dim)
    return [mesh_dim for order in orders.values() for mesh_dim in order]


def _chunk(ranges: Ranges, count: int, index: int) -> Ranges:
    """As `torch.chunk` splits, with empty chunks at the end if need be."""
    step = -(-sum(map(len, ranges)) // count)
    start, end, chunk = step * index, step * (index + 1), []
    for each in ranges:
        chunk.append(each[max(start, 0) : max(end, 0)])
        start, end = start - len(each), end - len(each)
    return chunk


def _joined(ranges: Ranges) -> Ranges:
    joined: Ranges = []
    for each in filter(None, ranges):
        if joined and joined[-1].stop == each.start:
            each = range(joined.pop().start, each.stop)
        joined.append(each)
    return joined
