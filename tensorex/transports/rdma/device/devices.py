"""Chooses and opens verbs devices, their ports and addresses, as the RDMA_* variables say."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from ipaddress import IPv6Address
from typing import NamedTuple, TypeVar

from tensorex.errors import InvalidArgumentError, TensorexError, TransportError
from tensorex.transports.rdma.device import verbs
from tensorex.transports.rdma.device.verbs import Handle

T = TypeVar("T")
MTUS = (256, 512, 1024, 2048, 4096)
_MAX_READ_DEPTH = 255  # the field is one byte
_WIRE_REQUESTS = (
    verbs.IBV_QP_EX_WITH_RDMA_WRITE
    | verbs.IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
    | verbs.IBV_QP_EX_WITH_BIND_MW
    | verbs.IBV_QP_EX_WITH_LOCAL_INV
)


class RdmaSettings:
    """The RDMA_* environment variables, as they are now."""

    def __init__(self) -> None:
        names = (name.strip() for name in os.environ.get("RDMA_DEVICE", "").split(","))
        self.devices = tuple(dict.fromkeys(filter(None, names)))  # empty for all
        self.port = _number("RDMA_DEVICE_PORT", range(1, 256), default=None)
        self.gid_index = _number("RDMA_GID_INDEX", range(256), default=None)
        self.pkey_index = _number("RDMA_PKEY", range(1 << 16), default=0)
        self.queue_depth = _number("RDMA_QUEUE_DEPTH", range(1, 1 << 24), default=1024)
        self.timeout = _number("RDMA_TIMEOUT", range(32), default=14)
        self.retry_count = _number("RDMA_RETRY_CNT", range(8), default=7)
        self.service_level = _number("RDMA_SL", range(16), default=0)
        self.mtu = _number("RDMA_MTU", MTUS, default=MTUS[-1])
        self.traffic_class = _number("RDMA_TRAFFIC_CLASS", range(256), default=0)

    @property
    def retry_seconds(self) -> float:
        """How long a device tries a silent peer for."""
        return 4.096e-6 * (1 << self.timeout) * (self.retry_count + 1)


def _number(variable: str, allowed: Sequence[int], *, default: T) -> int | T:
    text = os.environ.get(variable, "").strip()
    if not text:
        return default
    if text.isdecimal() and int(text) in allowed:
        return int(text)
    if isinstance(allowed, range):
        wanted = f"a whole number from {allowed[0]} to {allowed[-1]}"
    else:
        wanted = f"one of {', '.join(map(str, allowed))}"
    raise InvalidArgumentError(f"{variable} must be {wanted}, not {text!r}")


class Gid(NamedTuple):
    table_index: int  # in the port's table of GIDs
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


def choose_port(context: Handle, settings: RdmaSettings, listen_ip: str | None) -> Port:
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
            routed=not infiniband
            or gid.table_index > 0
            or bool(port.flags & verbs.IBV_QPF_GRH_REQUIRED),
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


def _gid_at(gids: list[Gid], index: int) -> Gid:
    for gid in gids:
        if gid.table_index == index:
            return gid
    known = ", ".join(f"{g.table_index} ({g.address.ipv4_mapped or g.address})" for g in gids)
    raise InvalidArgumentError(f"RDMA_GID_INDEX is {index}, but the port has only {known}")


@dataclass(slots=True)
class Counters:
    """What would set the speed on a real NIC, counted so that it can be tested without one."""

    connections: int = 0  # made for reading
    registrations: int = 0
    deregistrations: int = 0
    work_requests: int = 0  # READs
    completions: int = 0  # of READs
    writes: int = 0  # on wires: frames' fragments, eager data, notices and credits
    bindings: int = 0  # requests that open or shut a memory window
    regrows: int = 0  # times that a value outgrew this end's tensor buffers
    payload_copies: int = 0  # of eager data that this end could not write from where it lay


class Device:
    """One port of one NIC, with the protection domain of its registrations and queue pairs."""

    def __init__(self, name: str, settings: RdmaSettings, listen_ip: str | None) -> None:
        self.name, self.settings = name, settings
        library = verbs.library()
        with ExitStack() as opened, verbs.attempting("open it"):
            self.context = library.Context(name=name)
            opened.callback(verbs.close, verbs.keep(self.context, self.context.cmd_fd))
            self.port = choose_port(self.context, settings, listen_ip)
            limits = self.context.query_device()
            self.queue_depth: int = min(settings.queue_depth, limits.max_qp_wr, limits.max_cqe)
            self.reads_issued: int = min(limits.max_qp_init_rd_atom, _MAX_READ_DEPTH)
            self.reads_served: int = min(limits.max_qp_rd_atom, _MAX_READ_DEPTH)
            self.domain = verbs.keep(library.PD(self.context))
            opened.callback(verbs.close, self.domain)
            # A queue pair needs one, though serving a READ completes nothing.
            self.silent_queue = verbs.keep(library.CQ(self.context, 1))
            opened.callback(verbs.close, self.silent_queue)
            # Some devices open and look active, yet have no reliable connections.
            verbs.close(self.create_queue_pair(self.silent_queue, 1))
            self._opened = opened.pop_all()

    def create_queue_pair(self, completions: Handle, sends: int) -> Handle:
        library = verbs.library()
        wanted = library.QPInitAttr(**_queues(completions, sends, 1))
        with verbs.attempting("create a reliable connection"):
            return verbs.keep(library.QP(self.domain, wanted))

    def create_wire_pair(self, completions: Handle, depth: int) -> Handle:
        library = verbs.library()
        wanted = library.QPInitAttrEx(
            **_queues(completions, depth, depth),
            comp_mask=verbs.IBV_QP_INIT_ATTR_PD | verbs.IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            pd=self.domain,
            send_ops_flags=_WIRE_REQUESTS,
        )
        with verbs.attempting("create a connection that binds memory windows"):
            return verbs.keep(library.QPEx(self.context, wanted))

    def close(self) -> None:
        self._opened.close()


def _queues(completions: Handle, sends: int, receives: int) -> dict[str, object]:
    cap = verbs.library().QPCap(
        max_send_wr=sends, max_recv_wr=receives, max_send_sge=1, max_recv_sge=1
    )
    return {
        "qp_type": verbs.IBV_QPT_RC,
        "scq": completions,
        "rcq": completions,
        "cap": cap,
        "sq_sig_all": 0,
    }


def open_devices(settings: RdmaSettings, listen_ip: str | None) -> list[Device]:
    """Every usable device, the default first. If there is none, raise with each one's reason."""
    devices: list[Device] = []
    problems: dict[str, TensorexError] = {}
    for name in _names(settings):
        try:
            devices.append(Device(name, settings, listen_ip))
        except TensorexError as error:
            problems[name] = error
    if not devices:
        misset = any(isinstance(error, InvalidArgumentError) for error in problems.values())
        reasons = "; ".join(f"{name}: {error}" for name, error in problems.items())
        raise (InvalidArgumentError if misset else TransportError)(reasons)
    if not settings.devices:
        # Beside InfiniBand, an Ethernet port is usually the slower network for management.
        devices.sort(
            key=lambda each: (not each.port.infiniband, not each.port.gid.is_ip(listen_ip))
        )
    return devices


def _names(settings: RdmaSettings) -> list[str]:
    library = verbs.library()
    try:
        found = {device.name.decode(): device for device in library.get_device_list()}
    except library.PyverbsError:  # how a kernel without RDMA shows
        found = {}
    if not found:
        raise TransportError(
            "there is no RDMA device: check that `ibv_devices` lists one, which takes its driver, "
            "ibverbs-providers and, in a container, /dev/infiniband"
        )
    for name in settings.devices:
        if name not in found:
            raise InvalidArgumentError(
                f"RDMA_DEVICE names {name!r}, but this machine has only {', '.join(found)}"
            )
    names = list(settings.devices or found)
    usable = [name for name in names if found[name].transport_type == verbs.IBV_TRANSPORT_IB]
    if not usable:
        raise TransportError(
            f"{', '.join(names)}: neither InfiniBand nor RoCE, so name another device in "
            "RDMA_DEVICE, or use tcp"
        )
    return usable
