"""Where the conformance suite's tensors live."""

from contextlib import contextmanager

import numpy as np

from tests.harness import Daemon
from tests.simulated import simulate


def map_tensors(function, tree, is_tensor):
    """Apply a function to each distinct tensor of a tree."""
    done = {}

    def visit(node):
        if isinstance(node, dict):
            return {key: visit(child) for key, child in node.items()}
        if isinstance(node, list | tuple):
            return type(node)(map(visit, node))
        if is_tensor(node) and id(node) not in done:
            done[id(node)] = function(node)
        return done.get(id(node), node)

    return visit(tree)


class Host:
    device = None
    daemon = Daemon

    @property
    def landing(self):
        return {"device": self.device}

    def transports(self, name):
        return [name]

    def place(self, tree):
        """A copy of a NumPy tree in this medium."""
        return map_tensors(self.upload, tree, lambda node: isinstance(node, np.ndarray))

    def fetch(self, tree):
        """A NumPy copy of a tree in this medium."""
        return map_tensors(self.download, tree, lambda node: hasattr(node, "shape"))

    def holds(self, dtype):
        return True

    def upload(self, array):
        return array.copy()

    def download(self, tensor):
        assert type(tensor) is np.ndarray
        return tensor.copy()

    def write(self, tensor, array):
        tensor[...] = array


class Gpu(Host):
    device = "cuda:0"

    def transports(self, name):
        # Host leaves need a way too.
        return [name, "shm"] if name == "cuda_ipc" else [name]

    def download(self, tensor):
        assert tensor.device.id == 0
        return tensor.get()


class SimulatedDaemon(Daemon):
    COMMAND = ("-m", "tests.simulated")


class Simulated(Gpu):
    daemon = SimulatedDaemon

    def __init__(self, cuda):
        self.cuda = cuda
        self.side_stream = cuda.side_stream

    def upload(self, array, gpu=0):
        tensor = self.cuda.new_array(gpu, None, array.shape, array.dtype)
        tensor.set(array)
        return tensor

    def write(self, tensor, array):
        tensor.set(array)

    def write_slowly(self, tensor, array, seconds):
        tensor.set(array, seconds)


class RealGpu(Gpu):
    """CuPy arrays on the first GPU."""

    SPIN = """
        extern "C" __global__ void spin(unsigned long long nanoseconds) {
            unsigned long long start, now;
            asm volatile("mov.u64 %0, %globaltimer;" : "=l"(start));
            do { asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now)); }
            while (now - start < nanoseconds);
        }
    """

    def __init__(self):
        import cupy

        self._cupy, self._spin = cupy, cupy.RawKernel(self.SPIN, "spin")
        self._kept = []

    def side_stream(self):
        return self._cupy.cuda.Stream(non_blocking=True)

    def holds(self, dtype):
        try:
            self._cupy.empty(1, dtype)
        except (TypeError, ValueError):
            return False
        return True

    def upload(self, array):
        tensor = self._cupy.empty(array.shape, array.dtype)
        tensor.set(array.copy())
        return tensor

    def write(self, tensor, array):
        tensor.set(array)

    def write_slowly(self, tensor, array, seconds):
        """Queue a slow kernel and then the write, on the current stream, and do not wait."""
        self._kept = [self.upload(array)]
        self._cupy.cuda.get_current_stream().synchronize()
        self._spin((1,), (1,), (np.uint64(seconds * 1e9),))
        tensor.data.copy_from_device_async(self._kept[0].data, array.nbytes)


@contextmanager
def open_medium(name):
    """One of "host", "simulated" and "cuda"."""
    if name == "simulated":
        with simulate() as cuda:
            yield Simulated(cuda)
    else:
        yield RealGpu() if name == "cuda" else Host()
