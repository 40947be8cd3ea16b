"""Slabs of shareable memory, and the blocks that are in use on them."""

from __future__ import annotations

import ctypes
import mmap
import os
import secrets
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import cast

from tensorex.errors import ResourceExhaustedError
from tensorex.memory.regions import Allocation, Region
from tensorex.quantities import format_size

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_long, ctypes.c_long]
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_MAP_FIXED, _MFD_CLOEXEC, _PUNCH_HOLE = 0x10, 1, 3

_mapped: weakref.WeakValueDictionary[int, SharedSlab] = weakref.WeakValueDictionary()
_mapping = threading.RLock()  # nodes on other loops map the same slabs


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def new_memfd(nbytes: int) -> int:
    # Not `os.memfd_create`, which Pythons built against an old libc, such as conda's, lack.
    fd: int = _libc.memfd_create(b"tensorex", _MFD_CLOEXEC)
    if fd == -1:
        raise _last_error()
    os.ftruncate(fd, nbytes)
    return fd


class Slab:
    """One allocation from the system, which goes back when the last reference dies."""

    is_private = False  # a fork has cut it off from other processes

    def __init__(self, address: int, nbytes: int, gpu: int | None = None) -> None:
        self.address, self.nbytes, self.gpu = address, nbytes, gpu
        self.used_up_to = 0
        self.blocks: weakref.WeakValueDictionary[int, Block] = weakref.WeakValueDictionary()

    def discard(self, offset: int, nbytes: int) -> None:
        """Say that a range will never be used again."""

    def live_blocks(self) -> list[Block]:
        return [block for reference in self.blocks.valuerefs() if (block := reference())]


class SharedSlab(Slab):
    """A mapped memfd. Its id is the same in every process that maps it."""

    def __init__(self, slab_id: int, fd: int) -> None:
        """Map a file descriptor, which the slab then owns."""
        nbytes = os.fstat(fd).st_size
        address = _libc.mmap(None, nbytes, _READ_WRITE, mmap.MAP_SHARED, fd, 0)
        if address == -1:
            os.close(fd)
            raise _last_error()
        super().__init__(address, nbytes)
        self.id, self.fd = slab_id, fd
        on_death(self, _unmap, address, nbytes, fd)
        _mapped[slab_id] = self

    @classmethod
    def create(cls, nbytes: int) -> SharedSlab:
        try:
            # A memfd is not charged until it is touched. Asking for private memory first turns
            # a hopeless size into an error here, and not into a kill later.
            mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE).close()
            return cls(secrets.randbits(64), new_memfd(nbytes))
        except (OSError, OverflowError) as error:
            raise ResourceExhaustedError(
                f"cannot allocate {format_size(nbytes)} of host memory: {error}"
            ) from error

    @staticmethod
    def find(slab_id: int) -> SharedSlab | None:
        return _mapped.get(slab_id)

    @classmethod
    def map(cls, slab_id: int, fd: int) -> SharedSlab:
        """This process's one shared mapping of a peer's slab. It takes over the file descriptor."""
        with _mapping:
            if slab := cls.find(slab_id):
                os.close(fd)
            return slab or cls(slab_id, fd)

    def make_private(self) -> None:
        """Keep the contents and the address, and copy each page when it is first written."""
        self.is_private = True
        _mapped.pop(self.id, None)
        flags = mmap.MAP_PRIVATE | _MAP_FIXED
        _libc.mmap(self.address, self.nbytes, _READ_WRITE, flags, self.fd, 0)

    def discard(self, offset: int, nbytes: int) -> None:
        _libc.fallocate(self.fd, _PUNCH_HOLE, offset, nbytes)
        _libc.madvise(self.address + offset, nbytes, mmap.MADV_DONTNEED)


@dataclass(slots=True)
class BlockUsage:
    """Who else may see a block. It outlives the block, and says whether the range can be reused."""

    loans: int = 0  # how many are still out
    was_inherited: bool = False  # by a forked child, of this process or of a borrower

    @property
    def retired(self) -> bool:
        """Whether some process may still see the block, so that it must never be reused."""
        return self.was_inherited or self.loans > 0


class Block:
    """A range of a slab that stays reserved until its last view dies."""

    is_users = False  # a user has tensors in it: results, or an array from `empty`

    def __init__(
        self, slab: Slab, offset: int, nbytes: int, release: Callable[[BlockUsage], None]
    ) -> None:
        """`release` may be called on any thread, from a finaliser."""
        self.slab, self.offset, self.nbytes = slab, offset, nbytes
        self.address = slab.address + offset
        self.usage = BlockUsage()
        self.recycled = offset < slab.used_up_to
        slab.used_up_to = max(slab.used_up_to, offset + nbytes)
        on_death(self, release, self.usage)
        slab.blocks[offset] = self

    def region(self) -> Region:
        return Region(self.address, self.nbytes, self, self.slab.gpu)

    def allocation(self) -> Allocation:
        if self.slab.is_private:  # the slab's registrations name its old, shared pages
            return Allocation(self, self.address, self.nbytes)
        return Allocation(self.slab, self.slab.address, self.slab.nbytes)


def borrowed_block(
    slab: Slab, offset: int, nbytes: int, release: Callable[[BlockUsage], None]
) -> Block:
    """The block for a confirmed loan. If the range already has one, the new loan is returned."""
    with _mapping:
        if block := slab.blocks.get(offset):
            release(BlockUsage())
        return block or Block(slab, offset, nbytes, release)


def mark_as_users(regions: Iterable[Region]) -> None:
    for region in regions:
        if isinstance(block := region.owner, Block):
            block.is_users = True
            block.usage.was_inherited |= block.slab.is_private  # later forks skip a private slab


def shared_block(region: Region) -> Block | None:
    """The block of shared memory that holds a region, if one does."""
    owner = region.owner
    is_shared = isinstance(owner, Block) and region.gpu is None and not owner.slab.is_private
    return cast(Block, owner) if is_shared else None


def block_at(address: int, nbytes: int) -> Block | None:
    """Recognise shared memory that comes back from the user as a plain tensor."""
    for reference in _mapped.valuerefs():
        if (slab := reference()) and 0 <= address - slab.address < slab.nbytes:
            exact = slab.blocks.get(address - slab.address)
            for block in [exact] if exact else slab.live_blocks():
                if block.address <= address and address + nbytes <= block.address + block.nbytes:
                    return block
    return None


def on_death(
    anchor: object, callback: Callable[..., object], *args: object
) -> Callable[[], object]:
    """Call back when `anchor` dies, but neither at exit nor in a forked child.

    Returns a function that cancels the call.
    """
    pid = os.getpid()
    finaliser = weakref.finalize(anchor, lambda: pid == os.getpid() and callback(*args))
    finaliser.atexit = False
    return finaliser.detach


def _live_slabs() -> list[SharedSlab]:
    return [slab for reference in _mapped.valuerefs() if (slab := reference())]


def _unmap(address: int, nbytes: int, fd: int) -> None:
    _libc.munmap(address, nbytes)
    os.close(fd)


def _before_fork() -> None:
    """Make each slab that holds a user's tensors ordinary memory, which a fork copies on write.

    Parent and child both still read the memfd's pages, so nobody may reuse those tensors' blocks.
    """
    for slab in _live_slabs():
        if blocks := [block for block in slab.live_blocks() if block.is_users]:
            for block in blocks:
                block.usage.was_inherited = True
            slab.make_private()


def _in_child() -> None:
    """The loop's thread may have made a result since `_before_fork`."""
    for slab in _live_slabs():
        slab.make_private()


os.register_at_fork(before=_before_fork, after_in_child=_in_child)
