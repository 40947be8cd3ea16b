"""A value on its way in: where its parts go, and how the caller's result is made from them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorex.dtypes import dtype_named, is_string
from tensorex.errors import InvalidArgumentError
from tensorex.frameworks import FRAMEWORKS
from tensorex.frameworks.base import Framework
from tensorex.memory.layouts import Layout
from tensorex.memory.regions import Region
from tensorex.memory.space import Space
from tensorex.outs import Out, Spot
from tensorex.strings import decode_strings, decode_text
from tensorex.trees import decode_tree, substitute
from tensorex.v1.tensor_pb2 import Manifest, PartSpec


class Landing:
    """What a `recv` asked for, checked at the call."""

    def __init__(self, out: Any, device: Any, framework: str | None) -> None:
        if framework is not None and framework not in list(FRAMEWORKS):
            raise InvalidArgumentError(
                f"framework must be one of {', '.join(FRAMEWORKS)}, not {framework!r}"
            )
        self._framework = None if framework is None else FRAMEWORKS[framework]
        if self._framework is not None and not self._framework.installed:
            raise InvalidArgumentError(f"framework={framework!r}, but it is not installed")
        if device is not None and str(device) != "cpu":
            raise InvalidArgumentError(f"device must be 'cpu', not {device!r}")
        self._out = None if out is None else Out(out)

    async def plan(self, manifest: Manifest) -> Plan:
        """Decide where each part goes. A value that does not fit is refused here, untouched."""
        tree, specs = decode_tree(iter(manifest.nodes)), list(manifest.parts)
        spots = self._out.fit(tree, specs) if self._out else [[] for _ in specs]
        parts = []
        for spec, places in zip(specs, spots, strict=True):
            part = _Part(spec, places)
            if part.is_raw and not places:
                part.framework = await self._framework_for(spec)
            parts.append(part)
        return Plan(tree, parts, self._out)

    async def _framework_for(self, spec: PartSpec) -> Framework:
        framework = self._framework or FRAMEWORKS.get(spec.framework)
        if framework is None or not framework.installed:
            framework = FRAMEWORKS["numpy"]
        await framework.load()
        framework.check(dtype_named(spec.dtype))
        return framework


class _Part:
    framework: Framework

    def __init__(self, spec: PartSpec, spots: list[Spot]) -> None:
        self.spec, self.spots = spec, spots
        self.is_raw = bool(spec.dtype) and not is_string(dtype_named(spec.dtype))
        packed = (spot for spot in spots if self.is_raw and spot.layout.strides is None)
        self.direct = next(packed, None)  # the transport writes straight into this one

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
            if spot is not self.direct:
                await space.rearrange(arrived, spot.layout)
        return None if self.spots else self.framework.wrap(arrived)


class Plan:
    def __init__(self, tree: Any, parts: list[_Part], out: Out | None) -> None:
        self._tree, self._parts, self._out = tree, parts, out
        # None leaves the choice to the delivery, which may have memory to hand over.
        self.targets = [part.direct.layout.region() if part.direct else None for part in parts]

    async def finish(self, regions: Sequence[Region], space: Space) -> Any:
        """The caller's result, from the filled regions."""
        pairs = zip(self._parts, regions, strict=True)
        value = substitute(self._tree, [await part.finish(region, space) for part, region in pairs])
        return self._out.merge(value) if self._out else value
