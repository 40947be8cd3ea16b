"""Slabs of shareable memory, and the blocks that are in use on them."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import mmap
import os
import secrets
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import cast

from tensorex.errors import ResourceExhaustedError
from tensorex.memory.range_locks import (
    EVERYTHING,
    Range,
    RangeLocks,
    guard,
    lock,
    others_lock,
    reopen,
    whole_pages,
)
from tensorex.memory.regions import Allocation, Region
from tensorex.quantities import format_size

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_long, ctypes.c_long]
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_MAP_FIXED, _MFD_CLOEXEC, _MFD_ALLOW_SEALING, _PUNCH_HOLE = 0x10, 1, 2, 3
_ADD_SEALS, _GET_SEALS, _SEAL_SHRINK = 1033, 1034, 2

_mapped: weakref.WeakValueDictionary[int, SharedSlab] = weakref.WeakValueDictionary()
_slabs: weakref.WeakValueDictionary[int, SharedSlab] = weakref.WeakValueDictionary()  # by address
_pages_for_child: list[int] = []  # during a fork


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def new_memfd(nbytes: int) -> int:
    # Not `os.memfd_create`, which Pythons built against an old libc, such as conda's, lack.
    fd: int = _libc.memfd_create(b"tensorex", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if fd == -1:
        raise _last_error()
    os.ftruncate(fd, nbytes)
    return fd


def _map(fd: int, nbytes: int) -> int:
    address: int = _libc.mmap(None, nbytes, _READ_WRITE, mmap.MAP_SHARED, fd, 0)
    if address == -1:
        raise _last_error()
    return address


def _lock_by_mapping(fd: int, ranges: Iterable[Range]) -> int:
    """Map a page that keeps some ranges locked, even in a child that closes every descriptor."""
    with open(reopen(fd), "rb", buffering=0) as other:
        for each in ranges:
            lock(other.fileno(), *each)
        return _map(other.fileno(), mmap.PAGESIZE)


@cache
def _locks_work() -> bool:
    """A sandbox that lost such a lock would corrupt results. Without locks, no range is freed."""
    with open(new_memfd(mmap.PAGESIZE), "rb", buffering=0) as trial:
        try:
            page = _lock_by_mapping(trial.fileno(), [EVERYTHING])
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
                raise
            return False
        is_locked = others_lock(trial.fileno(), *EVERYTHING) is not None
        _libc.munmap(page, mmap.PAGESIZE)
        return is_locked


class Slab:
    """One allocation from the system, which goes back when the last reference dies."""

    is_private = False  # a fork has cut it off from other processes

    def __init__(self, address: int, nbytes: int, gpu: int | None = None) -> None:
        self.address, self.nbytes, self.gpu = address, nbytes, gpu
        self.used_up_to = 0
        self.blocks: weakref.WeakValueDictionary[Range, Block] = weakref.WeakValueDictionary()

    def discard(self, offset: int, nbytes: int) -> None:
        """Say that a range will never be used again."""

    def abandon(self) -> None:
        """Say that its pool has let go of it."""

    def unseen(self, offset: int, nbytes: int) -> list[Range]:
        """The pieces of a range, whose block has died here, that no process sees any more."""
        return []

    def can_be_reclaimed(self) -> bool:
        """Whether the answer of `unseen` can change while this slab lives."""
        return False

    def live_blocks(self) -> list[Block]:
        return [block for reference in self.blocks.valuerefs() if (block := reference())]


class SharedSlab(Slab):
    """A mapped memfd. Its id is the same in every process that maps it.

    Its maker seals it and locks the byte after its end, so others can tell when no pool has it.
    The first release takes no locks, so a descriptor that is passed on comes with a lock on
    everything. A receiver that locks what it keeps exchanges it for a descriptor of its own.
    """

    is_own = False  # this process made it
    _is_managed = False  # and has not abandoned it

    def __init__(self, slab_id: int, fd: int) -> None:
        """Map a file descriptor, which the slab then owns."""
        nbytes = os.fstat(fd).st_size
        try:
            self.locks = RangeLocks(fd, nbytes) if _locks_work() else None
            address = _map(fd, nbytes)
        except OSError:
            os.close(fd)
            raise
        super().__init__(address, nbytes)
        self.id, self.fd = slab_id, fd
        on_death(self, _unmap, address, nbytes, fd)
        _mapped[slab_id] = _slabs[address] = self

    @classmethod
    def create(cls, nbytes: int) -> SharedSlab:
        try:
            # A memfd is not charged until it is touched. Asking for private memory first turns
            # a hopeless size into an error here, and not into a kill later.
            mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE).close()
            slab = cls(secrets.randbits(64), new_memfd(nbytes))
            slab.is_own = slab._is_managed = True
            if slab.locks is not None:
                lock(slab.fd, nbytes, 1)
                fcntl.fcntl(slab.fd, _ADD_SEALS, _SEAL_SHRINK)
        except (OSError, OverflowError) as error:
            raise ResourceExhaustedError(
                f"cannot allocate {format_size(nbytes)} of host memory: {error}"
            ) from error
        return slab

    @staticmethod
    def find(slab_id: int) -> SharedSlab | None:
        return _mapped.get(slab_id)

    @classmethod
    def map(cls, slab_id: int, fd: int) -> SharedSlab:
        """This process's one shared mapping of a peer's slab. It closes the file descriptor."""
        with guard, open(fd, "rb", buffering=0):
            return cls.find(slab_id) or cls(slab_id, reopen(fd) if _locks_work() else os.dup(fd))

    def descriptor_to_pass(self) -> int:
        """The caller closes it."""
        if self.locks is None:
            return os.dup(self.fd)
        lock(fd := reopen(self.fd), *EVERYTHING)
        return fd

    def hold(self, offset: int, nbytes: int) -> None:
        """Keep the maker from reusing a range, even if it loses touch with this process."""
        if self.locks is not None:
            self.locks.hold(offset, nbytes)

    def release(self, offset: int, nbytes: int) -> None:
        if self.locks is not None:
            with guard:
                for start, size in self.locks.release(offset, nbytes):
                    if self.is_private and not self._is_managed:  # free what was copied on write
                        _libc.madvise(self.address + start, size, mmap.MADV_DONTNEED)
                self.trim(offset, nbytes)

    def abandon(self) -> None:
        """Make it an orphan, whose blocks keep their pages by locks, as borrowed ones do."""
        if self.locks is not None:
            with guard:
                for block in self.live_blocks():
                    self.hold(block.offset, block.nbytes)
                    on_death(block, self.release, block.offset, block.nbytes)
                self._is_managed = False
                lock(self.fd, self.nbytes, 1, fcntl.F_UNLCK)
                self.trim(0, self.nbytes)

    def trim(self, offset: int, nbytes: int) -> None:
        """Free what nobody keeps of a range, if no pool is left to do so."""
        if self.is_orphan:
            with guard:
                for each in self.unseen(offset, nbytes):
                    self.discard(*each)

    def unseen(self, offset: int, nbytes: int) -> list[Range]:
        return [] if self.locks is None else self.locks.unlocked(offset, nbytes)

    def can_be_reclaimed(self) -> bool:
        return self.locks is not None and others_lock(self.fd, self.nbytes + 1, 1) is None

    @property
    def frees_by_locks(self) -> bool:
        """Whether its maker and all who map it know of locks, as the first release does not."""
        return self.can_be_reclaimed() and bool(fcntl.fcntl(self.fd, _GET_SEALS) & _SEAL_SHRINK)

    @property
    def is_orphan(self) -> bool:
        """Whether its maker has gone, and everyone who is left locks what it keeps."""
        has_maker = self._is_managed or self.locks is None or others_lock(self.fd, self.nbytes, 1)
        return not has_maker and self.frees_by_locks

    @property
    def allocated_bytes(self) -> int:
        return os.fstat(self.fd).st_blocks * 512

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
    is_locked: bool = False  # by a forked child or by results that outlive it, in some process

    @property
    def may_be_seen(self) -> bool:
        """Whether some process may still see the block, so that only its locks can tell."""
        return self.is_locked or self.loans > 0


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
        self.results: list[weakref.ref[Region]] = []  # those that do not fill it
        slab.used_up_to = max(slab.used_up_to, offset + nbytes)
        on_death(self, release, self.usage)
        slab.blocks[offset, nbytes] = self

    def region(self) -> Region:
        return Region(self.address, self.nbytes, self, self.slab.gpu)

    def allocation(self) -> Allocation:
        if self.slab.is_private:  # the slab's registrations name its old, shared pages
            return Allocation(self, self.address, self.nbytes)
        return Allocation(self.slab, self.slab.address, self.slab.nbytes)


def borrowed_block(
    slab: Slab, offset: int, nbytes: int, release: Callable[[BlockUsage], None]
) -> Block:
    """The block for a confirmed loan or a lock. If the range has one, the new hold is released."""
    with guard:
        if block := slab.blocks.get((offset, nbytes)):
            release(BlockUsage())
        return block or Block(slab, offset, nbytes, release)


def shared_block(region: Region) -> Block | None:
    """The block of shared memory that holds a region, if one does."""
    owner = region.owner
    is_shared = isinstance(owner, Block) and region.gpu is None and not owner.slab.is_private
    return cast(Block, owner) if is_shared else None


def block_at(address: int, nbytes: int) -> Block | None:
    """Recognise shared memory that comes back from the user as a plain tensor."""
    for reference in _mapped.valuerefs():
        if (slab := reference()) and 0 <= address - slab.address < slab.nbytes:
            exact = slab.blocks.get(whole_pages(address - slab.address, nbytes))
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


def live_slabs() -> list[SharedSlab]:
    return [slab for reference in _slabs.valuerefs() if (slab := reference())]


def shared_bytes() -> int:
    """What the kernel has allocated for the slabs that this process made or was left with."""
    slabs = {slab.id: slab for slab in live_slabs() if slab.is_own or slab.is_orphan}
    return sum(slab.allocated_bytes for slab in slabs.values())


def trim_orphans() -> None:
    """Free what nobody keeps of slabs whose makers have gone, or one result would pin them all."""
    for slab in live_slabs():
        if slab.locks and 0 < slab.locks.nbytes < slab.allocated_bytes:
            slab.trim(0, slab.nbytes)


def _unmap(address: int, nbytes: int, fd: int) -> None:
    _libc.munmap(address, nbytes)
    os.close(fd)


def _before_fork() -> None:
    """Make each slab that holds a user's tensors ordinary memory, which a fork copies on write.

    Parent and child both still read the memfd's pages, so the child gets locks on those tensors.
    """
    guard.acquire()
    for slab in live_slabs():
        if blocks := [block for block in slab.live_blocks() if block.is_users]:
            for block in blocks:
                block.usage.is_locked = True
            if not slab.is_private:
                slab.make_private()
            ranges = sorted((block.offset, block.nbytes) for block in blocks)
            try:
                _pages_for_child.append(_lock_by_mapping(slab.fd, ranges))
            except OSError:  # the child then shares this process's locks, which must stay
                for each in ranges:
                    slab.hold(*each)


def _in_parent() -> None:
    while _pages_for_child:
        _libc.munmap(_pages_for_child.pop(), mmap.PAGESIZE)
    guard.release()


def _in_child() -> None:
    _pages_for_child.clear()
    guard.release()
    for slab in live_slabs():
        if not slab.is_private:
            slab.make_private()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
