"""One path: its connections, its trial, and when it is worth another after a failure."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from tensorex.concurrency import outlast, run_all
from tensorex.errors import TensorexError, TransportError
from tensorex.quantities import MIB
from tensorex.transports.open_files import check_spare_files
from tensorex.transports.rdma.device.devices import MAX_DEVICES, Device
from tensorex.transports.rdma.device.queues import find_route
from tensorex.transports.rdma.device.verbs import ReadColumns
from tensorex.transports.rdma.paths.matching import DevicePair
from tensorex.transports.rdma.paths.reads import PathError, ReadQueue, Reads
from tensorex.v1.rdma_pb2 import RdmaAddress, RdmaConnect

# Small reads have the first connection to themselves, so that they wait behind no large one.
# A large one is halved between the other two, since one does not fill the fastest NICs.
SMALL_READ_BYTES = 8 * MIB
_SMALL, _LARGE = 0, (1, 2)
RETRY_SECONDS = 10.0
_MOST_DOUBLINGS = 6
OVERDUE_SECONDS = 0.25  # a sound path answers in microseconds, so other trials may then begin


class PathContext(NamedTuple):
    """What a path needs of its manager."""

    new_queue: Callable[[Device], ReadQueue]
    ask: Callable[[RdmaConnect], Awaitable[RdmaAddress]]
    ping: Callable[[], Awaitable[None]]
    on_change: Callable[[Path], None]  # it works, has failed, or its trial is overdue


class Path:
    def __init__(self, devices: DevicePair, device: Device, context: PathContext) -> None:
        self.devices, self.device, self._context = devices, device, context
        self.works = self.has_worked = False
        self.failure: str | None = None
        self.failed_at = -math.inf
        self.is_on_trial = self.is_overdue = False
        self.is_newly_broken = False  # until someone has logged it
        self._strikes = 0
        self._queues: dict[int, ReadQueue] = {}
        self._connecting = {number: asyncio.Lock() for number in (_SMALL, *_LARGE)}

    @property
    def is_due(self) -> bool:
        """Whether a path that has failed is worth another trial.

        The wait doubles with each strike. A strike is a break since the last large read, which
        stalled a transfer, or a failed trial of a path that has never worked and may never do.
        """
        doublings = min(max(self._strikes - 1, 0), _MOST_DOUBLINGS)
        return time.monotonic() > self.failed_at + RETRY_SECONDS * (1 << doublings)

    async def run_trial(self, *, is_extra: bool) -> None:
        """The caller has set `is_on_trial`. `is_extra` says that another works, or is on trial."""
        watching = asyncio.create_task(self._fall_overdue())
        try:
            if is_extra:
                check_spare_files()
            await (await self._connected(_SMALL)).try_peer()
        except Exception as error:
            self._strikes += not self.has_worked
            self._fail(str(error))
            if not isinstance(error, TensorexError | OSError):
                raise
        else:
            if not self.has_worked:
                self._strikes = 0
            self.works = self.has_worked = True
            self.failure, self.is_newly_broken = None, False
        finally:
            watching.cancel()
            self.is_on_trial = self.is_overdue = False
            self._context.on_change(self)
            await outlast([watching])

    async def read(self, columns: ReadColumns, nbytes: int, stripe_of: object) -> None:
        """Raises PathError if another path might do better. No READ outlasts the call."""
        reads, read_on = Reads(columns), partial(self._read_on, stripe_of=stripe_of)
        try:
            if nbytes <= SMALL_READ_BYTES:
                return await read_on(_SMALL, reads)
            first_half = Reads(reads.take(len(columns.sizes), nbytes // 2))
            await run_all(map(read_on, _LARGE, (first_half, reads)))
            self._strikes = 0
        except PathError as error:
            if self.works:
                self._strikes, self.is_newly_broken = self._strikes + 1, True
                self._fail(str(error))
                self._context.on_change(self)
            raise

    async def _read_on(self, number: int, reads: Reads, stripe_of: object) -> None:
        while reads:
            if not self.works:
                raise PathError(self.failure)
            await (await self._connected(number)).run(reads, stripe_of)

    def close(self, reason: str) -> None:
        self.works, self.failure = False, reason
        while self._queues:
            self._queues.popitem()[1].close(reason)

    def _fail(self, reason: str) -> None:
        self.failed_at = time.monotonic()
        self.close(reason)

    async def _fall_overdue(self) -> None:
        """A peer whose loop is merely busy would be as slow on every other path."""
        with suppress(TensorexError):
            await asyncio.sleep(OVERDUE_SECONDS / 2)
            await self._context.ping()
            await asyncio.sleep(OVERDUE_SECONDS / 2)
            self.is_overdue = True
            self._context.on_change(self)

    async def _connected(self, number: int) -> ReadQueue:
        """A connection, which is made anew if it has been closed."""
        async with self._connecting[number]:
            if (queue := self._queues.get(number)) and not queue.closed:
                return queue
            if not (self.works or (self.is_on_trial and number == _SMALL)):
                raise PathError(self.failure)
            try:
                return await self._connect(number)
            except TransportError as error:
                if number == _SMALL or self.device.port is None:
                    raise PathError(str(error)) from None
        return await self._connected(_SMALL)  # either end may lack the room for another

    async def _connect(self, number: int) -> ReadQueue:
        if number != _SMALL:
            check_spare_files()
        queue = self._queues[number] = self._context.new_queue(self.device)
        question = RdmaConnect(
            reader_device=self.devices.reader + number * MAX_DEVICES,
            holder_device=self.devices.holder,
            address=queue.address,
        )
        try:
            peer = await self._context.ask(question)
            await find_route(self.device, peer)
            if queue.closed:
                raise TransportError(self.failure or "the connection failed as it was being made")
            queue.connect(peer)
        except BaseException:
            queue.close()
            raise
        return queue
