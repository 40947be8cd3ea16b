"""The CUDA calls that tensorex makes itself. A GPU is this process's index for it.

Most go through CuPy. A call goes to the driver library if CuPy lacks it, or would hold the GIL
while it waits for the device. Calls marked "blocks" belong on a thread.
"""

from __future__ import annotations

import ctypes
import logging
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from enum import Enum, auto
from time import monotonic
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tensorex.dtypes import DType
from tensorex.errors import FailedPreconditionError, TensorexError
from tensorex.memory.extents import Int64s
from tensorex.memory.gpu import kernel
from tensorex.memory.gpu.library import failure, load_library, out_of_memory
from tensorex.memory.layouts import Layout, address_of
from tensorex.memory.slabs import on_death

log = logging.getLogger("tensorex")

_NOT_READY, _ALREADY_ENABLED = 600, 704
_PORTABLE = _LAZY_PEER_ACCESS = 1
_BUFFER_ID, _IPC_CAPABLE, _RANGE_START, _RANGE_SIZE = 7, 10, 11, 12
_ATTRIBUTES = (ctypes.c_int * 4)(_RANGE_START, _RANGE_SIZE, _BUFFER_ID, _IPC_CAPABLE)
_SYNC_MEMOPS, _DMA_BUF_FD = 6, 1
_FLUSH_OPTIONS, _WRITES_ORDERING = 117, 118
_FLUSH_FROM_HOST, _CURRENT_CONTEXT = 1, 0
_OWNER, _ALL_DEVICES = 100, 200
_LEAST_TABLE_BYTES = 1 << 18


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


class DeviceAllocation(NamedTuple):
    address: int
    nbytes: int
    id: int  # never repeats in a process, as an address does
    exportable: bool  # by CUDA IPC; memory from cuMemMap or a stream-ordered pool is not


class RemoteWrites(Enum):
    """When kernels see what another PCI device has written to a GPU."""

    AT_ONCE = auto()
    AFTER_FLUSH = auto()
    UNORDERED = auto()


@dataclass(eq=False)
class Event:
    gpu: int
    handle: int
    cuda: Cuda

    def done(self) -> bool:
        return self.cuda.is_done(self)


class _Mark(Event):
    """It is recorded only once, so CUDA need not be asked again after it has passed."""

    _has_passed = False

    def done(self) -> bool:
        self._has_passed = self._has_passed or super().done()
        return self._has_passed


class Cuda:
    def __init__(self) -> None:
        """Blocks, while CuPy is imported. No context is made until a GPU is used."""
        try:
            import cupy
        except ImportError as error:
            raise FailedPreconditionError(
                "GPU tensors need CuPy: install tensorex with its extra `cuda12` or `cuda13`, "
                "whichever the driver supports"
            ) from error
        self._cupy, self._runtime = cupy, cupy.cuda.runtime
        try:
            self._library = load_library()
            self._call, self._device = self._library.call, self._library.device
            self.uuids = [self._uuid(gpu) for gpu in range(self._runtime.getDeviceCount())]
        except (OSError, RuntimeError, TensorexError) as error:
            raise FailedPreconditionError(
                f"no GPU can be used ({error}): check that `nvidia-smi` works, and "
                "CUDA_VISIBLE_DEVICES, or receive with device='cpu'"
            ) from error
        self._idle_events: list[list[int]] = [[] for _ in self.uuids]
        self._peers_tried: set[tuple[int, int]] = set()
        self._peering = threading.Lock()
        self._kernels: dict[int, Any] = {}
        # The user may have given CuPy an allocator that knows nothing of tensorex's streams.
        self._tables = cupy.cuda.MemoryPool()

    def _uuid(self, gpu: int) -> bytes:
        uuid = ctypes.create_string_buffer(16)
        self._call("cuDeviceGetUuid_v2", uuid, self._device(gpu))
        return uuid.raw

    @contextmanager
    def _on(self, gpu: int) -> Iterator[None]:
        try:
            with self._library.on(gpu):
                yield
        except (self._runtime.CUDARuntimeError, self._cupy.cuda.driver.CUDADriverError) as error:
            raise failure(error.status, str(error)) from None
        except self._cupy.cuda.memory.OutOfMemoryError as error:
            raise out_of_memory(str(error)) from None

    def allocate(self, gpu: int, nbytes: int) -> int:
        """Blocks. Plain cudaMalloc, since that can be exported."""
        with self._on(gpu):
            return int(self._runtime.malloc(nbytes))

    def free(self, gpu: int, address: int) -> None:
        """Blocks until the device is idle."""
        with self._on(gpu):
            self._runtime.free(address)

    def allocation(self, address: int) -> DeviceAllocation | None:
        """The live allocation that holds an address."""
        values = [ctypes.c_uint64() for _ in _ATTRIBUTES]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        where = ctypes.c_uint64(address)
        with self._library.on(next(iter(self._library.contexts), None)):
            self._call("cuPointerGetAttributes", len(values), _ATTRIBUTES, pointers, where)
        start, nbytes, buffer_id, exportable = (value.value for value in values)
        return DeviceAllocation(start, nbytes, buffer_id, bool(exportable)) if nbytes else None

    def pin(self, gpu: int, address: int, nbytes: int) -> None:
        """Blocks. The host memory is then pinned for every GPU."""
        with self._on(gpu):
            self._runtime.hostRegister(address, nbytes, _PORTABLE)

    def unpin(self, gpu: int, address: int) -> None:
        """Blocks."""
        with self._on(gpu):
            self._runtime.hostUnregister(address)

    def new_stream(self, gpu: int) -> Any:
        """A stream that does not wait for the default one. Its `ptr` is the handle."""
        with self._on(gpu):
            return self._cupy.cuda.Stream(non_blocking=True)

    def enable_peer_access(self, gpu: int, peer: int) -> None:
        """Blocks, the first time. Without it, a GPU copies from its peer through the host."""
        with self._peering:
            if (gpu, peer) in self._peers_tried:
                return
            self._peers_tried.add((gpu, peer))
            is_possible, devices = ctypes.c_int(), (self._device(gpu), self._device(peer))
            try:
                with self._on(gpu):
                    self._call("cuDeviceCanAccessPeer", ctypes.byref(is_possible), *devices)
                    # The runtime would keep "already enabled" as an error for PyTorch to find.
                    if is_possible.value:
                        context = self._library.context(peer)
                        self._call("cuCtxEnablePeerAccess", context, 0, allowed=_ALREADY_ENABLED)
            except TensorexError as error:
                log.warning("cuda:%d copies from cuda:%d through the host: %s", gpu, peer, error)

    def copy(self, gpu: int, stream: Any, moves: Iterable[tuple[int, int, int]]) -> None:
        """Queue copies of (target, source, size). Blocks if host memory is not pinned."""
        with self._on(gpu):
            for target, source, size in moves:
                self._runtime.memcpyAsync(
                    target, source, size, self._runtime.memcpyDefault, stream.ptr
                )

    def copy_extents(
        self, gpu: int, stream: Any, sources: Int64s, targets: Int64s, sizes: Int64s
    ) -> None:
        """Make any number of copies within one GPU, by one kernel. Blocks until the stream is idle.

        No target may overlap another, or a source.
        """
        if not len(sizes):
            return
        table, blocks = kernel.plan_launch(sources, targets, sizes)
        runtime = self._runtime
        with self._on(gpu), ExitStack() as stack:
            launch = self._kernels.get(gpu) or self._kernels.setdefault(gpu, self._compile())
            # Few sizes, so that the pool reuses its memory: freeing it would wait for the device.
            nbytes = max(_LEAST_TABLE_BYTES, 1 << (table.nbytes - 1).bit_length())
            uploaded = self._tables.malloc(nbytes)
            # Both copies of the table must outlive the work that reads them, even after an error.
            stack.callback(runtime.streamSynchronize, stream.ptr)
            runtime.memcpyAsync(
                uploaded.ptr, address_of(table), table.nbytes, runtime.memcpyDefault, stream.ptr
            )
            with stream:
                arguments = np.uint64(uploaded.ptr), np.int64(len(sizes))
                launch((blocks,), (kernel.THREADS,), arguments)

    def _compile(self) -> Any:
        """For the current GPU."""
        compiled = self._cupy.RawKernel(kernel.SOURCE, kernel.NAME)
        try:
            compiled.compile()
        except (OSError, RuntimeError, self._cupy.cuda.compiler.CompileException) as error:
            raise FailedPreconditionError(
                f"CuPy cannot compile the kernel that copies Blocks ({error}): install its extra "
                "`ctk`, or gather the blocks into a contiguous tensor"
            ) from error
        return compiled

    def rearrange(self, stream: Any, source: Layout, target: Layout) -> None:
        """Queue a strided copy within one GPU. Blocks, the first time, to compile a kernel."""
        assert source.gpu is not None
        with self._on(source.gpu), stream:
            arrays = self._opaque(target), self._opaque(source)
            try:
                self._cupy.copyto(*arrays)
            except (RuntimeError, self._cupy.cuda.compiler.CompileException) as error:
                raise FailedPreconditionError(
                    f"CuPy cannot run a strided copy ({error}): install its extra `ctk`, or make "
                    "the tensor contiguous"
                ) from error

    def _opaque(self, layout: Layout) -> Any:
        size = layout.dtype.itemsize
        interface = {
            "version": 3,
            "shape": layout.shape,
            "strides": layout.strides,
            "typestr": "<c16" if size == 16 else f"<u{size}",
            "data": (layout.address, False),
        }
        return self._cupy.asarray(SimpleNamespace(__cuda_array_interface__=interface))

    def synchronize(self, gpu: int, stream: Any) -> None:
        """Blocks until a stream is idle."""
        with self._on(gpu):
            self._runtime.streamSynchronize(stream.ptr)

    def poll(self, gpu: int, stream: Any, deadline: float) -> bool:
        """Whether a stream is idle, or becomes so by a deadline of `monotonic`."""
        handle = ctypes.c_void_p(stream.ptr)
        with self._library.on(gpu):
            while not self._call("cuStreamQuery", handle, allowed=_NOT_READY):
                if monotonic() >= deadline:
                    return False
        return True

    def mark(self, gpu: int, stream: Any) -> Event:
        """An event behind the work that is queued on a stream, which may be the caller's."""
        runtime, idle = self._runtime, self._idle_events[gpu]
        with self._on(gpu):
            self._library.check_stream(stream.ptr)
            try:
                handle = idle.pop()
            except IndexError:
                handle = runtime.eventCreateWithFlags(runtime.eventDisableTiming)
            on_death(event := _Mark(gpu, handle, self), idle.append, handle)
            runtime.eventRecord(handle, stream.ptr)
        return event

    def new_ipc_event(self, gpu: int) -> Event:
        runtime = self._runtime
        flags = runtime.eventDisableTiming | runtime.eventInterprocess
        with self._on(gpu):
            return self._own_event(gpu, runtime.eventCreateWithFlags(flags))

    def _own_event(self, gpu: int, handle: int) -> Event:
        event = Event(gpu, handle, self)
        on_death(event, self._destroy_event, gpu, handle)
        return event

    def _destroy_event(self, gpu: int, handle: int) -> None:
        with suppress(TensorexError), self._on(gpu):  # fails if the context has failed
            self._runtime.eventDestroy(handle)

    def record(self, event: Event, stream: Any) -> None:
        with self._on(event.gpu):
            self._runtime.eventRecord(event.handle, stream.ptr)

    def wait(self, gpu: int, stream: Any, event_handle: int) -> None:
        """Make a stream's later work follow an event, which may be another GPU's."""
        with self._on(gpu):
            self._runtime.streamWaitEvent(stream.ptr, event_handle)

    def is_done(self, event: Event) -> bool:
        with self._library.on(event.gpu):
            return self._call("cuEventQuery", ctypes.c_void_p(event.handle), allowed=_NOT_READY)

    def export_event(self, event: Event) -> bytes:
        with self._on(event.gpu):
            return bytes(self._runtime.ipcGetEventHandle(event.handle))

    def open_event(self, gpu: int, handle: bytes) -> Event:
        with self._on(gpu):
            return self._own_event(gpu, self._runtime.ipcOpenEventHandle(handle))

    def export_memory(self, gpu: int, allocation: DeviceAllocation) -> bytes:
        """Blocks."""
        handle = _IpcHandle()
        with self._on(gpu):
            self._call(
                "cuIpcGetMemHandle", ctypes.byref(handle), ctypes.c_uint64(allocation.address)
            )
        return bytes(handle)

    def open_memory(self, gpu: int, handle: bytes) -> int:
        """Blocks. `gpu` must be the memory's own, or able to reach it as a peer."""
        address, wrapped = ctypes.c_uint64(), _IpcHandle.from_buffer_copy(handle)
        with self._on(gpu):
            self._call("cuIpcOpenMemHandle_v2", ctypes.byref(address), wrapped, _LAZY_PEER_ACCESS)
        return address.value

    def close_memory(self, gpu: int, address: int) -> None:
        """Blocks."""
        with self._on(gpu):
            self._call("cuIpcCloseMemHandle", ctypes.c_uint64(address))

    def current_stream(self, gpu: int) -> Any:
        """CuPy's, on this thread."""
        return self._cupy.cuda.get_current_stream(gpu)

    def new_array(self, gpu: int, stream: Any, shape: tuple[int, ...], dtype: DType) -> Any:
        """Blocks. A CuPy array from CuPy's own allocator, for use on a stream."""
        with self._on(gpu), stream or self._cupy.cuda.Stream.null:
            return self._cupy.empty(shape, dtype)

    def array_over(self, layout: Layout) -> Any:
        """A CuPy array over packed memory, which it keeps alive."""
        assert layout.gpu is not None
        cuda = self._cupy.cuda
        with self._on(layout.gpu):
            memory = cuda.UnownedMemory(layout.address, layout.nbytes, layout.owner, layout.gpu)
            return self._cupy.ndarray(layout.shape, layout.dtype, cuda.MemoryPointer(memory, 0))

    def driver_version(self) -> str:
        """The newest CUDA that the driver supports."""
        version = ctypes.c_int()
        self._call("cuDriverGetVersion", ctypes.byref(version))
        return f"{version.value // 1000}.{version.value % 1000 // 10}"

    def name(self, gpu: int) -> str:
        text = ctypes.create_string_buffer(256)
        self._call("cuDeviceGetName", text, len(text), self._device(gpu))
        return text.value.decode(errors="replace")

    def pci_bus_id(self, gpu: int) -> str:
        """As sysfs spells it."""
        text = ctypes.create_string_buffer(32)
        self._call("cuDeviceGetPCIBusId", text, len(text), self._device(gpu))
        return text.value.decode().lower()

    def export_dma_buf(self, gpu: int, address: int, nbytes: int) -> int:
        """Blocks. A dma-buf for whole host pages of an allocation. The caller closes its fd."""
        fd = ctypes.c_int(-1)
        with self._on(gpu):
            self._call(
                "cuMemGetHandleForAddressRange",
                ctypes.byref(fd),
                ctypes.c_uint64(address),
                ctypes.c_size_t(nbytes),
                _DMA_BUF_FD,
                ctypes.c_ulonglong(0),
            )
        return fd.value

    def sync_memory_operations(self, gpu: int, address: int) -> None:
        """Blocks. Synchronous copies to this allocation then end before they return."""
        enabled, where = ctypes.c_uint(1), ctypes.c_uint64(address)
        with self._on(gpu):
            self._call("cuPointerSetAttribute", ctypes.byref(enabled), _SYNC_MEMOPS, where)

    def remote_writes(self, gpu: int) -> RemoteWrites:
        ordering = self._attribute(gpu, _WRITES_ORDERING)
        # Ordering for the owner alone is worth a flush, since another GPU may read the result.
        if ordering < _ALL_DEVICES and self._attribute(gpu, _FLUSH_OPTIONS) & _FLUSH_FROM_HOST:
            return RemoteWrites.AFTER_FLUSH
        return RemoteWrites.AT_ONCE if ordering >= _OWNER else RemoteWrites.UNORDERED

    def flush_remote_writes(self, gpu: int) -> None:
        """Blocks."""
        with self._on(gpu):
            self._call("cuFlushGPUDirectRDMAWrites", _CURRENT_CONTEXT, _ALL_DEVICES)

    def _attribute(self, gpu: int, attribute: int) -> int:
        value = ctypes.c_int()
        self._call("cuDeviceGetAttribute", ctypes.byref(value), attribute, self._device(gpu))
        return value.value
