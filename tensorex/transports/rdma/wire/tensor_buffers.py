"""The receiving end's tensor buffers: blocks of its pool, each posted for one value."""

from __future__ import annotations

from collections import deque
from contextlib import AsyncExitStack
from typing import NamedTuple

from tensorex.errors import TensorexError, TransportError
from tensorex.memory.allocator import SHARED_BLOCK_BYTES
from tensorex.memory.pool import round_up
from tensorex.memory.regions import Region
from tensorex.quantities import MIB
from tensorex.transports.rdma.device.spans import to_options
from tensorex.transports.rdma.wire.context import RdmaContext
from tensorex.transports.rdma.wire.jobs import Job, begin
from tensorex.transports.rdma.wire.rings import Kind, Outbox
from tensorex.transports.rdma.wire.windows import Grant, Windows
from tensorex.transports.wire import EagerData
from tensorex.v1.rdma_pb2 import RdmaNotice, RdmaWant

MAX_EAGER_BYTES = 16 * MIB  # beyond this, a READ's round trips are lost in the transfer
POSTED_BYTES = 16 * MIB  # in all, as far as the number of buffers allows
FEWEST, MOST = 2, 16
OVERSIZE = 4  # a buffer of this many times its value's size is much too large
SHRINK_AFTER = 16  # such values in a row


class _Buffer(NamedTuple):
    region: Region
    registered: AsyncExitStack
    grant: Grant


class TensorBuffers:
    """None is posted until the peer wants one, since most wires never carry cargo."""

    def __init__(self, rdma: RdmaContext, outbox: Outbox, windows: Windows) -> None:
        self._rdma, self._outbox, self._windows = rdma, outbox, windows
        self._size = 0  # of those to be posted
        self._posted: deque[_Buffer] = deque()
        self._revoking: deque[_Buffer] = deque()  # no other value may have their blocks yet
        self._much_smaller: list[int] = []
        self.job = Job()

    def on_want(self, want: RdmaWant) -> None:
        if not 0 < want.nbytes <= MAX_EAGER_BYTES:
            raise TransportError(f"the peer wants a tensor buffer of {want.nbytes} bytes")
        for _ in range(want.returned):
            self._take_oldest()
        if want.nbytes > self._size:
            self._rdma.counters.regrows += bool(self._size)
            self._resize(want.nbytes)
        self._replenish()

    def on_cargo(self, nbytes: int) -> EagerData:
        buffer = self._take_oldest()
        if not 0 < nbytes <= buffer.nbytes:
            raise TransportError(f"the peer wrote {nbytes} bytes to a buffer of {buffer.nbytes}")
        if nbytes * OVERSIZE > self._size:
            self._much_smaller.clear()
        else:
            self._much_smaller.append(nbytes)
            if len(self._much_smaller) == SHRINK_AFTER:
                self._resize(max(self._much_smaller))
        self._replenish()
        # Whoever keeps the value keeps the whole block.
        keepable = buffer.nbytes <= max(SHARED_BLOCK_BYTES, nbytes * OVERSIZE)
        return EagerData(buffer.slice(0, nbytes), keepable)

    def close(self) -> None:
        """The connection is gone, so the blocks may be reused."""
        self.job.cancel()
        self._size = 0
        self._revoking += self._posted
        self._posted.clear()
        while self._revoking:
            self._release_oldest()

    def _take_oldest(self) -> Region:
        if not self._posted:
            raise TransportError("the peer used a tensor buffer that was not posted")
        buffer = self._posted.popleft()
        self._revoking.append(buffer)
        self._windows.revoke(buffer.grant, self._release_oldest)
        return buffer.region

    def _release_oldest(self) -> None:
        begin(self._revoking.popleft().registered.aclose())
        self._replenish()

    def _resize(self, nbytes: int) -> None:
        # Four sizes to each doubling: values that creep up regrow seldom, and little is wasted.
        self._size = round_up(nbytes, 1 << max(0, nbytes.bit_length() - 3))
        self._much_smaller.clear()

    def _replenish(self) -> None:
        if self._lacks() and not self.job.running:
            self.job.start(self._post_enough())

    def _lacks(self) -> bool:
        # A peer that stalls the queue, and so the revocations, is posted no more.
        wanted = _how_many(self._size) if self._size and len(self._revoking) <= MOST else 0
        return len(self._posted) < wanted

    async def _post_enough(self) -> None:
        try:
            while self._lacks():
                await self._post()
        except TensorexError as error:
            self._size = 0
            self._tell(RdmaNotice(refused=str(error)))

    async def _post(self) -> None:
        region = (await self._rdma.allocator.pool.allocate(self._size)).region()
        async with AsyncExitStack() as registered:
            local = await registered.enter_async_context(
                self._rdma.exposed.registered([region], writing=True, local=True)
            )
            grant = self._windows.reserve(local)
            self._posted.append(_Buffer(region, registered.pop_all(), grant))
        self._windows.open(grant)
        self._tell(RdmaNotice(posted=to_options(0, grant.spans)))

    def _tell(self, notice: RdmaNotice) -> None:
        self._outbox.put(Kind.NOTICE, notice.SerializeToString())


def _how_many(size: int) -> int:
    return max(FEWEST, min(MOST, POSTED_BYTES // size))
