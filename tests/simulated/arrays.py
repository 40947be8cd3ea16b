"""As much of a CuPy array as tensorex and its tests use."""

import time
from types import SimpleNamespace

import numpy as np


class Array:
    def __init__(self, cuda, gpu, address, elements, dtype, owner):
        """`elements` shows the real bytes, and is for the simulator's streams alone."""
        self._cuda, self._elements, self._owner = cuda, elements, owner
        self.device, self.data = SimpleNamespace(id=gpu), SimpleNamespace(ptr=address)
        self.dtype, self.shape, self.strides = np.dtype(dtype), elements.shape, elements.strides
        self.flags, self.size = elements.flags, elements.size

    def _view(self, elements):
        address = self.data.ptr + elements.ctypes.data - self._elements.ctypes.data
        return Array(self._cuda, self.device.id, address, elements, self.dtype, self._owner)

    def __getitem__(self, index):
        parts = index if isinstance(index, tuple) else (index,)
        if not any(isinstance(part, list | np.ndarray) for part in parts):
            return self._view(self._elements[index])
        # Indexing by an array queues a copy on the current stream, and does not wait.
        self._cuda.captures.meet("indexing")
        shape = np.broadcast_to(False, self.shape)[index].shape
        stream = self._cuda.current_stream(gpu := self.device.id)
        taken = self._cuda.new_array(gpu, stream, shape, self.dtype)
        stream.queue(lambda: np.copyto(taken._elements, self._elements[index]))
        return taken

    def transpose(self, *axes):
        return self._view(self._elements.transpose(*axes))

    def astype(self, dtype):
        """Queue a cast on the current stream, and do not wait."""
        self._cuda.captures.meet("astype")
        stream = self._cuda.current_stream(gpu := self.device.id)
        cast = self._cuda.new_array(gpu, stream, self.shape, np.dtype(dtype))
        source, target = self._elements.view(self.dtype), cast._elements.view(dtype)
        stream.queue(lambda keep=(self, cast): np.copyto(target, source, "unsafe"))
        return cast

    def set(self, array, delay=0):
        """Queue a write on the current stream, and do not wait."""
        source, elements = array.copy().view(self._elements.dtype), self._elements

        def write(keep=self):
            time.sleep(delay)
            elements[...] = source

        self._cuda.current_stream(self.device.id).queue(write)

    def get(self):
        """Read on the current stream, and wait for that stream alone."""
        copies, stream = [], self._cuda.current_stream(self.device.id)
        stream.queue(lambda: copies.append(self._elements.copy()))
        stream.finish()
        return copies[0].view(self.dtype)
