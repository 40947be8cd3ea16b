"""GPT-2 by rows for the publishers and by columns for the readers. A vector has one axis to cut."""

from __future__ import annotations

import math

from cases import GAP, arena, carve, gpt2_shapes
from peer import Tensor

import tensorex as tx

PUBLISHERS, READERS = 2, 3
ROWS, COLUMNS = 0, -1
SHAPES = gpt2_shapes()


def span(size: int, index: int, parts: int) -> slice:
    return slice(size * index // parts, size * (index + 1) // parts)


class Part:
    """One process's block of every parameter: random, and cut from one pre-faulted arena."""

    def __init__(self, axis: int, index: int) -> None:
        parts = PUBLISHERS if axis == ROWS else READERS
        self.blocks = [[slice(0, size) for size in shape] for shape in SHAPES]
        for block, shape in zip(self.blocks, SHAPES, strict=True):
            block[axis] = span(shape[axis], index, parts)
        shapes = [[each.stop - each.start for each in block] for block in self.blocks]
        sizes = [4 * math.prod(shape) for shape in shapes]
        self.arena = arena(sum(sizes) + GAP * len(sizes))
        self.tensors = [
            flat.reshape(shape)
            for flat, shape in zip(carve(self.arena, sizes), shapes, strict=True)
        ]

    def shards(self) -> dict[str, tx.Shard]:
        return {
            f"parameter.{i}": tx.Shard(
                tensor, offset=[each.start for each in self.blocks[i]], global_shape=SHAPES[i]
            )
            for i, tensor in enumerate(self.tensors)
        }

    def overlaps(self, blocks: list[list[slice]]) -> list[Tensor]:
        """Views of what this part has in common with another's blocks."""
        return [
            tensor[tuple(map(_within, mine, theirs))]
            for tensor, mine, theirs in zip(self.tensors, self.blocks, blocks, strict=True)
        ]


def _within(mine: slice, theirs: slice) -> slice:
    return slice(max(0, theirs.start - mine.start), max(0, theirs.stop - mine.start))
