"""An offer with damaged extents is refused with a TransportError, or is read within bounds."""

import os
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
from google.protobuf.any_pb2 import Any as Packed
from hypothesis import given

from tensorex.errors import TransportError
from tensorex.memory.copies import copy_on_host
from tensorex.memory.extents import Extents
from tensorex.memory.layouts import region_of
from tensorex.memory.regions import ScatteredRegion
from tensorex.transports.cma import CmaManager
from tensorex.transports.scattered import describe_pieces, pieces_in
from tensorex.v1.transport_pb2 import ShmOptions
from tests.fuzz.descriptors import damage_bytes, ramp
from tests.fuzz.effort import SCALE, cases, seeds
from tests.fuzz.guards import GUARD, GuardedSpace

MUTANTS = 25
PAGES = 8  # of an allocation
CONTROL = SimpleNamespace(is_first_release=False)
pytestmark = [pytest.mark.anyio, pytest.mark.timeout(60 * SCALE)]


class Caches:
    """Two guarded allocations, and a region of some pages in each."""

    def __init__(self, dice, page_bytes, counts):
        self.space, self.wholes, self.regions, self._pages = GuardedSpace(), [], [], []
        for count in counts:
            array, ids = self.space.array((PAGES, page_bytes)), dice.sample(range(PAGES), count)
            self._pages.append((array, ids))
            self.wholes.append(whole := region_of(array))
            extents = Extents.of([each * page_bytes for each in ids], page_bytes)
            pattern = extents, 0, extents.nbytes
            self.regions.append(ScatteredRegion(whole, whole.bounds(), whole.address, pattern))

    def fill(self):
        for array, _ in self._pages:
            array[:] = ramp(array.shape)

    def content(self):
        return b"".join(array[ids].tobytes() for array, ids in self._pages)

    def assert_intact(self):
        self.space.assert_intact()
        assert all((np.delete(array, ids, 0) == GUARD).all() for array, ids in self._pages)


def layout(dice):
    return dice.choice([1, 24, 1000, 40_000]), [dice.randint(1, 4), dice.randint(1, 4)]


def damage_extents(data, dice):
    """Most keep the sum of the sizes, or the check of that would refuse nearly all."""
    table = np.frombuffer(data, "<i8").reshape(-1, 2).copy()
    row, other = dice.randrange(len(table)), dice.randrange(len(table))
    size = int(table[row, 1])
    change = dice.choice([1, size, size - 1, PAGES * size, 2**32, 2**62 - size, 2**62, 2**63 - 1])
    change *= dice.choice([1, -1])
    match dice.randrange(7):
        case 0:
            return damage_bytes(data, dice) or b"\0"
        case 1 | 2:
            table[row, :1] += change
        case 3:
            table[row, 1:] += change
            table[other, 1:] -= change
        case 4:
            table[[row, other]] = table[[other, row]]
        case 5:  # their sizes add up to 0, or wrap round to it
            table = np.insert(table, row, [[table[row, 0], dice.choice([0, 2**62])]] * 4, 0)
        case 6:
            table = np.delete(table, row, 0) if row else table.repeat(2, 0)
    return table.tobytes()


def damaged(sound, dice):
    (offer := type(sound)()).CopyFrom(sound)
    pattern = dice.choice(offer.patterns)
    match dice.randrange(6):
        case 0:
            change = dice.choice([1, -1, 40_000, -40_000, 2**61, 2**63])
            pattern.origins[0] = (pattern.origins[0] + change) % 2**64
        case 1:
            pattern.origins[:] = pattern.origins[:] * dice.choice([0, 2])
        case _:
            pattern.extents = damage_extents(pattern.extents, dice)
    return offer


@cases(40)
@given(seeds)
async def test_damaged_extents_in_shared_memory(dice):
    source, offer = Caches(dice, *(shape := layout(dice))), ShmOptions()
    source.fill()
    describe_pieces(offer, source.regions, [each.address for each in source.wholes], CONTROL, 1)
    sound, sizes = offer, [each.nbytes for each in source.regions]
    for data in (sound, *(damaged(sound, dice) for _ in range(MUTANTS))):
        target = Caches(dice, *shape)
        try:
            pieces = pieces_in(source.wholes, data, sizes)
        except TransportError:
            assert data is not sound
            continue
        for piece, whole, size in zip(pieces, source.wholes, sizes, strict=True):
            (low, high), extents = whole.bounds(), piece.extents()
            assert extents.nbytes == size
            assert all(low <= at < at + n <= high for at, n in extents.table.tolist())
        await copy_on_host(pieces, target.regions)
        assert GUARD not in target.content()
        assert data is not sound or target.content() == source.content()
        target.assert_intact()


@cases(40)
@given(seeds)
async def test_damaged_extents_of_another_process(dice):
    """This process stands for the holder, which may name any of its own memory."""
    source, manager = Caches(dice, *(shape := layout(dice))), CmaManager(CONTROL)
    source.fill()
    manager._pid = os.getpid()

    async def read(offer):
        target, options = Caches(dice, *shape), Packed()
        options.Pack(offer)
        try:
            await manager.tensor_from_transport_options(options, target.regions)
        finally:
            target.assert_intact()
        return target.content()

    sound = manager.offer(source.regions)[0]
    assert await read(sound) == source.content()
    for _ in range(MUTANTS):
        with suppress(TransportError):
            await read(damaged(sound, dice))
