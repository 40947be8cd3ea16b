"""A value on its way in: where its parts go, and how the caller's result is made from them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from tensorex.dtypes import dtype_named, is_string
from tensorex.errors import InvalidArgumentError, ResourceExhaustedError
from tensorex.frameworks import FRAMEWORKS
from tensorex.frameworks.base import Framework
from tensorex.memory.gpu import driver
from tensorex.memory.layouts import Layout
from tensorex.memory.markers import wait_until_ready
from tensorex.memory.regions import Region
from tensorex.memory.space import Space
from tensorex.outs import Out, Spot
from tensorex.strings import decode_strings, decode_text
from tensorex.threads import waiters
from tensorex.trees import decode_tree, substitute
from tensorex.v1.tensor_pb2 import Manifest, PartSpec


class Landing:
    """What a `recv` asked for, checked at the call."""

    def __init__(
        self, out: Any, device: Any, framework: str | None, key_gpu: int | None, *, full_key: bool
    ) -> None:
        """With a short name in place of a full key, the key's device may be the sender's choice."""
        if framework is not None and framework not in list(FRAMEWORKS):
            raise InvalidArgumentError(
                f"framework must be one of {', '.join(FRAMEWORKS)}, not {framework!r}"
            )
        chosen = self._framework = None if framework is None else FRAMEWORKS[framework]
        if chosen is not None and chosen.on_host and not chosen.installed:
            raise InvalidArgumentError(f"framework={framework!r}, but it is not installed")
        self._gpu = key_gpu if device is None else driver.parse_device(device)
        self._follows_sender = device is None and key_gpu is None and not full_key
        if chosen is not None and not (chosen.on_host if self._gpu is None else chosen.on_gpu):
            if device is not None:
                raise InvalidArgumentError(f"{framework} has no tensors on device {device!r}")
            self._gpu = 0 if chosen.on_gpu else None
        if chosen is not None and not chosen.on_gpu:
            self._follows_sender = False
        self._out = None if out is None else Out(out)
        if self._gpu is not None:
            driver.load_if_imported()
        # The caller's thread knows them, and the loop's may not.
        self._streams = {} if self._out else {f: f.streams() for f in FRAMEWORKS.values()}

    async def gpu_uuid(self) -> bytes:
        """The GPU that the value is known to be bound for, if any."""
        gpus = self._out.gpus if self._out else [] if self._gpu is None else [self._gpu]
        return (await driver.load(gpus)).uuids[gpus[0]] if gpus else b""

    async def plan(self, manifest: Manifest, senders_gpu: int | None, space: Space) -> Plan:
        """Decide where each part goes. A value that does not fit is refused here, untouched."""
        tree, specs = decode_tree(iter(manifest.nodes)), list(manifest.parts)
        spots = self._out.fit(tree, specs) if self._out else [[] for _ in specs]
        parts = [_Part(spec, places) for spec, places in zip(specs, spots, strict=True)]
        gpu = senders_gpu if self._follows_sender and senders_gpu is not None else self._gpu
        new = [part for part in parts if part.is_raw and not part.spots]
        if new and gpu is not None:
            await driver.load([gpu])
        for part in new:
            part.framework = await self._framework_for(part.spec, on_gpu=gpu is not None)
        if new and gpu is not None:
            try:
                await waiters.run(partial(self._allocate, new, gpu))
            except ResourceExhaustedError:
                await space.devices.make_room()
                await waiters.run(partial(self._allocate, new, gpu))
        if self._out:
            await wait_until_ready(self._out.pinned)
        return Plan(tree, parts, [await part.target(space) for part in parts], self._out)

    async def _framework_for(self, spec: PartSpec, *, on_gpu: bool) -> Framework:
        framework = self._framework or FRAMEWORKS.get(spec.framework)
        if framework is None or not framework.installed or not framework.lands(on_gpu=on_gpu):
            framework = FRAMEWORKS["cupy" if on_gpu else "numpy"]
        await framework.load()
        framework.check(dtype_named(spec.dtype))
        return framework

    def _allocate(self, parts: list[_Part], gpu: int) -> None:
        """From each framework's own allocator, which alone knows when kernels are done with it."""
        made: dict[Framework, list[tuple[_Part, Spot]]] = defaultdict(list)
        for part in parts:
            framework, spec = part.framework, part.spec
            stream = self._streams[framework].get(gpu)
            tensor = framework.empty(tuple(spec.shape), dtype_named(spec.dtype), gpu, stream)
            made[framework].append((part, Spot((), tensor, framework.describe(tensor))))
        for framework, pairs in made.items():
            framework.mark_new([spot.layout for _, spot in pairs], self._streams[framework])
            for part, spot in pairs:
                part.spots = [spot]


class _Part:
    framework: Framework

    def __init__(self, spec: PartSpec, spots: list[Spot]) -> None:
        self.spec, self.spots = spec, spots
        self.is_raw = bool(spec.dtype) and not is_string(dtype_named(spec.dtype))
        self._direct: Spot | None = None

    async def target(self, space: Space) -> Region | None:
        """Where the transport writes. None leaves that to it: it may have memory to hand over."""
        if not self.is_raw or not self.spots:
            return None
        self._direct = next((spot for spot in self.spots if spot.layout.strides is None), None)
        if self._direct is not None:
            return self._direct.layout.region()
        first = self.spots[0].layout
        return None if first.gpu is None else (await space.allocate([first.nbytes], [first.gpu]))[0]

    async def finish(self, region: Region, space: Space) -> Any:
        spec = self.spec
        if not spec.dtype:
            return decode_text(region.view()) if spec.framework == "str" else bytes(region.view())
        dtype, shape = dtype_named(spec.dtype), tuple(spec.shape)
        if not self.is_raw:
            strings = decode_strings(region.view(), dtype, shape)
            for spot in self.spots:
                spot.tensor[...] = strings
            return strings
        arrived = Layout(region.address, dtype, shape, None, region.keeper, region.gpu)
        for spot in self.spots:
            if spot is not self._direct:
                await space.rearrange(arrived, spot.layout)
        return self.spots[0].tensor if self.spots else self.framework.wrap(arrived)


class Plan:
    def __init__(
        self, tree: Any, parts: list[_Part], targets: list[Region | None], out: Out | None
    ) -> None:
        self._tree, self._parts, self.targets, self._out = tree, parts, targets, out

    async def finish(self, regions: Sequence[Region], space: Space) -> Any:
        """The caller's result, from the filled regions."""
        pairs = zip(self._parts, regions, strict=True)
        value = substitute(self._tree, [await part.finish(region, space) for part, region in pairs])
        return self._out.merge(value) if self._out else value
