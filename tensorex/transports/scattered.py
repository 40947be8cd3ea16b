"""What transports do with scattered regions: say which they move in place, and where those lie."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import TypeAlias

import numpy as np

from tensorex.errors import NeedsStagingError, TransportError
from tensorex.memory.extents import MAX_EXTENTS, Extents
from tensorex.memory.layouts import address_of
from tensorex.memory.regions import (
    Region,
    ScatteredRegion,
    count_scattered,
    patterns_of,
    total_size,
)
from tensorex.transports.base import ControlChannel
from tensorex.v1.cuda_ipc_pb2 import CudaIpcOptions
from tensorex.v1.transport_pb2 import CmaOptions, ShmOptions

_FEW_EXTENTS = 8  # cost less than the round trips of staging, however short they are
_ROW = np.dtype(("<i8", 2))
_ADDRESSES = 1 << 61  # so that an origin, an offset and a size add up without overflow
_MappedOffer: TypeAlias = ShmOptions | CudaIpcOptions  # of allocations that the reader maps
_Offer: TypeAlias = _MappedOffer | CmaOptions


def require_contiguous(regions: Sequence[Region]) -> None:
    if any(region.is_scattered for region in regions):
        raise NeedsStagingError("this transport reaches contiguous memory only")


def require_long_extents(regions: Sequence[Region], least_bytes: int) -> None:
    """Extents that are shorter on average are quicker to copy through a staging buffer."""
    count = count_scattered(regions)
    if count > _FEW_EXTENTS and count > min(MAX_EXTENTS, total_size(regions) // least_bytes):
        raise NeedsStagingError("the memory is in too many extents")


def iovecs(extents: Extents) -> tuple[int, int]:
    """For a system call: the address of their array, which lasts as they do, and its length."""
    return address_of(extents.table), len(extents.table)


def offer_patterns(
    offer: _Offer,
    regions: Sequence[Region],
    control: ControlChannel,
    least_bytes: int,
    bases: Iterable[int] = repeat(0),
) -> bool:
    """Say where regions lie, counted from their `bases`, unless all of them are contiguous."""
    if not any(region.is_scattered for region in regions):
        return False
    if control.is_first_release:
        require_contiguous(regions)
    require_long_extents(regions, least_bytes)
    bases = iter(bases)
    for extents, origins in patterns_of(regions):
        least = int(extents.addresses.min())  # which a reversed tensor has before its origin
        offer.patterns.add(
            extents=(extents.table - (least, 0)).astype(_ROW.base, copy=False).tobytes(),
            origins=[origin + least - next(bases) for origin in origins],
        )
    return True


def offered_patterns(offer: _Offer, sizes: Sequence[int]) -> list[tuple[Extents, list[int]]]:
    """Raises TransportError unless they are sound, and hold segments of these sizes."""
    patterns, offered = [], list[int]()
    for pattern in offer.patterns:
        data, origins = pattern.extents, pattern.origins[:]
        if not (data and origins) or len(data) % _ROW.itemsize:
            raise TransportError("an offer's extents are malformed")
        extents = Extents(np.frombuffer(data, _ROW))
        greatest = max(int(extents.table.view(np.uint64).max()), *origins)
        if greatest >= _ADDRESSES or not extents.sizes.all() or extents.ends.min() < 0:
            raise TransportError("an offer names an extent that cannot be")
        patterns.append((extents, origins))
        offered += [extents.nbytes] * len(origins)
    if offered != list(sizes):
        raise TransportError("the offer does not hold the bytes that were asked for")
    return patterns


def describe_pieces(
    offer: _MappedOffer,
    regions: Sequence[Region],
    bases: Sequence[int],
    control: ControlChannel,
    least_bytes: int,
) -> None:
    """Say where each region lies in its allocation, which begins at its base."""
    if not offer_patterns(offer, regions, control, least_bytes, bases):
        pairs = zip(regions, bases, strict=True)
        offer.piece_offsets.extend(region.address - base for region, base in pairs)


def pieces_in(wholes: Sequence[Region], offer: _MappedOffer, sizes: Sequence[int]) -> list[Region]:
    """The regions of an offer, given the allocation of each as this process has mapped it."""
    if not offer.patterns:
        places = zip(wholes, offer.piece_offsets, sizes, strict=True)
        return [whole.slice(offset, size) for whole, offset, size in places]
    if len(wholes) != len(sizes):
        raise TransportError("the offer does not name an allocation for each segment")
    regions: list[Region] = []
    for extents, origins in offered_patterns(offer, sizes):
        reach, pattern = (
            int((extents.addresses + extents.sizes).max()),
            (extents, 0, extents.nbytes),
        )
        for origin in origins:
            if origin + reach > (whole := wholes[len(regions)]).nbytes:
                raise TransportError("an offered extent lies outside its allocation")
            regions.append(ScatteredRegion(whole, whole.bounds(), whole.address + origin, pattern))
    return regions
