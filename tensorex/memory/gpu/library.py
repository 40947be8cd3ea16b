"""The driver's library, and what keeps tensorex's use of it out of a user's graph capture.

While any thread captures in CUDA's default mode, a call such as an allocation or an event's query
on another thread invalidates that capture, unless the calling thread is in relaxed mode. So every
CUDA call, tensorex's own or a framework's on its behalf, is made inside a `_Relaxed` block.

Relaxed mode excuses neither a wait for the whole device, which tensorex never makes, nor work on
a stream that is capturing, which `check_stream` refuses. None of this needs CuPy.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from tensorex.errors import FailedPreconditionError, ResourceExhaustedError, TensorexError

_OUT_OF_MEMORY = 2
_RELAXED_MODE = 2
_BLOCKED_BY_CAPTURE = 906  # of the legacy stream, while a blocking stream captures

_library: Library | None = None


class Library:
    def __init__(self, functions: ctypes.CDLL) -> None:
        self.functions = functions
        self.contexts: dict[int, ctypes.c_void_p] = {}  # of the GPUs that have been used
        self.call("cuInit", 0)

    def call(self, name: str, *arguments: object, allowed: int = 0) -> bool:
        """Raises unless it succeeds, or has the `allowed` status. Returns whether it succeeded."""
        status: int = getattr(self.functions, name)(*arguments)
        if status and status != allowed:
            text = ctypes.c_char_p()
            self.functions.cuGetErrorName(status, ctypes.byref(text))
            raise failure(status, f"{name}: {(text.value or b'unknown').decode()}")
        return not status

    def device(self, gpu: int) -> ctypes.c_int:
        device = ctypes.c_int()
        self.call("cuDeviceGet", ctypes.byref(device), gpu)
        return device

    def context(self, gpu: int) -> ctypes.c_void_p:
        if gpu not in self.contexts:
            context = ctypes.c_void_p()
            with self.on(None):  # since making a context allocates
                self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), self.device(gpu))
            self.contexts[gpu] = context
        return self.contexts[gpu]

    def on(self, gpu: int | None) -> AbstractContextManager[None]:
        """A block in relaxed mode, in which a GPU's context, if one is named, is current."""
        return _Relaxed(self, gpu)

    def check_stream(self, handle: int) -> None:
        """Raise if a capture would take in, or be invalidated by, work on a stream."""
        status, stream = ctypes.c_int(), ctypes.c_void_p(handle)
        is_usable = self.call(
            "cuStreamIsCapturing", stream, ctypes.byref(status), allowed=_BLOCKED_BY_CAPTURE
        )
        if status.value or not is_usable:
            raise FailedPreconditionError(
                "the call's CUDA stream is part of a graph capture, which a transfer cannot be: "
                "make the call after the capture, or on another stream that is non-blocking"
            )


class _Relaxed:
    """It leaves the thread as it was, since that may be the user's."""

    __slots__ = ("_gpu", "_is_switched", "_library", "_mode")

    def __init__(self, library: Library, gpu: int | None) -> None:
        self._library, self._gpu = library, gpu
        self._mode = ctypes.byref(ctypes.c_int(_RELAXED_MODE))

    def __enter__(self) -> None:
        # CUDA does not say whether the switch needs a context, so it has one if a GPU is named.
        library = self._library
        if self._gpu is None:
            self._is_switched = not library.functions.cuThreadExchangeStreamCaptureMode(self._mode)
            return
        # Pushed and popped, as going back to device 0 by cudaSetDevice makes a context there.
        library.call("cuCtxPushCurrent_v2", library.context(self._gpu))
        try:
            self._is_switched = library.call("cuThreadExchangeStreamCaptureMode", self._mode)
        except BaseException:
            library.functions.cuCtxPopCurrent_v2(None)
            raise

    def __exit__(self, *_: object) -> None:
        functions = self._library.functions
        if self._is_switched:
            functions.cuThreadExchangeStreamCaptureMode(self._mode)
        if self._gpu is not None:
            functions.cuCtxPopCurrent_v2(None)


def load_library() -> Library:
    """Raises OSError if there is no driver."""
    global _library
    _library = _library or Library(ctypes.CDLL("libcuda.so.1"))
    return _library


def _library_if_any() -> Library | None:
    """PyTorch for ROCm has `torch.cuda` and pinned tensors too, with no such driver."""
    with suppress(OSError, TensorexError):
        return load_library()
    return None


def relaxed() -> AbstractContextManager[None]:
    """For a framework's CUDA calls that use no stream of the caller's."""
    library = _library or _library_if_any()
    return nullcontext() if library is None else library.on(None)


@contextmanager
def relaxed_on_stream(gpu: int, *handles: int) -> Iterator[None]:
    """For a framework's CUDA calls on a stream of the caller's, or on one of several."""
    if (library := _library_if_any()) is None:
        yield
        return
    with library.on(gpu):
        for handle in handles:
            library.check_stream(handle)
        yield
        # The stream's own thread may have begun a capture, which then has the block's events.
        for handle in handles:
            library.check_stream(handle)


def failure(status: int, text: str) -> TensorexError:
    if status == _OUT_OF_MEMORY:
        return out_of_memory(text)
    return FailedPreconditionError(f"a CUDA call failed: {text}")


def out_of_memory(text: str) -> ResourceExhaustedError:
    return ResourceExhaustedError(
        f"the GPU is out of memory ({text}): free some, send with mode='lend', or receive into "
        "`out` or with device='cpu'"
    )
