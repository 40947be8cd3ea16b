"""Where a `recv` writes a value: into `out`, or into new tensors that become its result."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from tensorex.concurrency import paced
from tensorex.errors import InvalidArgumentError
from tensorex.memory.allocator import SMALL_BYTES, SMALL_LEAF_BYTES, Allocator
from tensorex.memory.copies import LOOP_COPY_BYTES
from tensorex.memory.gpu import driver
from tensorex.memory.layouts import Layout
from tensorex.memory.ready_events import wait_until_ready
from tensorex.memory.regions import MEMORY, Region, are_plain
from tensorex.memory.results import mark_as_users
from tensorex.quoting import quoted
from tensorex.threads import waiters
from tensorex.values.classes.instances import build_instances, buildable, runs_users_code
from tensorex.values.descriptors import Descriptor, Manifest, bundle_addresses
from tensorex.values.frameworks import FRAMEWORKS
from tensorex.values.frameworks.base import Framework
from tensorex.values.leaves import LEAVES_PER_TURN, host_region, locate, owner_of
from tensorex.values.outs import NOWHERE, Out
from tensorex.values.payloads import Payload
from tensorex.values.specs import Spec
from tensorex.values.strings import decode_strings, decode_text

NOT_NOW: Any = object()  # stands for no result, since None is a value
_MAX_WRAPPERS = 4096
_wrappers: dict[tuple[Framework | None, Spec], Callable[[Any], Any]] = {}


class Source(Protocol):
    """A leased value."""

    descriptor: Descriptor
    scalars: bytes
    allocator: Allocator

    @property
    def destination_gpu(self) -> int | None: ...

    async def fill(self, targets: Sequence[Region | None]) -> list[Region]: ...

    async def claim(self) -> None: ...


class Destination(ABC):
    needs_preparing = False
    may_map = True  # the holder's pages, which then count in this process's resident size too

    async def prepare(self) -> bytes:
        """Do what needs no value. Returns the UUID of the GPU that it is bound for, if known."""
        return b""

    @abstractmethod
    async def write(self, source: Source) -> Any:
        """Read a value and claim it. One that does not fit is refused first, with no write."""

    def write_now(self, payload: Payload, senders_gpu: int | None) -> Any:
        """The same for a value that is here and claimed, if that needs no wait. Else NOT_NOW."""
        return NOT_NOW


class Target(NamedTuple):
    tensor: Any
    layout: Layout


def destination_of(
    out: Any, device: Any, framework: str | None, key_gpu: int | None, is_full_key: bool = False
) -> Destination:
    """Check a `recv`'s arguments. With a short name, the sender's key may choose the device."""
    if device is not None or framework is not None or key_gpu is not None:
        results = NewTensors(device, framework, key_gpu, is_full_key)
        if out is None:
            return results
    if out is not None:
        found = locate(out, True)
        return OutTree(Out(out)) if found is None else _OutTensor(out, *found)
    for each in FRAMEWORKS.values():
        if is_full_key or (each.on_gpu and each.streams()):
            return NewTensors(None, None, None, is_full_key)
    return _DEFAULT


class _OutTensor(Destination):
    """An `out` that is one contiguous tensor on the host."""

    def __init__(self, tensor: Any, spec: Spec, address: int) -> None:
        self._tensor, self._spec, self._address = tensor, spec, address
        self._owner = owner_of(tensor)

    def _fits(self, value: Payload | Source) -> bool:
        sent = None if value.scalars else value.descriptor.parsed.single
        return sent is self._spec or (sent is not None and sent.fit == self._spec.fit)

    def write_now(self, payload: Payload, senders_gpu: int | None) -> Any:
        source: bytes | memoryview | None = payload.inline
        if not self._fits(payload):
            return NOT_NOW
        if source is None:
            if self._spec.nbytes > LOOP_COPY_BYTES or not are_plain(payload.regions):
                return NOT_NOW
            source = payload.regions[0].view()
        MEMORY[self._address : self._address + self._spec.nbytes] = source
        return self._tensor

    async def write(self, source: Source) -> Any:
        if not self._fits(source):
            return await OutTree(Out(self._tensor)).write(source)
        await source.fill([host_region(self._address, self._spec.nbytes, self._owner)])
        await source.claim()
        return self._tensor


class OutTree(Destination):
    """Any other `out`."""

    needs_preparing = True

    def __init__(self, out: Out, *, preloads: bool = False) -> None:
        """If it `preloads`, each region that its source fills starts with what `out` has there."""
        self.out, self._preloads = out, preloads

    async def prepare(self) -> bytes:
        await self.out.prepare()
        gpus = self.out.gpus
        return (await driver.load(gpus)).uuids[gpus[0]] if gpus else b""

    async def write(self, source: Source) -> Any:
        return await _write_into(self.out, source, *await _open(source), self._preloads)


class NewTensors(Destination):
    """With no `out`. It never changes, so calls can share one."""

    builds_objects = True
    _framework: Framework | None = None

    def __init__(
        self, device: Any, framework: str | None, key_gpu: int | None, is_full_key: bool
    ) -> None:
        self._gpu = key_gpu if device is None else driver.parse_device(device)
        self._follows_sender = device is None and key_gpu is None and not is_full_key
        if framework is not None:
            self._choose(framework, device)
        if self._gpu is not None:
            self.needs_preparing = True
            driver.load_if_imported()
        # The caller's thread knows them, and the loop's may not.
        self._streams = {each.name: each.streams() for each in FRAMEWORKS.values()}

    def _choose(self, framework: str, device: Any) -> None:
        if framework not in list(FRAMEWORKS):
            raise InvalidArgumentError(
                f"framework must be one of {', '.join(FRAMEWORKS)}, not {quoted(framework)}"
            )
        chosen = self._framework = FRAMEWORKS[framework]
        if chosen.on_host and not chosen.installed:
            raise InvalidArgumentError(f"framework={framework!r}, but it is not installed")
        if not chosen.has_tensors(on_gpu=self._gpu is not None):
            if device is not None:
                raise InvalidArgumentError(f"{framework} has no tensors on device {device!r}")
            self._gpu = 0 if chosen.on_gpu else None
        self._follows_sender &= chosen.on_gpu

    async def prepare(self) -> bytes:
        return b"" if self._gpu is None else (await driver.load([self._gpu])).uuids[self._gpu]

    def write_now(self, payload: Payload, senders_gpu: int | None) -> Any:
        inline, manifest = payload.inline, payload.descriptor.parsed
        if inline is None or self._gpu_for(senders_gpu) is not None:
            return NOT_NOW
        is_large = len(manifest.specs) > LEAVES_PER_TURN
        if is_large or manifest.inline_offsets is None or manifest.instances:
            return NOT_NOW
        tensors = []
        for spec, offset in zip(manifest.specs, manifest.inline_offsets, strict=True):
            wrap = _wrappers.get((self._framework, spec)) or self._find_wrapper(spec)
            if wrap is None:
                return NOT_NOW
            tensors.append(wrap(np.ndarray(spec.shape, spec.dtype, inline, offset).copy()))
        if manifest.single and not payload.scalars:
            return tensors[0]
        return manifest.build(tensors, payload.descriptor.read_scalars(payload.scalars))

    def _find_wrapper(self, spec: Spec) -> Callable[[Any], Any] | None:
        framework = self._framework_for(spec, on_gpu=False)
        if not framework.loaded:
            return None
        wrap = framework.wrapper(np.dtype(spec.dtype))
        if len(_wrappers) >= _MAX_WRAPPERS:
            _wrappers.clear()
        _wrappers[self._framework, spec] = wrap
        return wrap

    def dtype_of(self, spec: Spec) -> Any:
        """The dtype that a tensor would arrive with, as its framework spells it."""
        framework = self._framework_for(spec, on_gpu=self._gpu is not None)
        return framework.own_dtype(np.dtype(spec.dtype)) if spec.is_raw else spec.dtype

    def _gpu_for(self, senders_gpu: int | None) -> int | None:
        return senders_gpu if self._follows_sender and senders_gpu is not None else self._gpu

    def _framework_for(self, spec: Spec, *, on_gpu: bool) -> Framework:
        framework = self._framework or FRAMEWORKS.get(spec.framework)
        if framework is None or not framework.installed or not framework.has_tensors(on_gpu=on_gpu):
            return FRAMEWORKS["cupy" if on_gpu else "numpy"]
        return framework

    async def write(self, source: Source) -> Any:
        has_torch = self._framework in (None, FRAMEWORKS["torch"])
        manifest, scalars = await _open(source)
        listed = manifest.decode_instances() if self.builds_objects else []
        instances = await buildable(listed, has_torch=has_torch)
        gpu, specs = self._gpu_for(source.destination_gpu), manifest.specs
        raw = [spec for spec in dict.fromkeys(specs) if spec.is_raw]
        if raw and gpu is not None:
            await driver.load([gpu])
        frameworks = {spec: self._framework_for(spec, on_gpu=gpu is not None) for spec in raw}
        for spec, framework in frameworks.items():
            await framework.load()
            framework.check(np.dtype(spec.dtype))
        targets: dict[int, list[Target]] = {}
        if raw and gpu is not None:
            allocate = partial(waiters.run, partial(self._allocate, specs, frameworks, gpu))
            targets = await source.allocator.devices.with_room(allocate)
        # An `unflatten` could change memory that was handed over, and then fail to take the value.
        into = await _place(source, manifest, targets, keep=not runs_users_code(instances))
        regions = await _read(source, manifest, targets, into)
        mark_as_users(regions[manifest.parts[index]] for index in manifest.large)
        parts = [None if each.gpu is not None else np.asarray(each) for each in regions]
        tensors: list[Any] = []
        async for some in paced(len(specs), LEAVES_PER_TURN):
            for index, spec in enumerate(specs[some], some.start):
                part = manifest.parts[index]
                if index in targets:
                    tensors.append(targets[index][0].tensor)
                elif spec.is_raw:
                    array = np.ndarray(spec.shape, spec.dtype, parts[part], manifest.offsets[index])
                    if spec.nbytes < SMALL_LEAF_BYTES:  # or it would pin its neighbours
                        array = array.copy()
                    tensors.append(frameworks[spec].from_numpy(array))
                else:
                    tensors.append(_decode(spec, regions[part]))
        tree = manifest.build(tensors, scalars)
        return build_instances(tree, instances) if instances else tree

    def _allocate(
        self, specs: Sequence[Spec], frameworks: dict[Spec, Framework], gpu: int
    ) -> dict[int, list[Target]]:
        """From each framework's own allocator, which alone knows when kernels are done with it."""
        made: dict[Framework, list[Layout]] = defaultdict(list)
        targets = {}
        with ExitStack() as stack:
            for each in set(frameworks.values()):
                stack.enter_context(each.on_stream(gpu, self._streams[each.name].get(gpu)))
            for index, spec in enumerate(specs):
                if framework := frameworks.get(spec):
                    stream = self._streams[framework.name].get(gpu)
                    tensor = framework.empty(spec.shape, np.dtype(spec.dtype), gpu, stream)
                    made[framework].append(layout := framework.describe(tensor))
                    targets[index] = [Target(tensor, layout)]
            for framework, layouts in made.items():
                framework.mark(layouts, self._streams[framework.name])
        return targets


_DEFAULT = NewTensors(None, None, None, False)  # for callers that have no CUDA streams
_DEFAULT._streams = defaultdict(dict)


async def _open(source: Source) -> tuple[Manifest, Iterable[Any]]:
    manifest, scalars = source.descriptor.parsed, source.descriptor.read_scalars(source.scalars)
    if len(manifest.specs) > LEAVES_PER_TURN:
        await asyncio.sleep(0)  # parsing it may have taken milliseconds
    return manifest, scalars


async def _write_into(
    out: Out, source: Source, manifest: Manifest, scalars: Iterable[Any], preloads: bool
) -> Any:
    fit, leaves = await out.fit(manifest), out.leaves
    instances = await buildable(manifest.decode_instances(), has_torch=False)
    first, layouts = fit.first, leaves.layouts
    special = {*manifest.unbundled, *fit.more}
    special.update(index for _, index in fit.blobs if first[index] == NOWHERE)
    if layouts:
        special.update(index for index in manifest.bundled if first[index] in layouts)
    targets = {
        index: [
            Target(leaves.tree.tensors[leaf], leaves.layout(leaf))
            for leaf in (first[index], *fit.more.get(index, ()))
        ]
        for index in special
        if first[index] != NOWHERE and manifest.specs[index].is_raw
    }
    await wait_until_ready(each for each in layouts.values() if each.gpu is None)
    specs, parts, offsets = manifest.specs, manifest.parts, manifest.offsets

    async def copy_bundled(regions: Sequence[Region], *, to_out: bool) -> None:
        starts, addresses = bundle_addresses(regions), leaves.addresses
        async for some in paced(len(manifest.bundled), LEAVES_PER_TURN):
            for index in manifest.bundled[some]:
                if index not in special:
                    origin, target = starts[parts[index]] + offsets[index], addresses[first[index]]
                    if not to_out:
                        origin, target = target, origin
                    size = specs[index].nbytes
                    MEMORY[target : target + size] = MEMORY[origin : origin + size]

    into: Any = await _place(source, manifest, targets, keep=False)
    if preloads:
        await copy_bundled(into, to_out=False)
        await _copy_targets(source.allocator, manifest, targets, into, to_targets=False)
    regions = await _read(source, manifest, targets, into)
    await copy_bundled(regions, to_out=True)
    encoded = [index for index in manifest.unbundled if not specs[index].is_raw]
    decoded = {index: _decode(specs[index], regions[parts[index]]) for index in encoded}
    for index, strings in decoded.items():
        for leaf in () if first[index] == NOWHERE else (first[index], *fit.more.get(index, ())):
            leaves.tree.tensors[leaf][...] = strings
    for _, index in fit.blobs:
        if (spec := specs[index]).is_raw:
            data = regions[parts[index]].slice(offsets[index], spec.nbytes).view()
            decoded[index] = np.frombuffer(bytes(data), spec.dtype)[0]
    return out.merge(manifest, fit, decoded, scalars, instances)


async def _place(
    source: Source, manifest: Manifest, targets: dict[int, list[Target]], *, keep: bool
) -> list[Region | None]:
    """A region for each part, which is a target's own memory where that can be.

    Those that the caller is to `keep` get none, so that they may be the holder's, handed over.
    """
    allocator, sizes = source.allocator, source.descriptor.sizes
    into: list[Region | None] = [None] * len(sizes)
    gpus: list[int | None] = [None] * len(sizes)
    for index in manifest.unbundled:
        if index in targets:
            part = manifest.parts[index]
            gpus[part] = targets[index][0].layout.gpu
            if target := _direct(targets[index]):
                into[part] = target.layout.region()
    if not keep or targets:
        bare = [part for part, target in enumerate(into) if target is None]
        bulk = source.descriptor.nbytes > SMALL_BYTES
        made = await allocator.allocate(
            [sizes[p] for p in bare], [gpus[p] for p in bare], bulk=bulk
        )
        for part, region in zip(bare, made, strict=True):
            into[part] = region
    return into


def _direct(targets: list[Target]) -> Target | None:
    """The one that an unbundled tensor is read straight into. Any others are copied from it."""
    if len(targets) == 1 and targets[0].layout.has_region:
        return targets[0]
    return next((each for each in targets if each.layout.strides is None), None)


async def _read(
    source: Source, manifest: Manifest, targets: dict[int, list[Target]], into: list[Region | None]
) -> list[Region]:
    """Fill and claim the parts, and see each tensor to its targets."""
    regions = await source.fill(into)
    await source.claim()
    if targets:
        await _copy_targets(source.allocator, manifest, targets, regions, to_targets=True)
    return regions


async def _copy_targets(
    allocator: Allocator,
    manifest: Manifest,
    targets: dict[int, list[Target]],
    regions: Sequence[Region],
    *,
    to_targets: bool,
) -> None:
    """Copy between the parts and those targets that are not a part themselves."""
    origins, destinations, unbundled = [], [], set(manifest.unbundled)
    for index, its in targets.items():
        direct = _direct(its) if index in unbundled else None
        for target in its if to_targets else [direct or its[0]]:
            if target is not direct:
                whole, layout = regions[manifest.parts[index]], target.layout
                packed = layout.packed_in(whole.slice(manifest.offsets[index], layout.nbytes))
                origin, destination = (packed, layout) if to_targets else (layout, packed)
                if layout.has_region:
                    origins.append(origin.region())
                    destinations.append(destination.region())
                else:
                    await allocator.rearrange(origin, destination)
    if origins:
        await allocator.copy(origins, destinations)


def _decode(spec: Spec, region: Region) -> Any:
    if spec.dtype is not None:
        return decode_strings(region.view(), spec.dtype, spec.shape)
    return decode_text(region.view()) if spec.framework == "str" else bytes(region.view())
