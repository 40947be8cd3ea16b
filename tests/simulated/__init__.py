"""A simulated GPU that stands in for CuPy and libcuda, beneath tensorex's own wrapper of them.

It is built to make mistakes show. Work runs late, on a thread for each stream, so a missing wait
reads stale bytes. Device addresses are mapped with no access, so the host cannot touch them.
Freed memory is poisoned at once, and a copy that meets it is an error.
"""

import sys
from contextlib import contextmanager
from unittest import mock

from tensorex.memory.gpu import driver, library
from tensorex.memory.gpu.cuda import Cuda
from tensorex.values.frameworks import FRAMEWORKS
from tensorex.values.frameworks.cupy import CuPy
from tests.simulated.arrays import Array
from tests.simulated.cuda import SimulatedCuda
from tests.simulated.libraries import Driver, cupy_on

_cuda = SimulatedCuda()  # one for the process, as with real streams and contexts
_library = library.Library(Driver(_cuda))


def _wrap():
    """Nothing else may find this CuPy, since tests check whether CuPy has been imported."""
    before = {"cupy": sys.modules["cupy"]} if "cupy" in sys.modules else {}
    sys.modules["cupy"] = cupy_on(_cuda)
    try:
        with mock.patch.object(library, "_library", _library):
            return Cuda()
    finally:
        del sys.modules["cupy"]
        sys.modules.update(before)


_wrapper = _wrap()


class SimulatedCuPy(CuPy):
    installed = True

    def __init__(self):
        self.module = None

    def owns(self, value):
        return isinstance(value, Array)


@contextmanager
def simulate():
    with (
        mock.patch.object(driver, "_cuda", _wrapper),
        mock.patch.object(library, "_library", _library),
        mock.patch.dict(FRAMEWORKS, cupy=SimulatedCuPy()),
    ):
        yield _cuda
        assert not _cuda.faults, _cuda.faults
