"""Pipelines the READs of many transfers on one connection."""

from __future__ import annotations

import asyncio
import itertools
from bisect import bisect_left
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from tensorex.concurrency import resolve
from tensorex.errors import TransportError
from tensorex.quantities import MIB
from tensorex.transports.rdma.device import verbs
from tensorex.transports.rdma.device.devices import Counters, Device
from tensorex.transports.rdma.device.queues import ChannelGroup, QueuePair
from tensorex.transports.rdma.device.verbs import ReadColumns
from tensorex.v1.rdma_pb2 import RdmaAddress

# Beside a busy thread the loop waits 5 ms for the GIL, and may do so several times in one turn.
IN_FLIGHT_SECONDS = 0.04  # at the link's rate
LEAST_IN_FLIGHT_BYTES = 64 * MIB
BATCHES_IN_FLIGHT = 8  # each is posted with one call, and answered by one completion
_BYTES_IN_GIGABIT = 125_000_000
# A READ whose target goes away half way may never complete, nor fail.
STALL_SECONDS = 30.0
_TRIAL_RESENDS, _LEAST_TRIAL_SECONDS = 3, 3.0
_EMPTY_READ = ReadColumns((0,), (0,), (0,), (0,), (0,))


class PathError(TransportError):
    """A connection broke or could not be made, which is no fault of the value's."""


class Reads:
    """The READs of one transfer, and how far they have been posted."""

    def __init__(self, columns: ReadColumns) -> None:
        self._columns = columns
        self.position = 0, 0  # the next READ, and how many of its bytes have been taken

    def __bool__(self) -> bool:
        return self.position[0] < len(self._columns.sizes)

    def take(self, most: int, most_bytes: int) -> ReadColumns:
        """The next few, of which the first and the last may be parts of longer ones."""
        first, taken = self.position
        here, local_keys, there, remote_keys, sizes = self._columns
        sizes = list(sizes[first : first + most])
        sizes[0] -= taken
        excess = 0
        if sum(sizes) > most_bytes:
            ends = list(itertools.accumulate(sizes))
            del sizes[bisect_left(ends, most_bytes) + 1 :]
            excess = ends[len(sizes) - 1] - most_bytes
            sizes[-1] -= excess
        end = first + len(sizes)
        self.position = (end - 1, self._columns.sizes[end - 1] - excess) if excess else (end, 0)
        here, there = here[first:end], there[first:end]
        if taken:
            here, there = [here[0] + taken, *here[1:]], [there[0] + taken, *there[1:]]
        return ReadColumns(here, local_keys[first:end], there, remote_keys[first:end], sizes)


@dataclass(eq=False)
class _Transfer:
    unposted: Reads
    ended: asyncio.Future[TransportError | None]
    batches: int = 0  # in flight


class _Batch(NamedTuple):
    label: int
    transfer: _Transfer
    position: tuple[int, int]  # from which its transfer resumes if it is recalled
    slots: int
    nbytes: int


class ReadQueue:
    """The reading end of a connection. Values take turns, a batch at a time.

    The stripes of one value go in order. Were they to end together, the NIC would stand idle while
    the next ones were asked for.
    """

    def __init__(
        self, device: Device, counters: Counters, group: ChannelGroup | None = None
    ) -> None:
        self._device, self._counters = device, counters
        self._loop = asyncio.get_running_loop()
        self._pair = QueuePair(device, self._collect, group=group)
        self.address = self._pair.address
        self.closed = False
        self._transfers: set[_Transfer] = set()
        self._turns: dict[object, deque[_Transfer]] = {}  # those with READs to post, by value
        self._posted: deque[_Batch] = deque()
        self._labels = itertools.count()
        in_flight = int(IN_FLIGHT_SECONDS * device.nic.rate * _BYTES_IN_GIGABIT)
        self._free_bytes = max(in_flight, LEAST_IN_FLIGHT_BYTES)
        self._batch_bytes = self._free_bytes // BATCHES_IN_FLIGHT
        self._free_slots = device.queue_depth
        # Half the queue at most, so that one batch runs while another is replaced.
        self._batch_slots = min(verbs.CHAIN_LENGTH, max(1, device.queue_depth // 2))
        self._timeout = max(STALL_SECONDS, 2 * device.settings.retry_seconds)
        self._progressed = 0.0
        self._watchdog: asyncio.TimerHandle | None = None

    def connect(self, peer: RdmaAddress) -> None:
        self._pair.connect(peer)
        self._batch_bytes = min(self._batch_bytes, self.address.max_message, peer.max_message)
        self._counters.connections += 1

    async def try_peer(self) -> None:
        """Raises unless the peer's device answers. Some devices would go on asking for ever."""
        usual, resend = self._timeout, self._device.settings.resend_seconds
        self._timeout = min(usual, max(_TRIAL_RESENDS * resend, _LEAST_TRIAL_SECONDS))
        await self.run(Reads(_EMPTY_READ))
        self._timeout = usual

    async def run(self, reads: Reads, stripe_of: object = None) -> None:
        """Do READs, and take them off `reads`. None is under way once this has ended.

        Some are left if the queue was closed on another transfer's account. `stripe_of` is any
        object that the stripes of one value have in common.
        """
        transfer = _Transfer(reads, self._loop.create_future())
        self._transfers.add(transfer)
        self._turns.setdefault(stripe_of or transfer, deque()).append(transfer)
        try:
            self._post()
            failure = await transfer.ended
        except asyncio.CancelledError:
            if transfer.batches:
                self.close()  # the only way to recall a READ
            raise
        finally:
            self._transfers.discard(transfer)
        if failure is not None:
            raise failure.reworded()

    def close(self, failure: str | None = None) -> None:
        """Stop every READ. The transfers fail if there is a `failure`, and else may resume."""
        if self.closed:
            return
        self.closed = True
        self._pair.close()
        if self._watchdog is not None:
            self._watchdog.cancel()
        while self._posted:
            batch = self._posted.pop()
            batch.transfer.unposted.position = batch.position
            batch.transfer.batches -= 1
        self._turns.clear()
        for transfer in self._transfers:
            resolve(transfer.ended, None if failure is None else PathError(failure))

    def _post(self) -> None:
        while self._turns and self._free_slots >= self._batch_slots and self._free_bytes > 0:
            line = self._turns.pop(value := next(iter(self._turns)))
            transfer = line.popleft()
            if transfer.ended.cancelled():
                if line:
                    self._turns[value] = line
                continue
            position = transfer.unposted.position
            reads = transfer.unposted.take(self._batch_slots, self._batch_bytes)
            sizes = reads.sizes
            batch = _Batch(next(self._labels), transfer, position, len(sizes), sum(sizes))
            if transfer.unposted:
                line.appendleft(transfer)
            if line:
                self._turns[value] = line
            if not self._posted:
                self._progressed = self._loop.time()
            self._posted.append(batch)
            self._account(batch, 1)
            try:
                with verbs.attempting("post a READ"):
                    if batch.nbytes:
                        self._counters.work_requests += batch.slots
                        verbs.post_reads(self._pair.handle, reads, batch.label)
                    else:
                        verbs.post_empty_read(self._pair.handle, batch.label)
            except TransportError as error:
                self.close(str(error))
        if self._posted and self._watchdog is None:
            self._watchdog = self._loop.call_later(self._timeout / 4, self._watch)

    def _account(self, batch: _Batch, change: int) -> None:
        batch.transfer.batches += change
        self._free_slots -= change * batch.slots
        self._free_bytes -= change * batch.nbytes

    def _collect(self) -> None:
        try:
            completions = self._pair.completions.take()
        except TransportError as error:
            return self.close(str(error))
        for completion in completions:
            if completion.status != verbs.IBV_WC_SUCCESS:
                return self._fail(completion.wr_id, completion.status)
            batch = self._posted.popleft()
            self._account(batch, -1)
            self._counters.completions += bool(batch.nbytes)
            self._device.bytes_received += batch.nbytes
            self._progressed = self._loop.time()
            if not batch.transfer.batches and not batch.transfer.unposted:
                resolve(batch.transfer.ended, None)
        self._post()

    def _fail(self, label: int, status: int) -> None:
        failure = self._pair.explain("a READ from", status)
        if status != verbs.IBV_WC_REM_ACCESS_ERR:
            return self.close(failure)
        # The holder withdrew one offer, which is no fault of the other transfers.
        culprits = [batch for batch in self._posted if batch.label == label]
        for batch in culprits or self._posted:
            resolve(batch.transfer.ended, TransportError(failure))
        self.close()

    def _watch(self) -> None:
        self._watchdog = None
        self._collect()  # a loop that was blocked may have completions waiting
        if self._posted and self._loop.time() - self._progressed > self._timeout:
            read = f"a READ from {self._pair.peer_name} on {self._device.name}"
            self.close(f"{read} made no progress for {self._timeout:.3g} s")
