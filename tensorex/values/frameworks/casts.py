"""Casts tensors straight into their snapshot, each as its own framework would."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorex.dtypes import DType, dtype_name, is_extended, parse_dtype
from tensorex.errors import InvalidArgumentError, ResourceExhaustedError
from tensorex.memory.allocator import Allocator
from tensorex.memory.copies import MAX_JOB_BYTES
from tensorex.memory.gpu.driver import cuda, load, own_stream
from tensorex.memory.layouts import Layout, Selection
from tensorex.memory.ready_events import wait_until_ready
from tensorex.memory.regions import Region
from tensorex.threads import copiers, waiters
from tensorex.values.frameworks import FRAMEWORKS, framework_of
from tensorex.values.specs import Spec, spec_of


def _is_floating(dtype: DType) -> bool:
    return dtype.kind == "f" or is_extended(dtype)


def parse_cast(dtype: Any) -> DType:
    if not _is_floating(parsed := parse_dtype(dtype)):
        raise InvalidArgumentError(
            f"`dtype` must be a floating-point dtype of 8 bits or more, not {dtype_name(parsed)}"
        )
    return parsed


def is_cast(spec: Spec, dtype: DType) -> bool:
    """A float of 8 bits means little without its scale, so it is left alone."""
    own = spec.dtype
    return own is not None and own != dtype and own.itemsize >= 2 and _is_floating(own)


class Cast:
    def __init__(self, tensor: Any, spec: Spec, source: Layout, dtype: DType) -> None:
        self._framework = framework_of(tensor) or FRAMEWORKS["numpy"]
        self._framework.check(dtype)
        if source.gpu is not None and not FRAMEWORKS[self._framework.name].owns(tensor):
            raise InvalidArgumentError(f"a {type(tensor).__name__} on a GPU cannot be cast")
        self._tensor, self.source, self.dtype = tensor, source, dtype
        self.spec = spec_of(spec.framework, dtype, spec.shape)

    def jobs_on_host(self, target: Region) -> Iterator[Callable[[], None]]:
        if self.source.selection is not None:
            yield from self._jobs_for_blocks(self.source.selection, target)
        elif target.nbytes:
            origin = np.asarray(self.source).view(self.source.dtype)
            destination: NDArray[Any] = np.asarray(target).view(self.dtype).reshape(origin.shape)
            if self.source.strides is None:
                origin, destination = origin.reshape(-1), destination.reshape(-1)
            for pair in _slices(origin, destination):
                yield partial(self._framework.cast_on_host, *pair)

    def _jobs_for_blocks(
        self, selection: Selection, target: Region
    ) -> Iterator[Callable[[], None]]:
        dim, indices = selection.dim, selection.indices
        whole = np.asarray(self.source.selected_from()).view(self.source.dtype).swapaxes(0, dim)
        packed = np.asarray(target).view(self.dtype).reshape(self.spec.shape).swapaxes(0, dim)
        count = max(1, MAX_JOB_BYTES * len(packed) // self.source.nbytes)

        def job(some: slice) -> None:
            self._framework.cast_on_host(whole[indices[some]], packed[some])

        for first in range(0, len(packed), count):
            yield partial(job, slice(first, first + count))

    def write_on_host(self, target: Region) -> None:
        for job in self.jobs_on_host(target):
            job()

    async def write_on_gpu(self, target: Region, allocator: Allocator) -> None:
        """Through a tensor of the framework's, which lasts only until it has been copied."""
        if not target.nbytes:  # empty `Blocks` have no selection, so all would be cast
            return
        await load()
        await wait_until_ready([self.source])
        cast = await waiters.run(self._cast_on_gpu)
        await allocator.rearrange(cast, cast.packed_in(target))

    def _cast_on_gpu(self) -> Layout:
        assert self.source.gpu is not None
        with self._framework.on_stream(self.source.gpu):
            try:
                tensor = self._tensor
                if (selection := self.source.selection) is not None:
                    indices = selection.indices.copy()  # PyTorch warns of a read-only array
                    tensor = tensor[(*[slice(None)] * selection.dim, indices)]
                cast = self._framework.describe(self._framework.cast_on_gpu(tensor, self.dtype))
            except (MemoryError, RuntimeError) as error:
                raise ResourceExhaustedError(f"a cast on the GPU failed: {error}") from error
            self._framework.mark([cast], {})
        if cast.ready is not None:  # the kernel must not read the tensor after the call has ended
            with own_stream(self.source.gpu) as stream:
                cuda().wait(self.source.gpu, stream, cast.ready.handle)
        if cast.shape != self.spec.shape:
            raise InvalidArgumentError("a tensor changed its shape while it was being published")
        return cast


def _slices(source: NDArray[Any], target: NDArray[Any]) -> Iterator[tuple[Any, Any]]:
    """Short enough for a cancellation to wait for."""
    rows = MAX_JOB_BYTES * len(source) // source.nbytes
    if not rows:
        for row in zip(source, target, strict=True):
            yield from _slices(*row)
        return
    for first in range(0, len(source), rows):
        yield source[first : first + rows], target[first : first + rows]


async def cast_all(casts: Iterable[tuple[Cast, Region]], allocator: Allocator) -> None:
    jobs: list[Callable[[], None]] = []
    for cast, target in casts:
        if cast.source.gpu is not None:
            await cast.write_on_gpu(target, allocator)
        elif cast.source.nbytes > MAX_JOB_BYTES:
            jobs += cast.jobs_on_host(target)
        else:
            jobs.append(partial(cast.write_on_host, target))
    await copiers.share(jobs)
