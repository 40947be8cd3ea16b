"""A `recv` that acknowledges its value only once that is on disk."""

from __future__ import annotations

from collections.abc import Sequence

from tensorex.keys import Step
from tensorex.memory.regions import Region
from tensorex.values.destinations import Destination, NewTensors, Source
from tensorex_client.cli.files.destination import OutputFile
from tensorex_client.cli.files.flattening import Tensors
from tensorex_client.cli.files.meter import Meter
from tensorex_client.client import Client


class SavingClient(Client):
    async def save(
        self,
        name: str,
        destination: OutputFile,
        meter: Meter,
        *,
        src: str,
        step: Step,
        timeout: float | None,
    ) -> tuple[str, Tensors]:
        """Returns the worker that sent the value, and what was written."""
        route = self._route("recv", name, src, step)
        saving = _Saving(name, destination, meter)
        source, tensors = await self._runner.receive(route, saving, timeout, with_source=True)
        return source, tensors


class _Saving(Destination):
    def __init__(self, name: str, file: OutputFile, meter: Meter) -> None:
        self._name, self._file, self._meter = name, file, meter

    async def write(self, source: Source) -> Tensors:
        self._meter.begin("receiving")
        arrays = NewTensors(device=None, framework="numpy", key_gpu=None, is_full_key=True)
        return await self._file.save(await arrays.write(_Copied(source)), self._name)


class _Copied:
    """A source that keeps its memory: a value handed over would be lost if this process died."""

    destination_gpu: int | None = None

    def __init__(self, source: Source) -> None:
        self._source = source
        self.descriptor, self.scalars, self.allocator = (
            source.descriptor,
            source.scalars,
            source.allocator,
        )

    async def fill(self, targets: Sequence[Region | None]) -> list[Region]:
        return await self._source.fill(
            await self.allocator.complete(self.descriptor.sizes, targets)
        )

    async def claim(self) -> None:
        await self._source.claim()
