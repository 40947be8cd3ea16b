"""Copies in host memory: on the loop if small, else on threads. None outlasts its call."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tensorex.memory.fences import reading
from tensorex.memory.layouts import Layout
from tensorex.memory.regions import Region, Segment, batches, total_size
from tensorex.quantities import KIB, MIB
from tensorex.threads import COPY_THREADS, copiers

LOOP_COPY_BYTES = 2 * MIB  # the most that the loop copies in one go
TRIVIAL_BYTES = 64 * KIB  # not worth sharing out or timing
HELP_BYTES = 32 * MIB  # the loop's own thread helps with a copy of up to this size
MIN_JOB_BYTES = MIB
MAX_JOB_BYTES = 16 * MIB  # bounds how long a cancellation waits


async def in_batches(targets: Sequence[Region], move: Callable[[list[Segment]], None]) -> None:
    """Have `move` fill the targets, a bounded batch of segments at a time."""
    nbytes = total_size(targets)
    job_bytes = min(MAX_JOB_BYTES, max(MIN_JOB_BYTES, nbytes // (8 * COPY_THREADS)))
    work = batches(enumerate(target.nbytes for target in targets), job_bytes)
    if nbytes <= TRIVIAL_BYTES:
        for batch in work:
            move(batch)
    else:
        await copiers.share([partial(move, batch) for batch in work], help_out=nbytes <= HELP_BYTES)


async def copy_on_host(sources: Sequence[Region], targets: Sequence[Region]) -> None:
    def move(batch: list[Segment]) -> None:
        with reading(sources[0].fence):
            for index, at, size in batch:
                ctypes.memmove(targets[index].address + at, sources[index].address + at, size)

    await in_batches(targets, move)


async def rearrange_on_host(source: Layout, target: Layout) -> None:
    """Copy between tensors of one shape and any strides."""
    origin, destination = np.asarray(source), np.asarray(target)
    if source.nbytes <= LOOP_COPY_BYTES:
        np.copyto(destination, origin)
        return
    count = max(COPY_THREADS, source.nbytes // MAX_JOB_BYTES)
    axis = next((i for i, size in enumerate(source.shape) if size >= count), None)
    axis = int(np.argmax(source.shape)) if axis is None else axis
    slices = (np.array_split(array, count, axis) for array in (destination, origin))
    await copiers.share([partial(np.copyto, *pair) for pair in zip(*slices, strict=True)])
