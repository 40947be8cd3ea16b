"""The simulated devices. SIMULATED_GPUS lists the visible ones, as CUDA_VISIBLE_DEVICES does."""

import ctypes
import math
import mmap
import os
import threading
import weakref
from collections import Counter

import numpy as np

from tensorex.errors import FailedPreconditionError
from tensorex.memory.gpu.cuda import DeviceAllocation, RemoteWrites
from tensorex.memory.gpu.library import out_of_memory
from tensorex.memory.slabs import new_memfd
from tests.simulated.arrays import Array
from tests.simulated.captures import Captures
from tests.simulated.memory import AddressSpace, Buffer, move_extents
from tests.simulated.streams import Event, Stream


class _Owner:
    """Frees an array's memory when the last view dies, whatever is still queued."""


class _Thread(threading.local):
    def __init__(self):
        self.streams = []  # the last is the current one


class SimulatedCuda:
    def __init__(self):
        visible = os.environ.get("SIMULATED_GPUS", "0,1").split(",")
        self.uuids = [name.encode().ljust(16, b"\0") for name in visible]
        self.memory, self.faults, self.calls = AddressSpace(), [], Counter()
        self.capacity, self.exportable = math.inf, True
        self.queued = Counter()  # "launches" of the kernel for extents, and "memcpys"
        self.api_calls = Counter()  # of CuPy and libcuda, but for those that reach no device
        self.is_instant = False  # an idle stream then does its work as it is queued
        self.allows_peer_access, self.peer_access = False, set()  # of (a GPU, the one it reaches)
        self.captures, self.pinned = Captures(), {}
        # With this a NIC can register device addresses, as through a peer-memory module.
        self.peer_memory, self._mapped = "SIMULATED_PEER_MEMORY" in os.environ, {}
        self.write_order = RemoteWrites.AFTER_FLUSH
        self._streams, self._defaults = weakref.WeakSet(), {}
        self.thread = _Thread()

    @property
    def used(self):
        return sum(buffer.nbytes for buffer in list(self.memory.buffers.values()) if buffer.own)

    def allocate(self, gpu, nbytes, exportable=True):
        if self.capacity < math.inf and self.used + nbytes > self.capacity:
            raise out_of_memory("simulated")
        return self.memory.add(Buffer(gpu, nbytes, exportable=exportable)).address

    def free(self, gpu, address):
        self.synchronize(gpu)
        self._recycle(address)

    def allocation(self, address):
        found = self.memory.find(address)
        return found and DeviceAllocation(found.address, found.nbytes, found.id, found.exportable)

    def pin(self, gpu, address, nbytes):
        assert address not in self.pinned
        self.pinned[address] = nbytes

    def unpin(self, gpu, address):
        del self.pinned[address]

    def new_stream(self, gpu, is_blocking=False, is_legacy=False):
        self._streams.add(stream := Stream(self, gpu, is_blocking, is_legacy))
        return stream

    def copy(self, gpu, stream, target, source, size):
        assert stream.gpu == gpu
        ends = [(address, self.memory.find(address)) for address in (source, target)]
        self.calls[self._kind_of_copy(source, target)] += size
        self.queued["memcpys"] += 1
        peers = {buffer.gpu for _, buffer in ends if buffer} - {gpu}
        if self.allows_peer_access and any((gpu, peer) not in self.peer_access for peer in peers):
            self.faults.append("a copy between two GPUs went through the host")
        stream.queue(lambda: self.move_bytes(ends, size))

    def copy_extents(self, gpu, stream, sources, targets, sizes):
        """The three columns are read only when the kernel runs."""
        assert stream.gpu == gpu
        self.queued["launches"] += 1

        def run():
            order = targets.argsort()
            assert ((targets + sizes)[order[:-1]] <= targets[order[1:]]).all(), "two threads race"
            read = self.memory.locate(gpu, sources, sizes)
            written = self.memory.locate(gpu, targets, sizes)
            self.calls["device bytes"] += int(sizes.sum())
            move_extents(read, written, sizes)
            is_live = (self.memory.find(each.address) is each for each, _, _ in read + written)
            assert all(is_live), "freed in mid-copy"

        stream.queue(run)

    def _kind_of_copy(self, *addresses):
        host = [address for address in addresses if not self.memory.is_device(address)]
        if not host:
            return "device bytes"
        # Another thread unpins, and could run during a collection that listing the items starts.
        pinned = any(0 <= host[0] - start < n for start, n in self.pinned.copy().items())
        return "pinned bytes" if pinned else "pageable bytes"

    def move_bytes(self, ends, size):
        assert all(self.memory.find(address) is was for address, was in ends), "freed in mid-copy"
        source, target = (self.memory.view(address, size) for address, _ in ends)
        target[:] = source

    def synchronize(self, gpu):
        _assert_off_the_loop()
        for stream in [each for each in list(self._streams) if each.gpu == gpu]:
            stream.finish()

    def new_event(self, gpu, *, interprocess=False):
        return Event(gpu, new_memfd(16) if interprocess else None)

    def record(self, event, stream):
        assert event.gpu == stream.gpu
        event.record(stream)

    def export_event(self, event):
        return f"{os.getpid()} {event.fd}".encode()

    def open_event(self, gpu, handle):
        self.calls["open_event"] += 1
        return Event(gpu, _open_foreign(*handle.split()))

    def export_memory(self, gpu, address):
        _assert_off_the_loop()
        buffer = self.memory.find(address)
        assert buffer.exportable
        inode = os.fstat(buffer.fd).st_ino
        return f"{os.getpid()} {buffer.fd} {inode} {self.uuids[gpu].hex()}".encode()

    def open_memory(self, gpu, handle):
        pid, number, inode, uuid = handle.decode().split()
        if uuid != self.uuids[gpu].hex() and not self.allows_peer_access:
            raise FailedPreconditionError("these GPUs have no peer access")
        fd = _open_foreign(pid, number)
        if (found := os.fstat(fd)).st_ino != int(inode):
            os.close(fd)
            raise FailedPreconditionError("the handle's memory was freed")
        self.calls["open_memory"] += 1
        return self.memory.add(Buffer(gpu, found.st_size, fd, exportable=False)).address

    def close_memory(self, gpu, address):
        self.calls["close_memory"] += 1
        self.memory.remove(address)

    def current_stream(self, gpu):
        if gpu not in self._defaults:
            self._defaults.setdefault(gpu, self.new_stream(gpu, is_legacy=True))
        chosen = (stream for stream in reversed(self.thread.streams) if stream.gpu == gpu)
        return next(chosen, self._defaults[gpu])

    def side_stream(self, gpu=0):
        return self.new_stream(gpu)

    def new_array(self, gpu, stream, shape, dtype):
        nbytes = max(1, math.prod(shape) * np.dtype(dtype).itemsize)
        address, owner = self.allocate(gpu, nbytes, self.exportable), _Owner()
        weakref.finalize(owner, self._recycle, address).atexit = False
        return self.array_over(gpu, address, shape, dtype, owner)

    def _recycle(self, address):
        """As a framework's allocator does, with no wait."""
        if nbytes := self._mapped.pop(address, 0):
            _map_at(address, nbytes, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
        self.memory.remove(address)

    def array_over(self, gpu, address, shape, dtype, owner):
        elements = self.memory.strided(address, shape, None, dtype)
        return Array(self, gpu, address, elements, dtype, owner)

    def pci_bus_id(self, gpu):
        return f"ffff:{gpu:02x}:00.0"

    def export_dma_buf(self, gpu, address, nbytes):
        """A file descriptor, but no dma-buf: only a driver can make one."""
        _assert_off_the_loop()
        assert address % mmap.PAGESIZE == nbytes % mmap.PAGESIZE == 0
        return os.dup(self.memory.find(address).fd)

    def sync_memory_operations(self, gpu, address):
        _assert_off_the_loop()
        buffer = self.memory.find(address)
        if self.peer_memory and buffer.address not in self._mapped:
            access = mmap.PROT_READ | mmap.PROT_WRITE
            _map_at(buffer.address, buffer.nbytes, access, mmap.MAP_SHARED, buffer.fd)
            self._mapped[buffer.address] = buffer.nbytes

    def flush_remote_writes(self, gpu):
        _assert_off_the_loop()
        assert self.write_order is RemoteWrites.AFTER_FLUSH
        self.calls["flush_remote_writes"] += 1


def _assert_off_the_loop():
    assert threading.current_thread() is not threading.main_thread(), "it blocks the loop"


def _map_at(address, nbytes, access, flags, fd):
    libc, map_fixed = ctypes.CDLL(None), 0x10
    libc.mmap.restype = ctypes.c_ssize_t
    where, size, offset = ctypes.c_void_p(address), ctypes.c_size_t(nbytes), ctypes.c_long(0)
    assert libc.mmap(where, size, access, flags | map_fixed, fd, offset) == address


def _open_foreign(pid, number):
    assert int(pid) != os.getpid(), "a process cannot open its own handle"
    try:
        return os.open(f"/proc/{int(pid)}/fd/{int(number)}", os.O_RDWR)
    except OSError as error:
        raise FailedPreconditionError("the handle is stale") from error
