"""Stream order on the simulated GPU, whose arrays and streams stand in for PyTorch's.

Those arrays have no arithmetic, so this covers the calls that only move tensors.
"""

from collections import namedtuple
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist

from tensorex.integrations.torch import streams
from tests.harness import assert_same, noise
from tests.simulated import simulate
from tests.slow.torch_backend.ranks import fails, on_ranks

Device = namedtuple("Device", "id")
SLOW_KERNEL = 0.3  # seconds


class Stream:
    def __init__(self, cuda, inner):
        self.cuda, self.inner = cuda, inner
        self.device_index, self.cuda_stream = inner.gpu, inner.ptr

    def synchronize(self):
        self.cuda.captures.meet("synchronize")
        self.inner.finish()

    def record_event(self):
        self.cuda.captures.meet("record_event")
        (event := self.cuda.new_event(self.inner.gpu)).record(self.inner)
        return event

    def wait_event(self, event):
        self.cuda.captures.meet("wait_event")
        event.hold_up(self.inner)


class TorchCuda:
    """As much of `torch.cuda` as the backend uses."""

    def __init__(self, cuda):
        self.cuda, self.set_device = cuda, mock.Mock()

    def current_stream(self, device):
        return Stream(self.cuda, self.cuda.current_stream(device.id))

    def Stream(self, device):
        return Stream(self.cuda, self.cuda.new_stream(device.id))

    def stream(self, stream):
        return stream.inner

    def tensor(self, array, delay=0):
        """Its contents are written by a kernel on the current stream."""
        made = self.cuda.new_array(0, None, array.shape, array.dtype)
        made.is_cuda, made.device, made.nbytes = True, Device(0), array.nbytes
        made.set(array, delay)
        return made


@contextmanager
def torch_cuda():
    with simulate() as cuda, mock.patch.object(streams, "cuda", TorchCuda(cuda)) as simulated:
        yield simulated


def start(call, tensor, rank):
    if call == "send":
        return (dist.group.WORLD.recv if rank else dist.group.WORLD.send)([tensor], 1 - rank)
    options = dist.BroadcastOptions()
    options.asyncOp = call == "async broadcast"
    return dist.group.WORLD.broadcast([tensor], options)


@pytest.mark.parametrize("call", ["send", "broadcast", "async broadcast"])
@on_ranks(2, backend=None)
def test_a_call_follows_a_slow_kernel_on_the_callers_stream(job, call):
    """At the sender that kernel writes the value, and at the receiver what it is to replace."""
    with torch_cuda() as gpu:
        job.join()
        for slow_rank in (0, 1):
            sent = noise(seed=slow_rank)
            with gpu.cuda.side_stream():
                first = np.zeros_like(sent) if job.rank else sent
                tensor = gpu.tensor(first, SLOW_KERNEL if job.rank == slow_rank else 0)
                work, callers = start(call, tensor, job.rank), gpu.cuda.current_stream(0)
            work.wait()
            assert_same(tensor.get(), sent)  # on another stream
            callers.finish()
            assert_same(tensor.get(), sent)
        dist.destroy_process_group()


@on_ranks(2, backend=None)
def test_a_queued_collective_does_not_wait_for_the_callers_later_kernels(job):
    with torch_cuda() as gpu:
        job.join()
        tensor, later = gpu.tensor(noise(seed=job.rank)), gpu.cuda.new_event(0)
        if job.rank == 1:
            job.meet("queued")
        dist.barrier(async_op=True)
        work = start("async broadcast", tensor, job.rank)
        gpu.cuda.current_stream(0).queue(lambda: job.meet("done", 4))
        later.record(gpu.cuda.current_stream(0))
        if job.rank == 0:
            job.meet("queued")
        assert work.wait() and not later.done()
        job.meet("done", 4)
        assert_same(tensor.get(), noise(seed=0))
        dist.destroy_process_group()


@on_ranks(2, backend=None)
def test_calls_beside_a_capture_leave_it_valid_and_one_within_it_leaves_the_ranks_in_step(job):
    with torch_cuda() as gpu:
        job.join()
        for seed, call in enumerate(["send", "broadcast", "async broadcast"]):
            tensor = gpu.tensor(noise(seed=seed + 9 * job.rank))
            with gpu.cuda.captures.of(stream := gpu.cuda.side_stream()):
                if call == "send" or job.rank == seed % 2:
                    with stream, fails("failed: .*part of a graph capture"):
                        start(call, tensor, job.rank).wait()
                start(call, tensor, job.rank).wait()
            assert_same(tensor.get(), noise(seed=seed))
        dist.destroy_process_group()
