"""The CUDA half of GPUDirect, which needs a GPU but no NIC. Run with -s to see what it offers."""

import ctypes
import os
import re

import pytest

from tensorex.errors import FailedPreconditionError
from tensorex.memory.gpu.cuda import RemoteWrites
from tensorex.memory.gpu.driver import cuda
from tensorex.transports.rdma.device.topology import aperture_bytes

MIB = 2**20
SYNC_MEMOPS, DMA_BUF_SUPPORTED = 6, 124
FLUSH_OPTIONS, FLUSH_FROM_HOST = 117, 1
WRITES_ORDERING, FOR_NO_DEVICE, FOR_THE_OWNER, FOR_ALL_DEVICES = 118, 0, 100, 200


@pytest.fixture
def address():
    allocated = cuda().allocate(0, 4 * MIB)
    yield allocated
    cuda().free(0, allocated)


def test_the_bus_id_is_spelt_as_in_sysfs():
    bus_id = cuda().pci_bus_id(0)
    print(f"{bus_id}, with a BAR of {aperture_bytes(bus_id)} bytes")
    assert re.fullmatch(r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]", bus_id)


def test_part_of_an_allocation_is_exported_as_a_dma_buf_or_the_reason_given(address):
    if not cuda()._attribute(0, DMA_BUF_SUPPORTED):
        with pytest.raises(FailedPreconditionError, match="AddressRange: CUDA_ERROR_") as refusal:
            cuda().export_dma_buf(0, address, MIB)
        print(refusal.value)
        return
    descriptor = cuda().export_dma_buf(0, address + 2 * MIB, MIB)
    try:
        assert "dmabuf" in os.readlink(f"/proc/self/fd/{descriptor}")
        assert os.lseek(descriptor, 0, os.SEEK_END) == MIB
    finally:
        os.close(descriptor)


def test_memory_operations_become_synchronous_for_the_whole_allocation(address):
    def is_set():
        value, where = ctypes.c_uint(), ctypes.c_uint64(address)
        with cuda()._on(0):
            cuda()._call("cuPointerGetAttribute", ctypes.byref(value), SYNC_MEMOPS, where)
        return bool(value.value)

    assert not is_set()
    cuda().sync_memory_operations(0, address + 2 * MIB)
    assert is_set()


def test_a_gpu_that_asks_for_a_flush_takes_one():
    from cupy.cuda.runtime import deviceGetAttribute  # the runtime's word, not our binding's

    ordering = deviceGetAttribute(WRITES_ORDERING, 0)
    can_flush = deviceGetAttribute(FLUSH_OPTIONS, 0) & FLUSH_FROM_HOST
    expected = {
        FOR_NO_DEVICE: RemoteWrites.AFTER_FLUSH if can_flush else RemoteWrites.UNORDERED,
        FOR_THE_OWNER: RemoteWrites.AFTER_FLUSH if can_flush else RemoteWrites.AT_ONCE,
        FOR_ALL_DEVICES: RemoteWrites.AT_ONCE,
    }
    order = cuda().remote_writes(0)
    print(order)
    assert order is expected[ordering]
    if order is RemoteWrites.AFTER_FLUSH:
        cuda().flush_remote_writes(0)
