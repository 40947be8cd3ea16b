"""A value on its way out: from the caller's tree to a form and runs of bytes."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from tensorex.concurrency import paced
from tensorex.errors import InvalidArgumentError
from tensorex.memory.allocator import SMALL_BYTES, Allocator
from tensorex.memory.gpu import driver
from tensorex.memory.layouts import Layout, address_of
from tensorex.memory.ready_events import wait_until_ready
from tensorex.memory.regions import MEMORY, Region
from tensorex.values.checks import (
    check_description_size,
    check_placements,
    check_strings,
    check_value_size,
)
from tensorex.values.descriptors import Descriptor, Manifest, arrange
from tensorex.values.frameworks import FRAMEWORKS
from tensorex.values.leaves import LEAVES_PER_TURN, NO_TENSOR, Leaves, locate_single, single_region
from tensorex.values.payloads import Payload
from tensorex.values.scalars import encode_scalars
from tensorex.values.shards import unwrap_shards
from tensorex.values.specs import Spec, spec_of
from tensorex.values.strings import encode_strings, encode_text
from tensorex.values.trees import SINGLE, Flat, with_plain_keys

MAX_CACHED_LEAVES = 1 << 18


class Outgoing(ABC):
    """The caller's value, checked and taken apart at the call. Tensors are not yet copied."""

    descriptor: Descriptor
    scalars = b""
    is_described = True
    gpu_bytes = 0

    async def describe(self) -> None:  # noqa: B027
        """Finish what was too much work for the call itself."""

    @abstractmethod
    def pack_now(self, *, snapshot: bool) -> Payload | None:
        """The payload, if that takes no waiting and next to no copying."""

    @abstractmethod
    async def pack(self, allocator: Allocator, *, snapshot: bool) -> Payload:
        """Make every part one run of bytes: all in new memory, or only those that need it."""


def take_apart(value: Any, sharded: bool = False) -> Outgoing:
    single = locate_single(value, False)
    return _Tree(value, sharded) if single is None else _Tensor(single)


class Ready(Outgoing):
    def __init__(self, payload: Payload) -> None:
        self._payload, self.descriptor, self.scalars = payload, payload.descriptor, payload.scalars

    def pack_now(self, *, snapshot: bool) -> Payload:
        return self._payload

    async def pack(self, allocator: Allocator, *, snapshot: bool) -> Payload:
        return self._payload


class _Tensor(Outgoing):
    """One packed tensor on the host, which is the commonest value and needs no survey."""

    def __init__(self, located: tuple[Spec, int, Any]) -> None:
        self.descriptor, self._located = _single_descriptor(located[0]), located
        self.scalars, self.is_described, self.gpu_bytes = b"", True, 0

    def pack_now(self, *, snapshot: bool) -> Payload | None:
        descriptor, start = self.descriptor, self._located[1]
        if descriptor.nbytes <= SMALL_BYTES:
            return Payload(descriptor, b"", MEMORY[start : start + descriptor.nbytes].tobytes())
        return None if snapshot else Payload(descriptor, b"", [single_region(*self._located)])

    async def pack(self, allocator: Allocator, *, snapshot: bool) -> Payload:
        if payload := self.pack_now(snapshot=snapshot):
            return payload
        regions = await allocator.allocate(self.descriptor.sizes)
        await allocator.copy([single_region(*self._located)], regions)
        return Payload(self.descriptor, b"", regions)


@lru_cache(maxsize=4096)
def _single_descriptor(spec: Spec) -> Descriptor:
    check_value_size(spec.nbytes)
    return Descriptor(Manifest(SINGLE, [spec], (), [0], [0]).serialise(), (spec.nbytes,))


class _Tree(Outgoing):
    def __init__(self, value: Any, sharded: bool) -> None:
        tree = Flat(value)
        self._placements = unwrap_shards(tree, "value") if sharded else {}
        if tree.odd_keys:
            tree.nodes = with_plain_keys(tree.nodes)
        self.scalars = encode_scalars(tree.scalars) if tree.scalars else b""
        self._survey = Leaves(tree, "value", writing=False)
        self.is_described = self._survey.is_complete
        if self.is_described:
            for _ in self._find_descriptor():
                pass

    async def describe(self) -> None:
        if not self.is_described:
            await self._survey.complete()
            for _ in self._find_descriptor():
                await asyncio.sleep(0)
            self.is_described = True

    def _find_tensors(self) -> None:
        """Keep one of each set of tied leaves, and encode those that are not raw bytes."""
        survey, count = self._survey, len(self._survey.specs)
        specs, layouts, addresses = survey.specs.copy(), survey.layouts.copy(), survey.addresses
        kinds = set(specs)
        if not all(spec.is_raw for spec in kinds):
            encoded: dict[Hashable, tuple[Spec, Layout]] = {}
            for index in range(count):
                if not specs[index].is_raw:
                    if (identity := survey.identity(index)) not in encoded:
                        encoded[identity] = self._encode(index)
                    specs[index], layouts[index] = encoded[identity]
        self._ties: Sequence[int] = ()
        if len(set(addresses)) < count or not all(spec.nbytes for spec in kinds):
            numbers: dict[Hashable, int] = {}
            ties = [numbers.setdefault(survey.identity(i), len(numbers)) for i in range(count)]
            if len(numbers) < count:
                self._ties, kept = ties, dict(zip(ties, range(count), strict=True)).values()
                specs, addresses = [specs[i] for i in kept], [addresses[i] for i in kept]
                layouts = {ties[i]: layouts[i] for i in kept if i in layouts}
        self._specs, self._addresses = specs, addresses
        self._layouts = dict(sorted(layouts.items()))
        self.gpu_bytes = sum(each.nbytes for each in layouts.values() if each.gpu is not None)

    def _encode(self, index: int) -> tuple[Spec, Layout]:
        leaf, spec = self._survey.tree.tensors[index], self._survey.specs[index]
        if spec is not NO_TENSOR:
            data = encode_strings(np.asarray(leaf))
        elif isinstance(leaf, str | bytes):
            spec = spec_of("str" if isinstance(leaf, str) else "bytes", None, ())
            data = encode_text(leaf) if isinstance(leaf, str) else leaf
        else:
            raise InvalidArgumentError(
                f"{self._survey.where(index)}: a {type(leaf).__name__} cannot be sent: leaves are "
                "tensors, None, bool, int, float, str, bytes or DEAD, and in `publish` a Shard"
            )
        return spec, FRAMEWORKS["numpy"].describe(np.frombuffer(data, np.uint8))

    def _find_descriptor(self) -> Iterator[None]:
        """Yields between steps, each of which takes milliseconds for a large tree."""
        self._find_tensors()
        yield
        specs, nodes = self._specs, tuple(self._survey.tree.nodes)
        loose = {index: layout.nbytes for index, layout in self._layouts.items()}
        signature: Any = (
            nodes,
            tuple(specs),
            tuple(self._ties),
            *loose.items(),
            *self._placements.items(),
        )
        if (descriptor := _descriptors.get(signature)) is None:
            sizes = [loose.get(index, spec.nbytes) for index, spec in enumerate(specs)]
            check_value_size(sum(sizes))
            check_placements(self._placements, specs, self._ties)
            yield
            parts, offsets, part_sizes = arrange(sizes, list(loose))
            check_strings([specs[i] for i in loose], [parts[i] for i in loose], part_sizes)
            contents = Manifest(nodes, specs, self._ties, parts, offsets, self._placements)
            yield
            descriptor = Descriptor(contents.serialise(), part_sizes)
            descriptor.parsed = contents
            check_description_size(descriptor.manifest, part_sizes, b"")
            _descriptors.add(signature, descriptor)
            yield
        check_description_size(descriptor.manifest, descriptor.sizes, self.scalars)
        self.descriptor = descriptor

    def pack_now(self, *, snapshot: bool) -> Payload | None:
        if self._layouts or self.descriptor.nbytes > SMALL_BYTES:
            return None
        content = np.empty(self.descriptor.nbytes, np.uint8)
        self._bundle([address_of(content)], slice(None))
        return Payload(self.descriptor, self.scalars, content.tobytes())

    async def pack(self, allocator: Allocator, *, snapshot: bool) -> Payload:
        if payload := self.pack_now(snapshot=snapshot):
            return payload
        layouts, descriptor = list(self._layouts.values()), self.descriptor
        if any(each.gpu is not None for each in layouts):
            await driver.load()
        # On a GPU the marker travels with the memory, and whoever reads it waits.
        await wait_until_ready(each for each in layouts if each.gpu is None)
        moved = [each for each in layouts if snapshot or each.strides is not None]
        bundles = descriptor.sizes[len(layouts) :]
        fresh = await allocator.allocate(
            [*(each.nbytes for each in moved), *bundles],
            [*(each.gpu for each in moved), *[None] * len(bundles)],
            bulk=descriptor.nbytes > SMALL_BYTES,
        )
        places = dict(zip(moved, fresh, strict=False))
        packed = [each for each in moved if each.strides is None]
        await allocator.copy([each.region() for each in packed], [places[each] for each in packed])
        for each in moved:
            if each.strides is not None:
                await allocator.rearrange(each, each.packed_in(places[each]))
        regions: list[Region] = [places.get(each) or each.region() for each in layouts]
        regions += fresh[len(moved) :]
        if bundles:
            starts = [region.address for region in regions]
            async for some in paced(len(self._specs), LEAVES_PER_TURN):
                self._bundle(starts, some)
        return Payload(descriptor, self.scalars, regions)

    def _bundle(self, starts: list[int], some: slice) -> None:
        """Copy plain tensors into their parts, which begin at `starts`."""
        contents, first = self.descriptor.parsed, len(self._layouts)
        columns = self._addresses, self._specs, contents.parts, contents.offsets
        for source, spec, part, offset in zip(*(each[some] for each in columns), strict=True):
            if part >= first:
                target, size = starts[part] + offset, spec.nbytes
                MEMORY[target : target + size] = MEMORY[source : source + size]


class _Descriptors:
    """The forms of recent trees, by all that goes into one."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Descriptor] = {}
        self._leaves = 0

    def get(self, signature: Hashable) -> Descriptor | None:
        return self._known.get(signature)

    def add(self, signature: Hashable, descriptor: Descriptor) -> None:
        self._leaves += 64 + len(descriptor.manifest) // 4
        if self._leaves > MAX_CACHED_LEAVES:
            self._known, self._leaves = {}, 0
        self._known[signature] = descriptor


_descriptors = _Descriptors()
