"""Chooses a device's port, and the address to use on it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import IPv6Address
from typing import NamedTuple

from tensorex.errors import InvalidArgumentError, TransportError
from tensorex.transports.rdma.device import verbs
from tensorex.transports.rdma.device.handles import Handle
from tensorex.transports.rdma.device.settings import MTUS, Settings


class Gid(NamedTuple):
    slot: int  # its index in the port's table
    address: IPv6Address
    roce_v2: bool

    def is_ip(self, ip: str | None) -> bool:
        return str(self.address.ipv4_mapped or self.address) == ip


@dataclass(frozen=True)
class Port:
    number: int
    infiniband: bool
    lid: int
    gid: Gid
    routed: bool  # its packets need a global route header
    mtu: int
    max_message: int


def choose_port(context: Handle, settings: Settings, listen_ip: str | None) -> Port:
    """The first active port with a usable address."""
    count = context.query_device().phys_port_cnt
    if settings.port is not None and settings.port > count:
        raise InvalidArgumentError(f"RDMA_DEVICE_PORT is {settings.port}, but the last is {count}")
    ports = {number: context.query_port(number) for number in range(1, count + 1)}
    problems = []
    for number, port in ports.items():
        if settings.port not in (None, number):
            continue
        if port.state != verbs.IBV_PORT_ACTIVE:
            problems.append(f"port {number} is not active: check its link and `ibv_devinfo`")
            continue
        gids = _gids(context, number, sum(each.gid_tbl_len for each in ports.values()))
        if not gids:
            problems.append(f"port {number} has no usable GID: give its interface an IP address")
            continue
        if settings.pkey_index >= port.pkey_tbl_len:
            raise InvalidArgumentError(
                f"RDMA_PKEY is {settings.pkey_index}, but it is an index into a table of "
                f"{port.pkey_tbl_len}"
            )
        infiniband = port.link_layer != verbs.IBV_LINK_LAYER_ETHERNET
        if settings.gid_index is not None:
            gid = _gid_at(gids, settings.gid_index)
        else:
            gid = gids[0] if infiniband else best_roce_gid(gids, listen_ip)
        return Port(
            number=number,
            infiniband=infiniband,
            lid=port.lid,
            gid=gid,
            routed=not infiniband or gid.slot > 0 or bool(port.flags & verbs.IBV_QPF_GRH_REQUIRED),
            mtu=min(settings.mtu, MTUS[port.active_mtu - 1]),
            max_message=port.max_msg_sz,
        )
    raise TransportError("; ".join(problems) or "it has no port")


def best_roce_gid(gids: Iterable[Gid], listen_ip: str | None) -> Gid:
    """Version 2 crosses routers, and an IPv4 address is the likeliest to have been routed."""

    def merit(gid: Gid) -> tuple[bool, ...]:
        ipv4 = gid.address.ipv4_mapped
        routable = not (ipv4 or gid.address).is_link_local
        return gid.roce_v2, routable, ipv4 is not None, gid.is_ip(listen_ip)

    return max(gids, key=merit)


def _gids(context: Handle, port: int, table_size: int) -> list[Gid]:
    return [
        Gid(
            entry.gid_index,
            IPv6Address(context.query_gid(port, entry.gid_index).gid),
            entry.gid_type == verbs.IBV_GID_TYPE_ROCE_V2,
        )
        for entry in context.query_gid_table(table_size)
        if entry.port_num == port
    ]


def _gid_at(gids: list[Gid], slot: int) -> Gid:
    for gid in gids:
        if gid.slot == slot:
            return gid
    known = ", ".join(f"{gid.slot} ({gid.address.ipv4_mapped or gid.address})" for gid in gids)
    raise InvalidArgumentError(f"RDMA_GID_INDEX is {slot}, but the port has only {known}")
