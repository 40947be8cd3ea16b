"""The wrapper around pyverbs: its import, its errors, its objects and how its releases differ.

No pyverbs object may close itself, above all in a forked child. A child shares its parent's device
context, so a destructor that ran there would destroy the parent's queue pair or registration. Every
object is therefore held from `keep` until `close`, and whatever is open at exit is left to the
kernel.
"""

from __future__ import annotations

import ctypes
import errno
import importlib
import logging
import os
import socket
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

from tensorex.errors import TransportError
from tensorex.transports.rdma.device.installation import pyverbs_remedy
from tensorex.transports.rdma.device.limits import describe_limit

Handle: TypeAlias = Any  # a pyverbs object


def _immortal_table() -> dict[Handle, int | None]:
    table: dict[Handle, int | None] = {}
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(table))
    return table


_open = _immortal_table()


def keep(handle: Handle, fd: int | None = None) -> Handle:
    """Hold an object until it is closed. `fd` is its file descriptor, which a child loses."""
    _open[handle] = fd
    return handle


def close(handle: Handle) -> None:
    """Close an object, unless it is closed already or was inherited."""
    if handle in _open:
        handle.close()
        del _open[handle]


def _disown() -> None:
    """An inherited file descriptor would keep the parent's memory pinned after its death."""
    global _open
    inherited, _open = _open, _immortal_table()
    for fd in inherited.values():
        if fd is not None:
            null = os.open(os.devnull, os.O_RDWR)
            os.dup2(null, fd, inheritable=False)
            os.close(null)


os.register_at_fork(after_in_child=_disown)


# Part of libibverbs' ABI. pyverbs has them too, but moved them to another module and into classes.
IBV_ACCESS_LOCAL_WRITE = 1
IBV_ACCESS_MW_BIND = 16
IBV_ACCESS_RELAXED_ORDERING = 1 << 20
IBV_ACCESS_REMOTE_READ = 4
IBV_ACCESS_REMOTE_WRITE = 2
IBV_FORK_DISABLED = 0
IBV_GID_TYPE_ROCE_V2 = 2
IBV_LINK_LAYER_ETHERNET = 2
IBV_MW_TYPE_2 = 2
IBV_PORT_ACTIVE = 4
IBV_QP_EX_WITH_BIND_MW = 256
IBV_QP_EX_WITH_LOCAL_INV = 128
IBV_QP_EX_WITH_RDMA_WRITE = 1
IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM = 2
IBV_QP_INIT_ATTR_PD = 1
IBV_QP_INIT_ATTR_SEND_OPS_FLAGS = 64
IBV_QPF_GRH_REQUIRED = 1
IBV_QPT_RC = 2
IBV_SEND_SIGNALED = 2
IBV_WC_SUCCESS = 0
IBV_WC_REM_ACCESS_ERR = 10
IBV_WC_RETRY_EXC_ERR = 12
IBV_WR_RDMA_READ = 4
IBV_WR_RDMA_WRITE = 0
IBV_WR_RDMA_WRITE_WITH_IMM = 1

CHAIN_LENGTH = 64  # the most READs that one call posts
RECEIVE_LABEL = 0  # a failed completion does not say what kind of request it was

_NAMES = {
    "addr": ("AHAttr", "GID", "GlobalRoute"),
    "cq": ("CQ", "CompChannel", "cqe_status_to_str"),
    "device": ("Context",),
    "fork": ("fork_init", "is_fork_initialized"),
    "mr": ("MR", "MW", "DmaBufMR", "MWBindInfo"),
    "pd": ("PD",),
    "pyverbs_error": ("PyverbsError",),
    "qp": ("QP", "QPAttr", "QPCap", "QPEx", "QPInitAttr", "QPInitAttrEx"),
    "wr": ("SGE", "RecvWR", "SendWR"),
}
_EVENT_FILE = "anon_inode:[infinibandevent]"
_CHANNEL_ATTEMPTS = 8
_lock = threading.Lock()


@cache
def library() -> SimpleNamespace:
    """The names that this package uses from pyverbs, which the first call imports."""
    # The import calls logging.basicConfig, which does nothing while the root has a handler.
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        return SimpleNamespace(
            **{
                name: getattr(importlib.import_module(f"pyverbs.{module}"), name)
                for module, names in _NAMES.items()
                for name in names
            }
        )
    except (ImportError, AttributeError) as error:
        raise TransportError(f"pyverbs cannot be imported ({error}); {pyverbs_remedy()}") from None
    finally:
        logging.root.removeHandler(placeholder)


def protect_from_forks() -> None:
    """Before Linux 5.12, a fork could move the pages under a device's queues.

    The protection leaves registered pages out of a child, and older releases of libibverbs would do
    that on any kernel. It fails if another library has registered memory already.
    """
    if library().is_fork_initialized() == IBV_FORK_DISABLED:
        with suppress(library().PyverbsError):
            library().fork_init()


@contextmanager
def attempting(what: str) -> Iterator[None]:
    """Turn pyverbs' errors into TransportError."""
    failure = library().PyverbsError
    try:
        yield
    except failure as error:
        short = getattr(error, "error_code", None) == errno.ENOMEM
        hint = f"; {describe_limit()}" if short else ""
        raise TransportError(f"cannot {what}: {error}{hint}") from error


def errno_of(error: TransportError) -> int | None:
    """The system's reason for an error that `attempting` raised."""
    return getattr(error.__cause__, "error_code", None)


def open_channel(context: Handle) -> tuple[Handle, int]:
    """A completion channel and its file descriptor, which older releases do not reveal."""
    kind = library().CompChannel
    if hasattr(kind, "fd"):
        channel = kind(context)
        return keep(channel, channel.fd), channel.fd
    with _lock:
        for _ in range(_CHANNEL_ATTEMPTS):  # another thread may open or close one meanwhile
            before = _event_fds()
            channel = kind(context)
            if len(new := _event_fds() - before) == 1:
                fd = new.pop()
                return keep(channel, fd), fd
            channel.close()
    raise TransportError("cannot find a completion channel's file descriptor in /proc/self/fd")


def _event_fds() -> set[int]:
    found = set()
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}") == _EVENT_FILE:
                found.add(int(name))
    return found


class RdmaOp(NamedTuple):
    """One READ or WRITE."""

    local_address: int
    local_key: int
    remote_address: int
    remote_key: int
    nbytes: int


class ReadColumns(NamedTuple):
    """Some READs, as a column for each field of `RdmaOp`."""

    local_addresses: Sequence[int]
    local_keys: Sequence[int]
    remote_addresses: Sequence[int]
    remote_keys: Sequence[int]
    sizes: Sequence[int]

    @staticmethod
    def of(ops: Iterable[RdmaOp]) -> ReadColumns:
        return ReadColumns(*zip(*ops, strict=True))


def post_reads(queue_pair: Handle, reads: ReadColumns, label: int) -> None:
    """Post READs in one call. Only the last reports success, but any reports its failure."""
    with _lock:
        links = _chain()[-len(reads.sizes) :]
        for link, here, local_key, there, remote_key, nbytes in zip(links, *reads, strict=True):
            request, target = link
            target.addr, target.length = here, nbytes
            target.lkey, request.wr_id = local_key, label
            request.set_wr_rdma(remote_key, there)
        queue_pair.post_send(links[0][0])


def post_empty_read(queue_pair: Handle, label: int) -> None:
    """The peer's device answers it without looking at any key."""
    with _lock:
        request = _empty_read()
        request.wr_id = label
        queue_pair.post_send(request)


@cache
def _empty_read() -> Handle:
    request, _ = _new_request(IBV_WR_RDMA_READ, send_flags=IBV_SEND_SIGNALED)
    request.num_sge = 0
    request.set_wr_rdma(0, 0)
    return request


@cache
def _chain() -> list[tuple[Handle, Handle]]:
    """Linked requests, filled in anew for each post: older releases leak each one that is made."""
    links = [_new_request(IBV_WR_RDMA_READ, send_flags=IBV_SEND_SIGNALED, next_wr=None)]
    while len(links) < CHAIN_LENGTH:
        links.append(_new_request(IBV_WR_RDMA_READ, send_flags=0, next_wr=links[-1][0]))
    return links[::-1]


def _new_request(opcode: int, **options: object) -> tuple[Handle, Handle]:
    """A work request, and the entry that names its local memory.

    Neither may ever be freed, since in newer releases both would free the entry's memory.
    """
    memory = keep(library().SGE(0, 0, 0))
    request = keep(library().SendWR(opcode=opcode, num_sge=1, sg=[memory], **options))
    request.sg_list = memory  # the constructor took a copy
    return request, memory


def post_write(queue_pair: Handle, op: RdmaOp, word: int | None, label: int, signal: bool) -> None:
    """A `word` goes as immediate data, and uses up one of the peer's receives."""
    with _lock:
        request, source = _write()
        source.addr, source.length, source.lkey = op.local_address, op.nbytes, op.local_key
        request.num_sge = 1 if op.nbytes else 0  # some devices take a length of 0 for 2 GiB
        request.opcode = IBV_WR_RDMA_WRITE if word is None else IBV_WR_RDMA_WRITE_WITH_IMM
        request.imm_data = socket.htonl(word or 0)
        request.wr_id, request.send_flags = label, IBV_SEND_SIGNALED if signal else 0
        request.set_wr_rdma(op.remote_key, op.remote_address)
        queue_pair.post_send(request)


class MemoryWindow(NamedTuple):
    handle: Handle
    key: int


class Binding(NamedTuple):
    window: MemoryWindow
    extent: Handle | None  # None invalidates the memory window


def new_memory_window(domain: Handle) -> MemoryWindow:
    with attempting("create a type 2 memory window"):
        handle = keep(library().MW(domain, IBV_MW_TYPE_2))
    return MemoryWindow(handle, handle.rkey)


def extent(registration: Handle, address: int, nbytes: int) -> Handle:
    """The bytes that a memory window is to open for writing."""
    return library().MWBindInfo(registration, address, nbytes, IBV_ACCESS_REMOTE_WRITE)


def post_binding(queue_pair: Handle, binding: Binding, label: int, signal: bool) -> None:
    """It uses the extended calls, which keep a memory window's key.

    A `SendWR` changes the key, and pyverbs cannot record the new one, so it could bind only once.
    """
    queue_pair.wr_start()
    queue_pair.wr_id, queue_pair.wr_flags = label, IBV_SEND_SIGNALED if signal else 0
    if binding.extent is None:
        queue_pair.wr_local_inv(binding.window.key)
    else:
        queue_pair.wr_bind_mw(*binding.window, binding.extent)
    queue_pair.wr_complete()


def post_receives(queue_pair: Handle, count: int) -> None:
    request = _receive()
    with attempting("post a receive"):
        for _ in range(count):
            queue_pair.post_recv(request)


def word_of(completion: Handle) -> int:
    return socket.ntohl(completion.imm_data)


@cache
def _write() -> tuple[Handle, Handle]:
    return _new_request(IBV_WR_RDMA_WRITE)


@cache
def _receive() -> Handle:
    """A receive with no memory, since a WRITE names its target. Older releases demand an SGE."""
    unused = keep(library().SGE(0, 0, 0))
    request = keep(library().RecvWR(wr_id=RECEIVE_LABEL, num_sge=1, sg=[unused]))
    request.num_sge = 0
    return request
