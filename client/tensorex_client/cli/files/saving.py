"""A `recv` that acknowledges its value only once that is on disk."""

from __future__ import annotations

from collections.abc import Sequence

from tensorex.keys import Step, check_step
from tensorex.memory.regions import Region
from tensorex.protocol.routes import Route
from tensorex.values.destinations import Destination, Source
from tensorex.values.payloads import Payload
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
        route = Route("recv", [self._key_from(name, src, wildcard=True)], check_step(step))
        saving = _Saving(name, destination, meter)
        source, tensors = await self._recv(route, saving, timeout, with_source=True)
        return source, tensors


class _Saving(Destination):
    def __init__(self, name: str, destination: OutputFile, meter: Meter) -> None:
        super().__init__(out=None, device=None, framework="numpy", key_gpu=None, full_key=True)
        self._name, self._destination, self._meter = name, destination, meter

    def write_now(self, payload: Payload, senders_gpu: int | None) -> None:
        """That short cut would acknowledge without `land`."""

    async def land(self, source: Source) -> Tensors:
        self._meter.begin("receiving")
        return await self._destination.save(await super().land(_Copied(source)), self._name)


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
