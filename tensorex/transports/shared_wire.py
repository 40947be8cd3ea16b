"""The wire of `shm`: a Unix socket, with a ring of shared memory for eager data each way."""

from __future__ import annotations

import socket
from array import array
from collections import deque
from collections.abc import Sequence

from tensorex.errors import ProtocolError
from tensorex.memory.allocator import ALIGNMENT
from tensorex.memory.regions import MEMORY, Region
from tensorex.memory.slabs import SharedSlab
from tensorex.quantities import KIB, MIB
from tensorex.transports.socket_wire import SocketWire, eager_size, pack_header
from tensorex.transports.wire import EagerData

RING_BYTES = 16 * MIB
PAGE_BYTES = 64 * KIB
PAGES = RING_BYTES // PAGE_BYTES


class _Slot:
    """The owner of one value's pages in the peer's ring. When it dies they can be reused."""

    __slots__ = ("_emptied", "_page", "_slab")

    def __init__(self, slab: SharedSlab, page: int, emptied: deque[int]) -> None:
        self._slab, self._page, self._emptied = slab, page, emptied

    def allocation(self) -> None:
        return None

    def __del__(self) -> None:
        self._emptied.append(self._page)


class SharedWire(SocketWire):
    """Eager data goes through a shared ring: two copies in cache beat `process_vm_readv`.

    It also needs no claim afterwards. The header's first number is the page at which the eager data
    starts. The second counts the slots that this end has emptied: the frame ends with a byte for
    each, which is its first page.
    """

    def __init__(self, sock: socket.socket, slab: SharedSlab, *, half: int) -> None:
        super().__init__(sock)
        self._slab = slab
        self._outward = slab.address + half * RING_BYTES
        self._inward = slab.address + (1 - half) * RING_BYTES
        self._used = bytearray(PAGES)
        self._lengths = array("H", bytes(2 * PAGES))
        self._emptied: deque[int] = deque()

    def takes(self, regions: Sequence[Region]) -> bool:
        nbytes = eager_size(regions)
        return nbytes > 0 and bytes(-(-nbytes // PAGE_BYTES)) in self._used

    def send(self, frame: bytes, eager_data: Sequence[Region] = ()) -> None:
        if not (eager_data or self._emptied):
            return self._write(pack_header(len(frame), 0, 0, 0) + frame)
        nbytes, page = self._fill_slot(eager_data) if eager_data else (0, 0)
        emptied = bytearray()
        while self._emptied:
            emptied.append(self._emptied.popleft())
        frame += emptied
        self._write(pack_header(len(frame), nbytes, page, len(emptied)) + frame)

    def _fill_slot(self, eager_data: Sequence[Region]) -> tuple[int, int]:
        nbytes = eager_size(eager_data)
        pages = -(-nbytes // PAGE_BYTES)
        page = self._used.index(bytes(pages))  # the lowest is likeliest to be in cache
        self._used[page : page + pages], self._lengths[page] = b"\1" * pages, pages
        address = self._outward + page * PAGE_BYTES
        for region in eager_data:
            MEMORY[address : address + region.nbytes] = region.view()
            address += region.nbytes + -region.nbytes % ALIGNMENT
        return nbytes, page

    def _receive(self, frame: bytes, nbytes: int, first: int, second: int, rest: memoryview) -> int:
        if first * PAGE_BYTES + nbytes > RING_BYTES or second > len(frame):
            raise ProtocolError("a frame names pages that are not in the ring")
        if second:
            for page in frame[-second:]:
                self._used[page : page + self._lengths[page]] = bytes(self._lengths[page])
            frame = frame[:-second]
        eager = None
        if nbytes:
            slot = _Slot(self._slab, first, self._emptied)
            eager = EagerData(Region(self._inward + first * PAGE_BYTES, nbytes, slot), False)
        self._deliver(frame, eager)
        return 0
