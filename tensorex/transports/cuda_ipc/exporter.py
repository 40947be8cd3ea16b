"""The holder's side: handles for its allocations, and events behind its callers' streams."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from tensorex.errors import FailedPreconditionError, NeedsStagingError
from tensorex.memory.gpu.cuda import DeviceAllocation, Event
from tensorex.memory.gpu.driver import cuda
from tensorex.memory.ready_events import ReadyEvent
from tensorex.memory.regions import Region
from tensorex.threads import waiters
from tensorex.v1.cuda_ipc_pb2 import CudaIpcOptions

MAX_HANDLES = 16_384
MAX_GATES = 16


@dataclass(eq=False)
class _Gate:
    """An IPC event, with a stream on which to put it behind other events."""

    stream: Any
    event: Event
    handle: bytes
    in_use: bool = False


class Exporter:
    def __init__(self) -> None:
        self._handles: OrderedDict[int, bytes] = OrderedDict()
        self._gates: list[_Gate] = []

    async def describe(self, regions: Sequence[Region], options: CudaIpcOptions) -> None:
        places: dict[DeviceAllocation, int] = {}
        for region in regions:
            assert region.gpu is not None
            found = cuda().allocation(region.address)
            if found is None or not found.exportable:
                raise NeedsStagingError("the memory cannot be exported")
            if found not in places:
                places[found] = len(places)
                options.allocations.add(
                    id=found.id,
                    address=found.address,
                    size=found.nbytes,
                    gpu=cuda().uuids[region.gpu],
                    handle=self._handles.get(found.id) or await self._export(region.gpu, found),
                )
            options.piece_allocations.append(places[found])
            options.piece_offsets.append(region.address - found.address)

    async def _export(self, gpu: int, allocation: DeviceAllocation) -> bytes:
        try:
            handle = await waiters.run(partial(cuda().export_memory, gpu, allocation))
        except FailedPreconditionError as error:
            raise NeedsStagingError(str(error)) from error
        self._handles[allocation.id] = handle
        if len(self._handles) > MAX_HANDLES:
            self._handles.popitem(last=False)
        return handle

    def free_gate(self, gpu: int) -> _Gate | None:
        for gate in self._gates:
            if not gate.in_use and gate.event.gpu == gpu and gate.event.done():
                return gate
        if len(self._gates) == MAX_GATES:
            return None
        event = cuda().new_event(gpu, interprocess=True)
        self._gates.append(_Gate(cuda().new_stream(gpu), event, cuda().export_event(event)))
        return self._gates[-1]

    @staticmethod
    @contextmanager
    def behind(gate: _Gate, markers: Sequence[ReadyEvent]) -> Iterator[bytes]:
        """The handle of an event that is done once all the markers are."""
        for marker in markers:
            cuda().wait(gate.event.gpu, gate.stream, marker.handle)
        cuda().record(gate.event, gate.stream)
        gate.in_use = True
        try:
            yield gate.handle
        finally:
            gate.in_use = False
