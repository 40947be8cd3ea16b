"""Finds where a tree's tensors lie, and ties them to the caller's CUDA streams."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Hashable
from itertools import repeat
from operator import attrgetter
from typing import Any

import numpy as np

from tensorex.dtypes import is_string
from tensorex.errors import FailedPreconditionError, InvalidArgumentError
from tensorex.memory.allocator import SMALL_LEAF_BYTES
from tensorex.memory.layouts import Layout, ObjectOwner, Selection, address_of
from tensorex.memory.regions import Owner, Region
from tensorex.memory.slabs import block_at
from tensorex.threads import pace
from tensorex.values.classes.adapters import blame
from tensorex.values.flattening import Flat
from tensorex.values.frameworks import framework_of
from tensorex.values.frameworks.base import Framework
from tensorex.values.specs import Spec, spec_of
from tensorex.values.wrappers.blocks import check_range

LEAVES_PER_TURN = 256  # to work on before the loop serves others
FEW_BLOCKS = 8  # more are a cache's layers, of which an engine asks for many at once
NO_TENSOR = spec_of("", None, ())


class Leaves:
    """Columns with a row for each leaf.

    A leaf that is small, contiguous, on the host and ready goes in a bundle, and needs only an
    address. It has no `Layout`, since ten thousand of those would set off the garbage collector.
    """

    def __init__(self, tree: Flat, *, writing: bool) -> None:
        """A large tree is left to `complete`, unless only this thread knows its streams."""
        self.tree, self._writing = tree, writing
        self.specs: list[Spec] = []
        self.addresses: list[int] = []
        self.layouts: dict[int, Layout] = {}  # of the tensors that are not bundled
        self._owners: list[object] = []
        leaves = tree.tensors
        is_quick = len(leaves) <= LEAVES_PER_TURN and len(tree.selections) <= FEW_BLOCKS
        if is_quick or _use_streams(leaves):
            self._describe(len(leaves))

    @property
    def is_complete(self) -> bool:
        return len(self.specs) == len(self.tree.tensors)

    def complete_now(self) -> None:
        self._describe(len(self.tree.tensors))

    async def complete(self) -> None:
        while not self.is_complete:
            await (asyncio.sleep(0) if self.specs else pace())
            self._describe(LEAVES_PER_TURN)

    def layout(self, index: int) -> Layout:
        spec, owner = self.specs[index], ObjectOwner(self)
        assert spec.dtype is not None
        found = self.layouts.get(index)
        return found or Layout(self.addresses[index], spec.dtype, spec.shape, None, owner)

    def identity(self, index: int) -> Hashable:
        """Equal for tied leaves: those that show the same memory in the same way."""
        spec, layout = self.specs[index], self.layouts.get(index)
        if not spec.nbytes:  # it has no address to tell it apart
            return id(self.tree.tensors[index])
        place = (None,) * 3 if layout is None else (layout.gpu, layout.strides, layout.selection)
        return spec.framework, spec.fit, self.addresses[index], place

    def where(self, index: int) -> str:
        return self.tree.where(index)

    def _describe(self, count: int) -> None:
        first, specs, addresses = len(self.specs), self.specs, self.addresses
        leaves = self.tree.tensors[first : first + count]
        selections = self.tree.selections
        if not selections and self._describe_small_arrays(leaves):
            return
        marked: dict[Framework, dict[int, Layout]] = defaultdict(dict)
        kind: type | None = None
        for index, leaf in enumerate(leaves, first):
            if type(leaf) is not kind:
                kind, framework = type(leaf), framework_of(leaf)
                uses_streams = framework is not None and framework.uses_streams()
            if framework is None:
                specs.append(NO_TENSOR)
                addresses.append(0)
                continue
            try:
                layout, problem = framework.describe(leaf), ""
                if self._writing and not (layout.writable and layout.strides is None):
                    problem = _why_not_writable(layout)
                if index in selections:
                    problem = problem or _select(layout, selections[index], self._writing)
                spec = spec_of(framework.name, layout.dtype, layout.shape)
            except (InvalidArgumentError, FailedPreconditionError) as error:
                raise error.reworded(f"{self.where(index)}: {error}") from None
            except Exception:
                with blame(
                    self.where(index), (), f"cannot read the memory of a {type(leaf).__name__}"
                ):
                    raise
            if problem:
                raise InvalidArgumentError(f"{self.where(index)} {problem}")
            specs.append(spec)
            addresses.append(layout.address)
            if uses_streams:
                marked[framework][index] = layout
            else:
                self._keep(index, layout)
        for framework, layouts in marked.items():
            if self._writing:
                framework.follow_readers(list(layouts.values()))
            framework.mark(list(layouts.values()), {})
            for index, layout in layouts.items():
                self._keep(index, layout)

    def _describe_small_arrays(self, leaves: list[Any]) -> bool:
        """Describe a column at a time, three times as fast, if all are small NumPy arrays."""
        usable = attrgetter("flags.carray" if self._writing else "flags.c_contiguous")
        if set(map(type, leaves)) != {np.ndarray} or not all(map(usable, leaves)):
            return False
        dtypes, shapes = map(attrgetter("dtype"), leaves), map(attrgetter("shape"), leaves)
        try:
            specs = list(map(spec_of, repeat("numpy"), dtypes, shapes))
        except InvalidArgumentError:
            return False
        if not all(spec.is_raw and spec.nbytes < SMALL_LEAF_BYTES for spec in set(specs)):
            return False
        self.specs += specs
        self.addresses += map(address_of, leaves)
        return True

    def _keep(self, index: int, layout: Layout) -> None:
        spec = self.specs[index]
        if _is_bundled(spec, layout):
            self._owners.append(layout.owner)
            return
        if layout.gpu is None and layout.has_region:
            start, end = layout.bounds()
            layout.owner = block_at(start, end - start) or layout.owner
        self.layouts[index] = layout


def _why_not_writable(layout: Layout) -> str:
    if not layout.writable:
        return "is read-only"
    return "has elements that share memory, as a broadcast does" if layout.overlaps_itself() else ""


def _select(layout: Layout, selection: Selection, writing: bool) -> str:
    """Returns what is wrong with it, if anything."""
    check_range(selection, layout.shape)
    if is_string(layout.dtype):
        return "holds strings, which travel encoded: index them instead of using Blocks"
    if writing and selection.repeated is not None:
        return f"has index {selection.repeated} twice"
    selection.apply(layout)
    return ""


def locate(tensor: Any, writing: bool) -> tuple[Spec, int] | None:
    """The spec and address of a contiguous host tensor that is ready, or else None.

    Most small values are made of these alone, and need no `Leaves`.
    """
    framework = framework_of(tensor)
    try:
        found = framework and framework.locate(tensor, writing)
    except InvalidArgumentError:
        return None
    return found if found and found[0].is_raw else None


def owner_of(tensor: Any) -> Owner:
    framework = framework_of(tensor)
    assert framework is not None
    return framework.owner(tensor)


def host_region(address: int, nbytes: int, owner: Owner) -> Region:
    """With its block as its owner if it is pool memory, which can then be shared."""
    return Region(address, nbytes, block_at(address, nbytes) or owner)


def _is_bundled(spec: Spec, layout: Layout) -> bool:
    return (
        spec.nbytes < SMALL_LEAF_BYTES
        and layout.strides is None
        and layout.gpu is None
        and layout.ready is None
        and spec.is_raw
    )


def _use_streams(leaves: list[Any]) -> bool:
    samples = dict(zip(map(type, leaves), leaves, strict=True)).values()
    return any(each is not None and each.uses_streams() for each in map(framework_of, samples))
