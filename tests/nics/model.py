"""A model of InfiniBand NICs in place of pyverbs, for the NICs of a made-up machine.

A NIC shares its rate among the queue pairs that have READs posted, and no queue pair gets more than
a ConnectX-7's would. Time is the real clock's, and bytes keep flowing whoever holds the GIL. Like
pyverbs, no call releases it. There are no memory windows, and so no wires.
"""

import ctypes
import errno
import itertools
import math
import os
import time
from collections import deque
from contextlib import contextmanager
from types import SimpleNamespace as Record
from unittest import mock

from tensorex.transports.rdma.device import nics, verbs
from tensorex.transports.rdma.registration import quotas

QUEUE_PAIR_SHARE = 38 / 50  # of the link
_libc = ctypes.PyDLL(None)
_Timer = ctypes.c_long * 4
_numbers = itertools.count(1)


class VerbsError(Exception):
    def __init__(self, code):
        super().__init__(os.strerror(code))
        self.error_code = code


class Fabric:
    """Every worker in the process sees the same NICs, as if their hosts were alike."""

    def __init__(self, machine, *, speed=1.0, moves_bytes=True):
        """`speed` scales the links. Without `moves_bytes`, the holder may be another process."""
        self.machine, self.speed, self.moves_bytes = machine, speed, moves_bytes
        self.nics = {name: Nic(self, name, lid) for lid, name in enumerate(machine.nics, 1)}
        self.by_lid = {nic.lid: nic for nic in self.nics.values()}
        self.reaches = lambda reader, holder, nbytes: True  # by the NICs' names
        self.silence = 0.02  # until a READ that reaches nobody fails
        self.registered, self.queue_pairs, self.events = {}, set(), []

    def set_link(self, name, rate):
        self.machine.set_link(name, rate)
        for queue_pair in list(self.queue_pairs):
            queue_pair.nic.advance()
            queue_pair.check_route()

    def carried(self):
        """The bytes since the last call, by the reader's NIC and the holder's."""
        totals = {}
        for kind, *pair, nbytes in self.events:
            if kind == "read" and nbytes:
                totals[tuple(pair)] = totals.get(tuple(pair), 0) + nbytes
        self.events.clear()
        return totals


class Nic:
    def __init__(self, fabric, name, lid):
        self.fabric, self.name, self.lid = fabric, name, lid
        self.busy, self._now = [], time.monotonic()

    @property
    def is_up(self):
        return bool(self.fabric.machine.nics[self.name])

    def share(self):
        """In bytes a second, for each busy queue pair."""
        link = (self.fabric.machine.nics[self.name] or 1) * 125e6 * self.fabric.speed
        return link * min(QUEUE_PAIR_SHARE, 1 / len(self.busy))

    def advance(self):
        left, self._now = (now := time.monotonic()) - self._now, now
        while self.busy:
            share = self.share()
            least = min(each.posted[0].left for each in self.busy)
            step = min(least, left * share)
            left -= step / share
            for each in list(self.busy):
                each.move(step)
            if step < least:
                break


class Context:
    cmd_fd = None

    def __init__(self, nic):
        self.nic = nic

    def query_device(self):
        depths = {"max_qp_init_rd_atom": 16, "max_qp_rd_atom": 16}
        return Record(phys_port_cnt=1, max_qp_wr=32768, max_cqe=1 << 22, **depths)

    def query_port(self, _):
        tables = {"gid_tbl_len": 1, "pkey_tbl_len": 1}
        link = {"link_layer": 1, "active_mtu": 5, "max_msg_sz": 1 << 30, "flags": 0}
        return Record(state=4 if self.nic.is_up else 1, lid=self.nic.lid, **tables, **link)

    def query_gid_table(self, _):
        return [Record(gid_index=0, port_num=1, gid_type=0, ndev_ifindex=0)]

    def query_gid(self, *_):
        return Record(gid=f"fe80::{self.nic.lid:x}")

    def close(self):
        pass


class Registration:
    __slots__ = ("access", "extent", "lkey", "nic", "rkey")

    def __init__(self, domain, nbytes, access, address):
        self.nic, self.access, self.extent = domain.nic, access, range(address, address + nbytes)
        self.lkey = self.rkey = next(_numbers)
        self.nic.fabric.registered[self.lkey] = self
        if self.nic.fabric.moves_bytes:
            self.nic.fabric.events.append(("register", self.nic.name, nbytes))

    def close(self):
        del self.nic.fabric.registered[self.lkey]


class Channel:
    fd = None

    def __init__(self, _):
        self.fd = _libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC)

    def wake_in(self, seconds):
        whole, nanoseconds = divmod(math.ceil(seconds * 1e9) + 1, 10**9)
        _libc.timerfd_settime(self.fd, 0, _Timer(0, 0, whole, nanoseconds), None)

    def get_cq_event(self, _):
        if _libc.read(self.fd, _Timer(), 8) < 0:
            raise VerbsError(errno.EAGAIN)

    def close(self):
        os.close(self.fd)


class CompletionQueue:
    queue_pair = None

    def __init__(self, context, capacity, _=None, channel=None):
        self.channel, self.done = channel, []

    def poll(self, _):
        self.queue_pair.nic.advance()
        self.queue_pair.check_route()
        done, self.done = self.done, []
        self.queue_pair.plan_wake()
        return len(done), done

    def req_notify(self, *_):
        pass

    ack_events = close = req_notify


class QueuePair:
    def __init__(self, domain, wanted):
        self.nic, self.fabric, self.qp_num = domain.nic, domain.nic.fabric, next(_numbers)
        self.completions, wanted.scq.queue_pair = wanted.scq, self
        self.posted, self.fails_at, self.peer = deque(), None, None
        self.fabric.queue_pairs.add(self)

    def to_rts(self, state):
        self.peer = self.fabric.by_lid[state.ah_attr.dlid]

    def post_send(self, request):
        self.nic.advance()
        chain, label = [], request.wr_id
        while request is not None:
            target = request.sg_list
            if request.num_sge:
                chain.append((target.addr, target.lkey, *request.remote, target.length))
            request = request.next_wr
        nbytes = sum(read[-1] for read in chain)
        self.posted.append(Record(label=label, chain=chain, nbytes=nbytes, left=nbytes))
        if len(self.posted) == 1:
            self.nic.busy.append(self)
        self.check_route()
        self.plan_wake()

    def check_route(self):
        if self in self.nic.busy and not (
            self.nic.is_up
            and self.peer.is_up
            and self.fabric.reaches(self.nic.name, self.peer.name, self.posted[0].nbytes)
        ):
            self.nic.busy.remove(self)
            self.fails_at = time.monotonic() + self.fabric.silence
            self.plan_wake()
        if self.fails_at is not None and time.monotonic() >= self.fails_at:
            self._complete(self.posted[0], verbs.IBV_WC_RETRY_EXC_ERR)

    def plan_wake(self):
        if self.completions.done:
            self.completions.channel.wake_in(0)
        elif self.fails_at is not None:
            self.completions.channel.wake_in(max(self.fails_at - time.monotonic(), 0))
        elif self in self.nic.busy:
            self.completions.channel.wake_in(self.posted[0].left / self.nic.share())

    def move(self, nbytes):
        (head := self.posted[0]).left -= nbytes
        if head.left <= 0:
            self.posted.popleft()
            status = max((self._copy(*read) for read in head.chain), default=0)
            if status or not self.posted:
                self.nic.busy.remove(self)
            self._complete(head, status)

    def _copy(self, here, local_key, there, remote_key, nbytes):
        if self.fabric.moves_bytes:
            assert self._covers(local_key, self.nic, here, nbytes, verbs.IBV_ACCESS_LOCAL_WRITE)
            if not self._covers(remote_key, self.peer, there, nbytes, verbs.IBV_ACCESS_REMOTE_READ):
                return verbs.IBV_WC_REM_ACCESS_ERR
            _libc.memmove(ctypes.c_void_p(here), ctypes.c_void_p(there), ctypes.c_size_t(nbytes))
            self.fabric.events.append(("read", self.nic.name, self.peer.name, nbytes))
        return verbs.IBV_WC_SUCCESS

    def _covers(self, key, nic, address, nbytes, access):
        found = self.fabric.registered.get(key)
        is_ours = found is not None and found.nic is nic and found.access & access
        return is_ours and address in found.extent and address + nbytes - 1 in found.extent

    def _complete(self, batch, status):
        self.completions.done.append(Record(wr_id=batch.label, status=status))

    def close(self):
        if self in self.nic.busy:
            self.nic.busy.remove(self)
        self.fabric.queue_pairs.discard(self)


class Request:
    def __init__(self, opcode, num_sge, sg, send_flags, next_wr=None):
        self.num_sge, self.next_wr = num_sge, next_wr

    def set_wr_rdma(self, key, address):
        self.remote = address, key


class Entry:
    def __init__(self, *_):
        pass


def _refuse(*_, **__):
    raise VerbsError(errno.EOPNOTSUPP)


@contextmanager
def modelled(machine, **options):
    """Workers that start in this block have the machine's NICs, and no locked-memory limit."""
    fabric = Fabric(machine, **options)
    library = Record(
        Context=lambda name: Context(fabric.nics[name]),
        PD=lambda context: Context(context.nic),
        MR=Registration,
        CompChannel=Channel,
        CQ=CompletionQueue,
        QP=QueuePair,
        SendWR=Request,
        SGE=Entry,
        PyverbsError=VerbsError,
        cqe_status_to_str={10: "remote access error", 12: "transport retry counter exceeded"}.get,
        is_fork_initialized=lambda: 2,
        **dict.fromkeys(("QPEx", "DmaBufMR"), _refuse),
        **dict.fromkeys(("AHAttr", "QPAttr", "QPCap", "QPInitAttr", "QPInitAttrEx"), Record),
    )
    requests = {
        name: verbs.cache(getattr(verbs, name).__wrapped__) for name in ("_chain", "_empty_read")
    }
    with (
        mock.patch.multiple(verbs, library=lambda: library, **requests),
        mock.patch.object(nics, "SYSFS", machine.root),
        mock.patch.object(quotas, "lockable_bytes", lambda: 1 << 44),
    ):
        yield fabric
