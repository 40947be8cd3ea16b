"""A port's address, and finding the way from it to a peer's."""

from __future__ import annotations

import asyncio
import fcntl
import socket
import termios
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple

from tensorex.errors import InvalidArgumentError, TransportError
from tensorex.transports.rdma.device import verbs
from tensorex.transports.rdma.device.settings import MTUS, RdmaSettings
from tensorex.transports.rdma.device.verbs import Handle

NEIGHBOUR_SECONDS = 1.2  # long enough for the kernel to ask twice
_SO_BINDTOIFINDEX = 62
_DISCARD_PORT = 9
_NOTHING_QUEUED = bytes(4)


def plain_ip(gid: IPv6Address) -> IPv4Address | IPv6Address:
    return gid.ipv4_mapped or gid


class Gid(NamedTuple):
    table_index: int  # in the port's table of GIDs
    address: IPv6Address
    roce_v2: bool
    interface: int = 0  # the index of a RoCE port's network interface

    def bound_socket(self) -> socket.socket:
        """Raises OSError unless this network namespace has the address."""
        ip = plain_ip(self.address)
        sock = socket.socket(
            socket.AF_INET if ip.version == 4 else socket.AF_INET6, socket.SOCK_DGRAM
        )
        try:
            sock.bind((str(ip), 0) if ip.version == 4 else (str(ip), 0, 0, self.interface))
        except OSError:
            sock.close()
            raise
        return sock

    def is_local(self) -> bool:
        """In a container the table also has the addresses of other network namespaces."""
        with suppress(OSError), self.bound_socket():
            return True
        return False


@dataclass(frozen=True)
class Port:
    number: int
    infiniband: bool
    lid: int
    gid: Gid
    routed: bool  # its packets need a global route header
    mtu: int
    max_message: int


def query_port(context: Handle, number: int, settings: RdmaSettings, listen_ip: str | None) -> Port:
    """The port as it is now, with its best address. Raises if it cannot be used."""
    count = context.query_device().phys_port_cnt
    if settings.port is not None and settings.port > count:
        raise InvalidArgumentError(f"RDMA_DEVICE_PORT is {settings.port}, but the last is {count}")
    port = context.query_port(number)
    if port.state != verbs.IBV_PORT_ACTIVE:
        raise TransportError(f"port {number} is not active: check its link and `ibv_devinfo`")
    if not (gids := _gids(context, number, count * port.gid_tbl_len)):
        raise TransportError(f"port {number} has no usable GID: give its interface an IP address")
    if settings.pkey_index >= port.pkey_tbl_len:
        raise InvalidArgumentError(
            f"RDMA_PKEY is {settings.pkey_index}, but it is an index into a table of "
            f"{port.pkey_tbl_len}"
        )
    infiniband = port.link_layer != verbs.IBV_LINK_LAYER_ETHERNET
    if settings.gid_index is not None:
        gid = _gid_at(gids, settings.gid_index)
    elif infiniband:
        gid = next(iter(gids.values()))
    else:
        gid = gids.get(settings.nccl_gid_index) or best_roce_gid(gids.values(), listen_ip)
    return Port(
        number=number,
        infiniband=infiniband,
        lid=port.lid,
        gid=gid,
        routed=not infiniband
        or gid.table_index > 0
        or bool(port.flags & verbs.IBV_QPF_GRH_REQUIRED),
        mtu=min(settings.mtu, MTUS[port.active_mtu - 1]),
        max_message=port.max_msg_sz,
    )


def best_roce_gid(gids: Iterable[Gid], listen_ip: str | None) -> Gid:
    """Version 2 crosses routers, and an IPv4 address is the likeliest to have been routed."""

    def merit(gid: Gid) -> tuple[bool, ...]:
        ip = plain_ip(gid.address)
        return (
            gid.roce_v2,
            not ip.is_link_local,
            gid.is_local(),
            ip.version == 4,
            str(ip) == listen_ip,
        )

    return max(gids, key=merit)


def _gids(context: Handle, port: int, table_size: int) -> dict[int | None, Gid]:
    return {
        entry.gid_index: Gid(
            entry.gid_index,
            IPv6Address(context.query_gid(port, entry.gid_index).gid),
            entry.gid_type == verbs.IBV_GID_TYPE_ROCE_V2,
            entry.ndev_ifindex,
        )
        for entry in context.query_gid_table(table_size)
        if entry.port_num == port
    }


def _gid_at(gids: dict[int | None, Gid], index: int) -> Gid:
    if index in gids:
        return gids[index]
    known = ", ".join(f"{gid.table_index} ({plain_ip(gid.address)})" for gid in gids.values())
    raise InvalidArgumentError(f"RDMA_GID_INDEX is {index}, but the port has only {known}")


async def find_neighbour(own: Gid, peer: IPv6Address) -> bool:
    """Have the kernel learn the Ethernet address that leads to a peer. False if none answers.

    Connecting would wait a second for it, with the GIL held. A datagram waits for the same answer,
    in its socket's queue. If it cannot even be sent, connecting fails at once and says why.
    """
    with suppress(OSError), own.bound_socket() as sock:
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, _SO_BINDTOIFINDEX, own.interface)
        waited = 0.0  # not by the clock, which also runs while the loop is blocked
        for _ in range(2):  # the first also leaves the queue if an earlier search is given up
            sock.sendto(b"", (str(plain_ip(peer)), _DISCARD_PORT))
            while fcntl.ioctl(sock, termios.TIOCOUTQ, _NOTHING_QUEUED) != _NOTHING_QUEUED:
                if waited > NEIGHBOUR_SECONDS:
                    return False
                await asyncio.sleep(pause := max(0.001, waited / 8))
                waited += pause
    return True
