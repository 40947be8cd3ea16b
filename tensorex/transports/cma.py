"""`cma`: one copy out of another process on this host, by `process_vm_readv`."""

from __future__ import annotations

import ctypes
import errno
import os
from array import array
from collections.abc import Callable, Sequence

from google.protobuf.any_pb2 import Any as Packed

from tensorex.errors import TransportError
from tensorex.memory.copies import in_batches
from tensorex.memory.regions import Region, Segment
from tensorex.transports.base import (
    ControlChannel,
    PromptManager,
    RemoteMemoryManager,
    Transport,
    require_host,
    unpack,
)
from tensorex.transports.local import accept_invitation, answer_wire, invite, open_wire, pid_of_peer
from tensorex.transports.wire import Wire
from tensorex.v1.transport_pb2 import CmaOptions, LocalDial

_readv = ctypes.CDLL(None, use_errno=True).process_vm_readv
_readv.restype = ctypes.c_ssize_t
_IOVECS = (ctypes.c_void_p, ctypes.c_ulong)
_readv.argtypes = (ctypes.c_int, *_IOVECS, *_IOVECS, ctypes.c_ulong)


class CmaTransport(Transport):
    name = "cma"

    def manager(self, control: ControlChannel) -> RemoteMemoryManager:
        return CmaManager(control)


class CmaManager(PromptManager):
    _pid = 0

    async def start(self) -> None:
        # The kernel names the process, so a peer cannot point us at someone else's memory.
        with await invite(self.control) as sock:
            self._pid = pid_of_peer(sock)
        if self._pid == 0:
            raise TransportError("the peer is in another process id namespace")

    async def open_wire(self) -> Wire:
        return await open_wire(self.control, with_rings=False)

    async def answer(self, question: Packed) -> None:
        dial = unpack(question, LocalDial)
        if dial.wire:
            answer_wire(self.control, dial, with_rings=False)
        else:
            accept_invitation(dial).close()

    def offer(self, regions: Sequence[Region]) -> tuple[CmaOptions, Callable[[], object]]:
        require_host(regions)
        return CmaOptions(addresses=[region.address for region in regions]), lambda: None

    async def tensor_from_transport_options(
        self, options: Packed, targets: Sequence[Region]
    ) -> None:
        require_host(targets)
        addresses = list(unpack(options, CmaOptions).addresses)
        if len(addresses) != len(targets):
            raise TransportError("the offer does not have an address for each segment")

        def read(batch: list[Segment]) -> None:
            here, there = array("Q"), array("Q")  # as struct iovec
            for index, offset, size in batch:
                here.extend((targets[index].address + offset, size))
                there.extend((addresses[index] + offset, size))
            count = len(batch)
            got = _readv(self._pid, here.buffer_info()[0], count, there.buffer_info()[0], count, 0)
            if got != sum(here[1::2]):
                raise TransportError(_explain(ctypes.get_errno() if got < 0 else errno.EFAULT))

        await in_batches(targets, read)


def _explain(code: int) -> str:
    reason = f"process_vm_readv failed: {os.strerror(code)}"
    if code == errno.EPERM:
        reason += (
            " (it needs one user and `sysctl kernel.yama.ptrace_scope=0`, or CAP_SYS_PTRACE, "
            "which Docker gives with --cap-add SYS_PTRACE)"
        )
    elif code == errno.ENOSYS:
        reason += " (allow that call in the sandbox, or use a kernel with CROSS_MEMORY_ATTACH)"
    return reason
