"""A value on its way out: from the caller's tree to a manifest and runs of bytes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensorex.dtypes import dtype_name, is_string
from tensorex.errors import InvalidArgumentError
from tensorex.frameworks import FRAMEWORKS, framework_of
from tensorex.frameworks.base import Framework
from tensorex.memory.gpu import driver
from tensorex.memory.layouts import Layout
from tensorex.memory.markers import wait_until_ready
from tensorex.memory.regions import Region
from tensorex.memory.slabs import block_at
from tensorex.memory.space import Space
from tensorex.quantities import MIB, format_size
from tensorex.strings import encode_strings, encode_text
from tensorex.trees import encode_tree
from tensorex.v1.tensor_pb2 import Manifest

MAX_MANIFEST_BYTES = 64 * MIB


@dataclass(frozen=True, slots=True)
class Payload:
    """A value as workers hold it and pass it on."""

    manifest: bytes
    regions: list[Region] = field(default_factory=list)
    exclusive: bool = False  # nobody else wants the memory, so a receiver may keep it


EXPIRED = Payload(Manifest(expired=True).SerializeToString())


class Survey:
    """Describes the tensors of one tree, then ties them to the caller's CUDA streams."""

    def __init__(self) -> None:
        self._layouts: dict[Framework, list[Layout]] = defaultdict(list)

    def describe(self, tensor: Any) -> tuple[Framework, Layout] | None:
        """A tensor's framework and layout, or None for anything else."""
        framework = framework_of(tensor)
        if framework is None:
            return None
        self._layouts[framework].append(layout := framework.describe(tensor))
        return framework, layout

    def finish(self, *, writing: bool = False) -> None:
        for framework, layouts in self._layouts.items():
            if writing:
                framework.follow_readers(layouts)
            framework.mark(layouts)
            for layout in layouts:
                if layout.gpu is None and layout.strides is None:
                    layout.keeper = block_at(layout.address, layout.nbytes) or layout.keeper


class Outgoing:
    """The caller's value, checked and taken apart at the call. Tensors are not yet copied."""

    def __init__(self, value: Any) -> None:
        self.layouts: list[Layout] = []
        self._manifest = Manifest()
        self._tied: dict[Hashable, int] = {}
        self._survey = Survey()
        encode_tree(value, self._manifest.nodes.add, self._add_part)
        self._survey.finish()
        self.manifest = self._manifest.SerializeToString()
        if len(self.manifest) > MAX_MANIFEST_BYTES:
            raise InvalidArgumentError(
                f"the tree's keys and scalars take over {format_size(MAX_MANIFEST_BYTES)}: "
                "put long lists of numbers in arrays"
            )

    def _add_part(self, leaf: Any) -> int:
        if isinstance(leaf, str):
            return self._add(_bytes_layout(encode_text(leaf)), "str", "", ())
        if isinstance(leaf, bytes):
            return self._add(_bytes_layout(leaf), "bytes", "", ())
        described = self._survey.describe(leaf)
        if described is None:
            raise InvalidArgumentError(
                f"a {type(leaf).__name__} cannot be sent: leaves are tensors, None, bool, int, "
                "float, str, bytes or DEAD"
            )
        framework, layout = described
        dtype, shape = dtype_name(layout.dtype), layout.shape
        # Empty tensors have no address to tell them apart.
        identity = (framework, layout.identity() if layout.nbytes else id(leaf))
        if identity not in self._tied:
            content = _bytes_layout(encode_strings(leaf)) if is_string(layout.dtype) else layout
            self._tied[identity] = self._add(content, framework.name, dtype, shape)
        return self._tied[identity]

    def _add(self, layout: Layout, framework: str, dtype: str, shape: tuple[int, ...]) -> int:
        self._manifest.parts.add(dtype=dtype, shape=shape, framework=framework)
        self.layouts.append(layout)
        return len(self.layouts) - 1

    async def pack(self, space: Space, *, snapshot: bool, exclusive: bool) -> Payload:
        """Make every part one run of bytes: all in new memory, or only those with gaps."""
        if any(each.gpu is not None for each in self.layouts):
            await driver.load()
        # On a GPU the marker travels with the memory, and whoever reads it waits.
        await wait_until_ready(each for each in self.layouts if each.gpu is None)
        moved = [each for each in self.layouts if snapshot or each.strides is not None]
        fresh = await space.allocate([each.nbytes for each in moved], [each.gpu for each in moved])
        places = dict(zip(moved, fresh, strict=True))
        packed = [each for each in moved if each.strides is None]
        await space.copy([each.region() for each in packed], [places[each] for each in packed])
        for each in moved:
            if each.strides is not None:
                await space.rearrange(each, each.packed_in(places[each]))
        regions = [places.get(each) or each.region() for each in self.layouts]
        return Payload(self.manifest, regions, exclusive)


def _bytes_layout(data: bytes) -> Layout:
    return FRAMEWORKS["numpy"].describe(np.frombuffer(data, np.uint8))
