"""The queues of a reliable connection: a queue pair, and a completion queue that wakes the loop."""

from __future__ import annotations

import asyncio
import errno
import os
import secrets
import select
from collections.abc import Callable
from contextlib import ExitStack
from ipaddress import IPv6Address

from tensorex.errors import TransportError
from tensorex.transports.rdma.device import verbs
from tensorex.transports.rdma.device.devices import Device
from tensorex.transports.rdma.device.ports import find_neighbour, plain_ip
from tensorex.transports.rdma.device.settings import MTUS
from tensorex.transports.rdma.device.verbs import Handle
from tensorex.v1.rdma_pb2 import RdmaAddress

MIXED_LINK_LAYERS = "one end is on InfiniBand and the other on RoCE: choose with RDMA_DEVICE"
_HOP_LIMIT = 255
# A wire's credits should never let a receive be missing. If one is, wait 0.64 ms and try again.
_RNR_TIMER, _RNR_RETRY_FOR_EVER = 12, 7
_GID_BYTES, _SUBNET_BYTES = 16, 8
_NUMBER_BITS, _LID_BITS, _DEPTH_BITS = 24, 16, 8


class ChannelGroup:
    """Many completion channels behind one file descriptor.

    uvloop takes the GIL anew for each descriptor that is ready. Beside a busy thread, a turn of the
    loop would otherwise take 5 ms for every connection.
    """

    def __init__(self) -> None:
        self._loop, self._epoll = asyncio.get_running_loop(), select.epoll()
        self._callbacks: dict[int, Callable[[], None]] = {}
        self._loop.add_reader(self._epoll.fileno(), self._dispatch)

    def add_reader(self, fd: int, callback: Callable[[], None]) -> None:
        self._epoll.register(fd, select.EPOLLIN)
        self._callbacks[fd] = callback

    def remove_reader(self, fd: int) -> None:
        if self._callbacks.pop(fd, None):
            self._epoll.unregister(fd)

    def close(self) -> None:
        self._callbacks.clear()
        self._loop.remove_reader(self._epoll.fileno())
        self._epoll.close()

    def _dispatch(self) -> None:
        for fd, _ in self._epoll.poll(0, len(self._callbacks) + 1):
            if callback := self._callbacks.get(fd):
                callback()


class CompletionQueue:
    def __init__(
        self,
        device: Device,
        capacity: int,
        on_ready: Callable[[], None],
        opened: ExitStack,
        group: ChannelGroup | None,
    ) -> None:
        """`on_ready` runs on the loop when there may be something to `take`. `opened` closes it."""
        self._capacity = capacity
        watcher = group or asyncio.get_running_loop()
        with verbs.attempting("create a completion queue"):
            self._channel, fd = verbs.open_channel(device.context)
            opened.callback(verbs.close, self._channel)
            os.set_blocking(fd, False)  # pyverbs would wait with the GIL held
            self.handle = verbs.library().CQ(device.context, self._capacity, None, self._channel)
            opened.callback(verbs.close, verbs.keep(self.handle))
            self.handle.req_notify()
            watcher.add_reader(fd, on_ready)
            opened.callback(watcher.remove_reader, fd)

    def take(self) -> list[Handle]:
        """Every completion so far, in order."""
        try:
            with verbs.attempting("read the completion channel"):
                self._channel.get_cq_event(self.handle)
                self.handle.ack_events(1)
                self.handle.req_notify()  # before the poll, or one could slip in between
        except TransportError as error:
            if verbs.errno_of(error) != errno.EAGAIN:
                raise
        return self.poll()

    def poll(self) -> list[Handle]:
        """As `take`, with no system call. The loop may then be woken for nothing."""
        with verbs.attempting("poll for completions"):
            completions: list[Handle] = self.handle.poll(self._capacity)[1]
        return completions


class QueuePair:
    """One end of a reliable connection.

    A connection for READs serves one direction, so its reader can replace it without agreement.
    A wire's connection is never replaced, and both ends WRITE on it.
    """

    def __init__(
        self,
        device: Device,
        on_ready: Callable[[], None] | None = None,
        *,
        writes: int = 0,
        group: ChannelGroup | None = None,
    ) -> None:
        """Without `on_ready` it is the holder, and has no `completions`. With `writes`, the depth
        of each queue, it is one end of a wire. Otherwise it is the reader."""
        self._device, self._reads = device, on_ready is not None and not writes
        port = self._port = device.current_port()
        with ExitStack() as opened:
            if on_ready is None:
                self._access = verbs.IBV_ACCESS_REMOTE_READ
                self.handle = device.create_queue_pair(device.silent_queue, 1)
            elif writes:
                self._access = verbs.IBV_ACCESS_REMOTE_WRITE
                self.completions = CompletionQueue(device, 2 * writes, on_ready, opened, group)
                self.handle = device.create_wire_pair(self.completions.handle, writes)
            else:
                self._access = 0
                self.completions = CompletionQueue(
                    device, device.queue_depth, on_ready, opened, group
                )
                self.handle = device.create_queue_pair(self.completions.handle, device.queue_depth)
            self._opened = opened.pop_all()
        self._windows: list[verbs.MemoryWindow] = []
        self.address = RdmaAddress(
            queue_pair=self.handle.qp_num,
            first_packet=secrets.randbits(_NUMBER_BITS),  # so that an old connection's strays miss
            infiniband=port.infiniband,
            lid=port.lid,
            gid=port.gid.address.packed,
            routed=port.routed,
            mtu=port.mtu,
            read_depth=device.reads_issued if self._reads else device.reads_served,
            max_message=port.max_message,
        )

    def connect(self, peer: RdmaAddress) -> None:
        """Unless the peer is this port, `find_route` comes first."""
        own, device, settings = self.address, self._device, self._device.settings
        depth = min(own.read_depth, peer.read_depth)
        self.peer_name = _name_of(peer)
        with verbs.attempting(f"connect {device.name} to {self.peer_name}"):
            state = verbs.library().QPAttr(port_num=self._port.number)
            state.pkey_index = settings.pkey_index
            state.qp_access_flags = self._access
            state.ah_attr = self._path_to(peer)
            state.path_mtu = MTUS.index(min(own.mtu, peer.mtu)) + 1
            state.dest_qp_num = peer.queue_pair
            state.rq_psn, state.sq_psn = peer.first_packet, own.first_packet
            state.max_rd_atomic = depth if self._reads else 1
            state.max_dest_rd_atomic = 1 if self._reads else depth
            state.timeout, state.retry_cnt = settings.timeout, settings.retry_count
            state.min_rnr_timer, state.rnr_retry = _RNR_TIMER, _RNR_RETRY_FOR_EVER
            self.handle.to_rts(state)

    def _path_to(self, peer: RdmaAddress) -> Handle:
        library, port, settings = verbs.library(), self._port, self._device.settings
        other_subnet = peer.gid[:_SUBNET_BYTES] != self.address.gid[:_SUBNET_BYTES]
        route = None
        if port.routed or peer.routed or other_subnet:
            route = library.GlobalRoute(
                dgid=library.GID(peer.gid.hex(":", 2)),
                sgid_index=port.gid.table_index,
                hop_limit=_HOP_LIMIT,
                traffic_class=settings.traffic_class,
            )
        return library.AHAttr(
            dlid=peer.lid,
            sl=settings.service_level,
            port_num=port.number,
            is_global=int(route is not None),
            gr=route,
        )

    def new_memory_window(self) -> verbs.MemoryWindow:
        """A memory window that is closed with the connection."""
        self._windows.append(verbs.new_memory_window(self._device.domain))
        return self._windows[-1]

    def explain(self, request: str, status: int) -> str:
        """Why a work request, such as "a READ from" the peer, failed."""
        reason = f"{verbs.library().cqe_status_to_str(status)} ({status})"
        if status == verbs.IBV_WC_RETRY_EXC_ERR:
            reason += "; check that the ports reach each other, RDMA_GID_INDEX and RDMA_TIMEOUT"
        return f"{request} {self.peer_name} on {self._device.name} failed: {reason}"

    def close(self) -> None:
        """Once this returns, the device touches no memory on the connection's behalf."""
        while self._windows:  # first, as a bound memory window may keep its queue pair alive
            verbs.close(self._windows.pop().handle)
        verbs.close(self.handle)
        self._opened.close()


async def find_route(device: Device, peer: RdmaAddress) -> None:
    """Check a peer's address, and see to it that connecting to it will not block."""
    check_address(peer)
    port = device.port or device.current_port()
    if peer.infiniband != port.infiniband:
        raise TransportError(MIXED_LINK_LAYERS)
    if not port.infiniband and not await find_neighbour(port.gid, IPv6Address(peer.gid)):
        raise TransportError(
            f"cannot connect {device.name} to {_name_of(peer)}: nothing answers for that address"
        )


def _name_of(peer: RdmaAddress) -> str:
    return f"LID {peer.lid}" if peer.infiniband else str(plain_ip(IPv6Address(peer.gid)))


def check_address(peer: RdmaAddress) -> None:
    fits = {
        "queue_pair": not peer.queue_pair >> _NUMBER_BITS,
        "first_packet": not peer.first_packet >> _NUMBER_BITS,
        "lid": not peer.lid >> _LID_BITS,
        "gid": len(peer.gid) == _GID_BYTES,
        "mtu": peer.mtu in MTUS,
        "read_depth": not peer.read_depth >> _DEPTH_BITS,
        "max_message": peer.max_message >= peer.mtu,
    }
    if wrong := [field for field, fit in fits.items() if not fit]:
        raise TransportError(f"the peer's RDMA address has a malformed {wrong[0]}")
