"""What a `recv` asked for, and how the caller's result is made from a value's parts."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from tensorex.concurrency import paced
from tensorex.errors import InvalidArgumentError, ProtocolError, ResourceExhaustedError
from tensorex.forms import Contents, Form
from tensorex.frameworks import FRAMEWORKS
from tensorex.frameworks.base import Framework
from tensorex.memory.copies import INLINE_BYTES
from tensorex.memory.gpu import driver
from tensorex.memory.layouts import Layout, address_of
from tensorex.memory.markers import wait_until_ready
from tensorex.memory.regions import MEMORY, Region
from tensorex.memory.slabs import mark_as_users
from tensorex.memory.space import SMALL_BYTES, Space
from tensorex.outs import NOWHERE, Out
from tensorex.payloads import Payload
from tensorex.quoting import quoted
from tensorex.specs import Spec
from tensorex.strings import decode_strings, decode_text
from tensorex.survey import LEAVES_PER_TURN, locate_lone, lone_region
from tensorex.threads import waiters
from tensorex.trees import build


class Source(Protocol):
    """A leased value."""

    form: Form
    scalars: bytes
    space: Space

    @property
    def destination_gpu(self) -> int | None: ...

    async def fill(self, targets: Sequence[Region | None]) -> list[Region]: ...

    async def claim(self) -> None: ...


class Filling:
    """In a landing's place, for a value whose parts have their regions already."""

    needs_preparing = False

    def __init__(self, regions: Sequence[Region]) -> None:
        self._regions = regions

    async def prepare(self) -> bytes:
        return b""

    def land_now(self, payload: Payload, senders_gpu: int | None) -> None:
        return None

    async def land(self, source: Source) -> None:
        if list(source.form.sizes) != [region.nbytes for region in self._regions]:
            raise ProtocolError("the chunk that came is not the one that was asked for")
        await source.fill(self._regions)
        await source.claim()


class Spot(NamedTuple):
    tensor: Any
    layout: Layout


class Landing:
    """The arguments of a `recv`, checked at the call."""

    _framework: Framework | None = None

    def __init__(
        self,
        out: Any,
        device: Any,
        framework: str | None,
        key_gpu: int | None,
        full_key: bool,
        sharded: bool = False,
    ) -> None:
        """With a short name in place of a full key, the key's device may be the sender's choice."""
        self._tree = out
        self._gpu = key_gpu if device is None else driver.parse_device(device)
        self._follows_sender = device is None and key_gpu is None and not full_key
        if framework is not None:
            self._choose(framework, device)
        if self._gpu is not None:
            driver.load_if_imported()
        self._lone = None if out is None or sharded else locate_lone(out, True)
        self.out = None if out is None or self._lone else Out(out, sharded=sharded)
        self.needs_preparing = self.out is not None or self._gpu is not None
        if out is None:
            # The caller's thread knows them, and the loop's may not.
            self._streams = {each: each.streams() for each in FRAMEWORKS.values()}

    def _choose(self, framework: str, device: Any) -> None:
        if framework not in list(FRAMEWORKS):
            raise InvalidArgumentError(
                f"framework must be one of {', '.join(FRAMEWORKS)}, not {quoted(framework)}"
            )
        chosen = self._framework = FRAMEWORKS[framework]
        if chosen.on_host and not chosen.installed:
            raise InvalidArgumentError(f"framework={framework!r}, but it is not installed")
        if not chosen.lands(on_gpu=self._gpu is not None):
            if device is not None:
                raise InvalidArgumentError(f"{framework} has no tensors on device {device!r}")
            self._gpu = 0 if chosen.on_gpu else None
        self._follows_sender &= chosen.on_gpu

    async def prepare(self) -> bytes:
        """Do what needs no value. Returns the UUID of the GPU that it is bound for, if known."""
        gpus = [] if self._gpu is None or self._tree is not None else [self._gpu]
        if self.out is not None:
            await self.out.prepare()
            gpus = self.out.gpus
        return (await driver.load(gpus)).uuids[gpus[0]] if gpus else b""

    def land_now(self, payload: Payload, senders_gpu: int | None) -> Any:
        """The short cut for one small tensor that stays on the host. None for anything else."""
        spec, content = payload.form.contents.lone, payload.content
        if spec is None:
            return None
        if self._lone is not None:
            own, address, _ = self._lone
            if own is not spec and own.fit != spec.fit:
                return None
            if content is None and (
                spec.nbytes > INLINE_BYTES or payload.regions[0].gpu is not None
            ):
                return None
            source = payload.regions[0].view() if content is None else content
            MEMORY[address : address + spec.nbytes] = source
            return self._tree
        if self._tree is not None or content is None or self._gpu_for(senders_gpu) is not None:
            return None
        framework = self._framework_for(spec, on_gpu=False)
        if not framework.loaded:
            return None
        array = np.empty(spec.shape, spec.dtype)
        framework.check(array.dtype)
        address = address_of(array)
        MEMORY[address : address + spec.nbytes] = content
        return framework.from_numpy(array)

    async def land(self, source: Source) -> Any:
        """Read a value and claim it. One that does not fit is refused first, with no write."""
        contents, lone = source.form.contents, self._lone
        scalars = source.form.read_scalars(source.scalars)
        if len(contents.specs) > LEAVES_PER_TURN:
            await asyncio.sleep(0)  # opening the manifest may have taken milliseconds
        if self._tree is None:
            return await self._land_anew(source, contents, scalars)
        if lone is not None and contents.lone is not None and contents.lone.fit == lone[0].fit:
            await source.fill([lone_region(*lone)])
            await source.claim()
            return self._tree
        return await _land_in(self.out or Out(self._tree), source, contents, scalars)

    def _gpu_for(self, senders_gpu: int | None) -> int | None:
        return senders_gpu if self._follows_sender and senders_gpu is not None else self._gpu

    def _framework_for(self, spec: Spec, *, on_gpu: bool) -> Framework:
        framework = self._framework or FRAMEWORKS.get(spec.framework)
        if framework is None or not framework.installed or not framework.lands(on_gpu=on_gpu):
            return FRAMEWORKS["cupy" if on_gpu else "numpy"]
        return framework

    async def _land_anew(self, source: Source, contents: Contents, scalars: list[Any]) -> Any:
        gpu, specs = self._gpu_for(source.destination_gpu), contents.specs
        raw = [spec for spec in dict.fromkeys(specs) if spec.is_raw]
        if raw and gpu is not None:
            await driver.load([gpu])
        frameworks = {spec: self._framework_for(spec, on_gpu=gpu is not None) for spec in raw}
        for spec, framework in frameworks.items():
            await framework.load()
            framework.check(np.dtype(spec.dtype))
        spots: dict[int, list[Spot]] = {}
        if raw and gpu is not None:
            allocate = partial(self._allocate, specs, frameworks, gpu)
            try:
                spots = await waiters.run(allocate)
            except ResourceExhaustedError:
                await source.space.devices.make_room()
                spots = await waiters.run(allocate)
        regions = await _read(source, contents, spots, keep=True)
        mark_as_users(regions)
        parts = [None if each.gpu is not None else np.asarray(each) for each in regions]
        tensors: list[Any] = []
        async for some in paced(len(specs), LEAVES_PER_TURN):
            for index, spec in enumerate(specs[some], some.start):
                part = contents.parts[index]
                if index in spots:
                    tensors.append(spots[index][0].tensor)
                elif spec.is_raw:
                    array = np.ndarray(spec.shape, spec.dtype, parts[part], contents.offsets[index])
                    tensors.append(frameworks[spec].from_numpy(array))
                else:
                    tensors.append(_decode(spec, regions[part]))
        leaves = map(tensors.__getitem__, contents.ties) if contents.ties else tensors
        return build(contents.nodes, leaves, scalars)

    def _allocate(
        self, specs: Sequence[Spec], frameworks: dict[Spec, Framework], gpu: int
    ) -> dict[int, list[Spot]]:
        """From each framework's own allocator, which alone knows when kernels are done with it."""
        made: dict[Framework, list[Layout]] = defaultdict(list)
        spots = {}
        for index, spec in enumerate(specs):
            if framework := frameworks.get(spec):
                stream = self._streams[framework].get(gpu)
                tensor = framework.empty(spec.shape, np.dtype(spec.dtype), gpu, stream)
                made[framework].append(layout := framework.describe(tensor))
                spots[index] = [Spot(tensor, layout)]
        for framework, layouts in made.items():
            framework.mark_new(layouts, self._streams[framework])
        return spots


async def _land_in(out: Out, source: Source, contents: Contents, scalars: list[Any]) -> Any:
    fit, survey = await out.fit(contents), out.survey
    first, layouts = fit.first, survey.layouts
    special = {*contents.loose, *fit.more}
    if layouts:
        special.update(index for index in contents.bundled if first[index] in layouts)
    spots = {
        index: [
            Spot(survey.tree.tensors[leaf], survey.layout(leaf))
            for leaf in (first[index], *fit.more.get(index, ()))
        ]
        for index in special
        if first[index] != NOWHERE and contents.specs[index].is_raw
    }
    await wait_until_ready(each for each in layouts.values() if each.gpu is None)
    regions = await _read(source, contents, spots, keep=False)
    starts, addresses = [region.address for region in regions], survey.addresses
    specs, parts, offsets = contents.specs, contents.parts, contents.offsets
    async for some in paced(len(contents.bundled), LEAVES_PER_TURN):
        for index in contents.bundled[some]:
            if index not in special:
                origin, target = starts[parts[index]] + offsets[index], addresses[first[index]]
                size = specs[index].nbytes
                MEMORY[target : target + size] = MEMORY[origin : origin + size]
    encoded = [index for index in contents.loose if not specs[index].is_raw]
    decoded = {index: _decode(specs[index], regions[parts[index]]) for index in encoded}
    for index, strings in decoded.items():
        for leaf in () if first[index] == NOWHERE else (first[index], *fit.more.get(index, ())):
            survey.tree.tensors[leaf][...] = strings
    return out.merge(contents, fit, decoded, scalars)


async def _read(
    source: Source, contents: Contents, spots: dict[int, list[Spot]], *, keep: bool
) -> list[Region]:
    """Fill and claim the parts, and see each tensor to its spots.

    If the caller is to `keep` the other parts, they may be the holder's own memory, handed over.
    """
    space, sizes = source.space, source.form.sizes
    targets: list[Region | None] = [None] * len(sizes)
    gpus: list[int | None] = [None] * len(sizes)
    direct: dict[int, Spot] = {}
    for index in contents.loose:
        if index in spots:
            part = contents.parts[index]
            gpus[part] = spots[index][0].layout.gpu
            if spot := next((each for each in spots[index] if each.layout.strides is None), None):
                direct[index], targets[part] = spot, spot.layout.region()
    if not keep or spots:
        bare = [part for part, target in enumerate(targets) if target is None]
        bulk = source.form.nbytes > SMALL_BYTES
        made = await space.allocate([sizes[p] for p in bare], [gpus[p] for p in bare], bulk=bulk)
        for part, region in zip(bare, made, strict=True):
            targets[part] = region
    regions = await source.fill(targets)
    await source.claim()
    origins, destinations = [], []
    for index, its in spots.items():
        for spot in its:
            if spot is not direct.get(index):
                whole, layout = regions[contents.parts[index]], spot.layout
                arrived = layout.packed_in(whole.slice(contents.offsets[index], layout.nbytes))
                if layout.strides is None:
                    origins.append(arrived.region())
                    destinations.append(layout.region())
                else:
                    await space.rearrange(arrived, layout)
    if origins:
        await space.copy(origins, destinations)
    return regions


def _decode(spec: Spec, region: Region) -> Any:
    if spec.dtype is not None:
        return decode_strings(region.view(), spec.dtype, spec.shape)
    return decode_text(region.view()) if spec.framework == "str" else bytes(region.view())
