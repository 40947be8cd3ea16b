"""Memory with guard bytes around every region, which show a copy that leaves one."""

import math

import numpy as np

from tensorex.memory.allocator import Allocator
from tensorex.memory.layouts import region_of

GUARD, WIDTH = 0xA5, 256


class GuardedSpace(Allocator):
    def __init__(self):
        super().__init__(0)
        self.buffers, self.has_allocated = [], False

    def array(self, shape, dtype="u1"):
        """It starts full of guard bytes too, so that what was never filled shows."""
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        self.buffers.append(np.full(nbytes + 2 * WIDTH, GUARD, np.uint8))
        return np.ndarray(shape, dtype, self.buffers[-1], WIDTH)

    def regions_with(self, content, sizes):
        regions, start = [region_of(self.array([size])) for size in sizes], 0
        for region in regions:
            region.view()[:] = content[start : start + region.nbytes]
            start += region.nbytes
        return regions

    async def allocate(self, sizes, gpus=None, *, bulk=False):
        self.has_allocated = True
        return [region_of(self.array([size])) for size in sizes]

    def like(self, tree):
        """An `out` for a value."""
        if isinstance(tree, np.ndarray):
            return tree.copy() if tree.dtype.kind == "T" else self.array(tree.shape, tree.dtype)
        if isinstance(tree, dict):
            return {key: self.like(child) for key, child in tree.items()}
        return type(tree)(map(self.like, tree)) if isinstance(tree, list | tuple) else tree

    def assert_intact(self):
        for buffer in self.buffers:
            assert bytes(buffer[:WIDTH]) == bytes(buffer[-WIDTH:]) == bytes([GUARD]) * WIDTH
