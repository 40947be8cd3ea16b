"""The free list agrees with a plain map of which bytes are free."""

from itertools import groupby

from hypothesis import given
from hypothesis import strategies as st

from tensorex.memory.free_list import FreeList

SIZE = 64


def runs(is_free):
    groups = [list(offsets) for free, offsets in groupby(range(SIZE), is_free.__getitem__) if free]
    return [(offsets[0], len(offsets)) for offsets in groups]


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 12)), max_size=60))
def test_allocations_and_frees_in_any_order(steps):
    free, is_free, taken, touched = FreeList(), [True] * SIZE, [], 0
    free.add(0, SIZE)
    for allocates, number in steps:
        if allocates:
            fits = [run for run in runs(is_free) if run[1] >= number]
            extent = free.best_fit(number)
            assert extent == min(fits, key=lambda run: run[1], default=None)
            if extent:
                free.cut(extent, number)
                taken.append((extent.offset, number))
                is_free[extent.offset : extent.offset + number] = [False] * number
                touched = max(touched, extent.offset + number)
        elif taken:
            offset, size = taken.pop(number % len(taken))
            free.add(offset, size)
            is_free[offset : offset + size] = [True] * size
        assert free.nbytes == sum(is_free)
        gaps = [min(size, touched - offset) for offset, size in runs(is_free)]
        assert free.largest_below(touched) == max(gaps, default=0)
    assert sorted(free.drain()) == runs(is_free)
