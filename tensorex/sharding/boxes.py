"""Boxes (strided views of a part's bytes), and the chunks in which a published value is read."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from tensorex.errors import ProtocolError
from tensorex.limits import MAX_CHUNK_BOXES, MAX_CHUNK_BYTES, MAX_RANK, MAX_VALUE_BYTES
from tensorex.memory.allocator import Allocator
from tensorex.memory.layouts import Layout, strides_unless_packed
from tensorex.memory.regions import Region, carve
from tensorex.quantities import KIB, MIB, format_size
from tensorex.threads import copiers
from tensorex.v1 import worker_pb2 as pb

SMALL_BOX_BYTES = 32 * KIB
_MAX_ENCODED_BYTES = MIB  # the most boxes of the highest rank take a third of this
_BYTE = np.dtype(np.uint8)


class Box(NamedTuple):
    """An array of bytes within one part."""

    part: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape)

    def within(self, regions: Sequence[Region]) -> Layout:
        steps = zip(self.shape, self.strides, strict=True)
        end = self.offset + sum((size - 1) * stride for size, stride in steps) + 1
        if not self.nbytes or self.part >= len(regions) or end > regions[self.part].nbytes:
            raise ProtocolError("a read lies outside the published value")
        region, strides = regions[self.part], strides_unless_packed(self.shape, self.strides, 1)
        address = region.address + self.offset
        return Layout(
            address, _BYTE, self.shape, strides, region.owner, region.gpu, ready=region.ready
        )


def encode_boxes(boxes: Iterable[Box]) -> bytes:
    return pb.Boxes(boxes=[box._asdict() for box in boxes]).SerializeToString()


def decode_boxes(data: bytes) -> list[Box]:
    """Raises ProtocolError unless they make one chunk. `Box.within` checks where they lie."""
    if len(data) > _MAX_ENCODED_BYTES:
        raise ProtocolError(
            f"a read's boxes are over the limit of {format_size(_MAX_ENCODED_BYTES)}"
        )
    try:
        said = pb.Boxes.FromString(data).boxes
    except DecodeError as error:
        raise ProtocolError(f"a read's boxes are malformed: {error}") from None
    if len(said) > MAX_CHUNK_BOXES:
        raise ProtocolError(f"a read is over the limit of {MAX_CHUNK_BOXES} boxes")
    boxes = [Box(box.part, box.offset, (*box.shape,), (*box.strides,)) for box in said]
    for _, _, shape, strides in boxes:
        if not 0 < len(shape) == len(strides) <= MAX_RANK:
            raise ProtocolError(f"a box must have 1 to {MAX_RANK} axes, and a stride for each")
        if 0 in shape or 0 in strides or max(strides) > MAX_VALUE_BYTES:
            raise ProtocolError("a box has an empty axis, or a stride that no value has")
    if sum(box.nbytes for box in boxes) > MAX_CHUNK_BYTES:
        raise ProtocolError(f"a read is over the limit of {format_size(MAX_CHUNK_BYTES)}")
    return boxes


def chunk_sizes(sizes: Sequence[int]) -> list[int]:
    """A chunk has a part for each large box, and then one for all the small ones, back to back."""
    small = sum(size for size in sizes if size < SMALL_BOX_BYTES)
    return [size for size in sizes if size >= SMALL_BOX_BYTES] + [small] * bool(small)


class Chunk:
    """The parts that carry some boxes. A box that is small or strided travels as a packed copy."""

    def __init__(self, regions: list[Region], copies: list[tuple[Layout, Layout]]) -> None:
        self.regions, self._copies = regions, copies

    @staticmethod
    async def of(boxes: Sequence[Layout], allocator: Allocator) -> Chunk:
        large = [box for box in boxes if box.nbytes >= SMALL_BOX_BYTES]
        small = [box for box in boxes if box.nbytes < SMALL_BOX_BYTES]
        gapped = [box for box in large if box.strides is not None]
        rest = chunk_sizes([box.nbytes for box in small])
        fresh = await allocator.allocate(
            [*(box.nbytes for box in gapped), *rest],
            [*(box.gpu for box in gapped), *[None] * len(rest)],
            bulk=bool(large),
        )
        places = dict(zip(gapped, fresh, strict=False))
        regions = [places.get(box) or box.region() for box in large] + fresh[len(gapped) :]
        if small:
            places |= zip(small, carve(fresh[-1], (box.nbytes for box in small)), strict=True)
        return Chunk(regions, [(box, box.packed_in(region)) for box, region in places.items()])

    async def pack(self, allocator: Allocator) -> None:
        await _copy_all(self._copies, allocator)

    async def unpack(self, allocator: Allocator) -> None:
        await _copy_all([(packed, box) for box, packed in self._copies], allocator)


async def _copy_all(pairs: list[tuple[Layout, Layout]], allocator: Allocator) -> None:
    packed = [(a, b) for a, b in pairs if a.strides is None and b.strides is None]
    await allocator.copy([a.region() for a, _ in packed], [b.region() for _, b in packed])
    jobs = []
    for source, target in pairs:
        if source.strides is None and target.strides is None:
            continue
        if source.gpu is None and target.gpu is None:
            jobs.append(partial(np.copyto, np.asarray(target), np.asarray(source)))
        else:
            await allocator.rearrange(source, target)
    await copiers.share(jobs)
