"""As much of CuPy and of libcuda as tensorex calls, on the simulated GPU."""

import ctypes
import threading
import weakref
from contextlib import nullcontext
from functools import wraps
from types import SimpleNamespace

import numpy as np

from tensorex.errors import FailedPreconditionError, ResourceExhaustedError
from tensorex.memory.gpu.cuda import RemoteWrites
from tests.simulated.streams import EVENTS, STREAMS

# From cuda.h.
INVALID_VALUE, OUT_OF_MEMORY, NOT_READY, ALREADY_ENABLED, IMPLICIT = 1, 2, 600, 704, 906
BUFFER_ID, IPC_CAPABLE, RANGE_START, RANGE_SIZE = 7, 10, 11, 12
FLUSH_OPTIONS, WRITES_ORDERING = 117, 118
INTERPROCESS = 4
_CONTEXTS = 1 << 40  # a context is this plus its GPU, so that it does not fit a C int


class CudaError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"simulated error {status}")
        self.status = status


class _Current(threading.local):
    def __init__(self):
        self.gpus = []  # those of the contexts that this thread has pushed


_current = _Current()


def _in_context(method):
    """A call that is counted, and is given the current GPU.

    Another thread could be capturing at any time, so it is a fault to make one unless relaxed.
    """

    @wraps(method)
    def call(self, *arguments, **options):
        name, cuda = method.__name__, self.cuda
        cuda.api_calls[name] += 1
        cuda.captures.meet(name)
        if not cuda.captures.is_relaxed:
            cuda.faults.append(f"{name} would break another thread's capture")
        return method(self, _current.gpus[-1], *arguments, **options)

    return call


class Driver:
    """Takes what ctypes would, and returns a status."""

    def __init__(self, cuda):
        self._functions = _DriverFunctions(cuda)

    def __getattr__(self, name):
        function = getattr(self._functions, name)

        def call(*arguments):
            assert all(abs(each) < 1 << 31 for each in arguments if isinstance(each, int)), name
            try:
                return function(*(getattr(each, "_obj", each) for each in arguments)) or 0
            except FailedPreconditionError:
                return INVALID_VALUE

        setattr(self, name, call)
        return call


class _DriverFunctions:
    def __init__(self, cuda):
        self.cuda = cuda

    def cuInit(self, flags):
        pass

    def cuGetErrorName(self, status, text):
        text.value = b"CUDA_ERROR_SIMULATED"

    def cuDriverGetVersion(self, version):
        version.value = 0

    def cuDeviceGet(self, device, gpu):
        device.value = gpu

    def cuDeviceGetUuid_v2(self, uuid, device):
        uuid.raw = self.cuda.uuids[device.value]

    def cuDeviceGetName(self, text, size, device):
        text.value = b"a simulated GPU"

    def cuDeviceGetPCIBusId(self, text, size, device):
        text.value = self.cuda.pci_bus_id(device.value).upper().encode()

    def cuDeviceGetAttribute(self, value, attribute, device):
        order = self.cuda.write_order
        value.value = {
            FLUSH_OPTIONS: order is RemoteWrites.AFTER_FLUSH,
            WRITES_ORDERING: 200 * (order is RemoteWrites.AT_ONCE),
        }[attribute]

    def cuDeviceCanAccessPeer(self, answer, device, peer):
        answer.value = self.cuda.allows_peer_access

    def cuDevicePrimaryCtxRetain(self, context, device):
        context.value = _CONTEXTS + device.value

    def cuCtxPushCurrent_v2(self, context):
        _current.gpus.append(context.value - _CONTEXTS)

    def cuCtxPopCurrent_v2(self, context):
        _current.gpus.pop()

    def cuThreadExchangeStreamCaptureMode(self, mode):
        captures = self.cuda.captures
        mode.value, captures.thread.mode = captures.thread.mode, mode.value

    @_in_context
    def cuCtxEnablePeerAccess(self, gpu, context, flags):
        assert self.cuda.allows_peer_access
        if (pair := (gpu, context.value - _CONTEXTS)) in self.cuda.peer_access:
            return ALREADY_ENABLED
        self.cuda.peer_access.add(pair)

    @_in_context
    def cuStreamIsCapturing(self, gpu, handle, status):
        stream = STREAMS[handle.value]
        if self.cuda.captures.blocking(stream):
            return IMPLICIT
        status.value = stream.capture is not None

    @_in_context
    def cuStreamQuery(self, gpu, handle):
        return 0 if STREAMS[handle.value].is_idle else NOT_READY

    @_in_context
    def cuEventQuery(self, gpu, handle):
        return 0 if EVENTS[handle.value].done() else NOT_READY

    def cuPointerGetAttributes(self, count, attributes, pointers, address):
        self.cuda.api_calls["cuPointerGetAttributes"] += 1
        self.cuda.captures.meet("cuPointerGetAttributes")
        if found := self.cuda.allocation(address.value):
            known = dict(zip((RANGE_START, RANGE_SIZE, BUFFER_ID, IPC_CAPABLE), found, strict=True))
            for index in range(count):
                ctypes.c_uint64.from_address(pointers[index]).value = known[attributes[index]]

    @_in_context
    def cuPointerSetAttribute(self, gpu, value, attribute, address):
        self.cuda.sync_memory_operations(gpu, address.value)

    @_in_context
    def cuIpcGetMemHandle(self, gpu, handle, address):
        handle.reserved[:] = self.cuda.export_memory(gpu, address.value).ljust(64)

    @_in_context
    def cuIpcOpenMemHandle_v2(self, gpu, address, handle, flags):
        address.value = self.cuda.open_memory(gpu, bytes(handle))

    @_in_context
    def cuIpcCloseMemHandle(self, gpu, address):
        self.cuda.close_memory(gpu, address.value)

    @_in_context
    def cuMemGetHandleForAddressRange(self, gpu, fd, address, nbytes, kind, flags):
        fd.value = self.cuda.export_dma_buf(gpu, address.value, nbytes.value)

    @_in_context
    def cuFlushGPUDirectRDMAWrites(self, gpu, target, scope):
        self.cuda.flush_remote_writes(gpu)


class _Runtime:
    CUDARuntimeError = CudaError
    memcpyDefault, eventDisableTiming, eventInterprocess = 4, 2, INTERPROCESS

    def __init__(self, cuda, tables):
        self.cuda, self._tables, self._events = cuda, tables, {}

    def getDeviceCount(self):
        return len(self.cuda.uuids)

    @_in_context
    def malloc(self, gpu, nbytes):
        try:
            return self.cuda.allocate(gpu, nbytes)
        except ResourceExhaustedError:
            raise CudaError(OUT_OF_MEMORY) from None

    @_in_context
    def free(self, gpu, address):
        self.cuda.free(gpu, address)

    @_in_context
    def hostRegister(self, gpu, address, nbytes, flags):
        self.cuda.pin(gpu, address, nbytes)

    @_in_context
    def hostUnregister(self, gpu, address):
        self.cuda.unpin(gpu, address)

    @_in_context
    def memcpyAsync(self, gpu, target, source, size, kind, handle):
        if target in self._tables:
            STREAMS[handle].queue(lambda: ctypes.memmove(target, source, size))
        else:
            self.cuda.copy(gpu, STREAMS[handle], target, source, size)

    @_in_context
    def streamSynchronize(self, gpu, handle):
        STREAMS[handle].synchronize()

    @_in_context
    def deviceSynchronize(self, gpu):
        self.cuda.captures.break_all("deviceSynchronize")
        self.cuda.synchronize(gpu)

    @_in_context
    def eventCreateWithFlags(self, gpu, flags):
        return self._keep(self.cuda.new_event(gpu, interprocess=bool(flags & INTERPROCESS)))

    @_in_context
    def ipcOpenEventHandle(self, gpu, handle):
        try:
            return self._keep(self.cuda.open_event(gpu, handle))
        except FailedPreconditionError:
            raise CudaError(INVALID_VALUE) from None

    def _keep(self, event):
        self._events[event.handle] = event
        return event.handle

    @_in_context
    def eventDestroy(self, gpu, handle):
        del self._events[handle]

    @_in_context
    def eventRecord(self, gpu, event, stream):
        self.cuda.record(EVENTS[event], STREAMS[stream])

    @_in_context
    def streamWaitEvent(self, gpu, stream, event):
        EVENTS[event].hold_up(STREAMS[stream])

    @_in_context
    def ipcGetEventHandle(self, gpu, handle):
        return self.cuda.export_event(EVENTS[handle])


class _Table:
    """The kernel's table. It lies on the host, so that its upload is not counted as a copy."""

    def __init__(self, nbytes):
        self.words = np.zeros(nbytes // 8, np.int64)
        self.ptr = self.words.ctypes.data


class _Kernel:
    def __init__(self, cuda, tables):
        self.cuda, self._tables = cuda, tables

    @_in_context
    def compile(self, gpu):
        pass

    @_in_context
    def launch(self, gpu, grid, block, arguments):
        address, count = map(int, arguments)
        table = self._tables[address].words[: 4 * count].reshape(4, count)
        self.cuda.copy_extents(gpu, self.cuda.current_stream(gpu), *table[1:])

    __call__ = launch


class _CuPy:
    def __init__(self, cuda):
        self.cuda, self.tables = cuda, weakref.WeakValueDictionary()

    @_in_context
    def new_stream(self, gpu, non_blocking):
        return self.cuda.new_stream(gpu, is_blocking=not non_blocking)

    @_in_context
    def malloc(self, gpu, nbytes):
        table = _Table(nbytes)
        self.tables[table.ptr] = table
        return table

    @_in_context
    def empty(self, gpu, shape, dtype):
        return self.cuda.new_array(gpu, None, shape, dtype)

    @_in_context
    def asarray(self, gpu, described):
        said = described.__cuda_array_interface__
        address, memory = said["data"][0], self.cuda.memory
        assert memory.find(address).gpu == gpu
        return memory.strided(address, said["shape"], said["strides"], said["typestr"])

    @_in_context
    def copyto(self, gpu, target, source):
        self.cuda.current_stream(gpu).queue(lambda: np.copyto(target, source))

    @_in_context
    def ndarray(self, gpu, shape, dtype, memory):
        address, _, owner, device = memory
        return self.cuda.array_over(device, address, shape, dtype, owner)


def cupy_on(cuda):
    """What stands for the module."""
    calls = _CuPy(cuda)

    def stream(non_blocking):
        return calls.new_stream(non_blocking)

    stream.null = nullcontext()
    return SimpleNamespace(
        empty=calls.empty,
        asarray=calls.asarray,
        copyto=calls.copyto,
        ndarray=calls.ndarray,
        RawKernel=lambda source, name: _Kernel(cuda, calls.tables),
        cuda=SimpleNamespace(
            runtime=_Runtime(cuda, calls.tables),
            driver=SimpleNamespace(CUDADriverError=CudaError),
            memory=SimpleNamespace(OutOfMemoryError=MemoryError),
            compiler=SimpleNamespace(CompileException=SyntaxError),
            Stream=stream,
            get_current_stream=cuda.current_stream,
            MemoryPool=lambda: calls,
            UnownedMemory=lambda *fields: fields,
            MemoryPointer=lambda memory, offset: memory,
        ),
    )
