"""Opens verbs devices, and keeps their addresses up to date."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

from tensorex.errors import InvalidArgumentError, TensorexError, TransportError
from tensorex.transports.rdma.device import verbs
from tensorex.transports.rdma.device.nics import Nic
from tensorex.transports.rdma.device.ports import Port, query_port
from tensorex.transports.rdma.device.settings import RdmaSettings
from tensorex.transports.rdma.device.topology import on_fabric
from tensorex.transports.rdma.device.verbs import Handle

MAX_DEVICES = 64
_WHAT_IT_TAKES = (
    "check that `ibv_devices` lists one, which takes its driver, ibverbs-providers and, in a "
    "container, /dev/infiniband"
)
_MAX_READ_DEPTH = 255  # the field is one byte
_WIRE_REQUESTS = (
    verbs.IBV_QP_EX_WITH_RDMA_WRITE
    | verbs.IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
    | verbs.IBV_QP_EX_WITH_BIND_MW
    | verbs.IBV_QP_EX_WITH_LOCAL_INV
)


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
    """A NIC that is open, with the protection domain of its registrations and queue pairs."""

    def __init__(self, nic: Nic, settings: RdmaSettings, listen_ip: str | None) -> None:
        """Its port need not be up."""
        self.nic, self.name, self.settings, self._listen_ip = nic, nic.name, settings, listen_ip
        self.port: Port | None = None  # as it was last seen, unless it had a problem
        self.problem: TensorexError | None = None
        self.bytes_received = 0
        library = verbs.library()
        with ExitStack() as opened, verbs.attempting("open it"):
            self.context = library.Context(name=nic.name)
            opened.callback(verbs.close, verbs.keep(self.context, self.context.cmd_fd))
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

    def current_port(self) -> Port:
        """Ask the device, since a port may go down, and its GID or LID may change."""
        try:
            with verbs.attempting("query its port"):
                self.port = query_port(self.context, self.nic.port, self.settings, self._listen_ip)
        except TensorexError as error:
            self.port, self.problem = None, error.reworded()
            raise TransportError(f"{self.name}: {error}") from None
        if self.problem is not None:  # its rate is known only now
            self.nic, self.problem = self.nic.as_it_is_now(), None
        return self.port

    def refresh(self) -> None:
        with suppress(TransportError):
            self.current_port()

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


def open_devices(
    nics: Sequence[Nic], settings: RdmaSettings, listen_ip: str | None
) -> tuple[list[Device], list[Nic]]:
    """The devices, and the other NICs with their reasons. Raises if there are no devices.

    A peer of the first release uses only the first, which is therefore on the fabric.
    """
    if not nics:
        raise TransportError(f"there is no RDMA device: {_WHAT_IT_TAKES}")
    devices: list[Device] = []
    others = [nic for nic in nics if nic.excluded]
    allowed = [nic for nic in nics if not nic.excluded]
    if not settings.devices:  # else the user's order stands
        fabric = on_fabric([nic for nic in allowed if nic.is_active])
        allowed.sort(key=lambda nic: (nic not in fabric, -nic.rate))
    for nic in allowed:
        try:
            if len(devices) == MAX_DEVICES:
                raise TransportError(f"a worker opens at most {MAX_DEVICES} devices")
            devices.append(Device(nic, settings, listen_ip))
        except TransportError as error:
            others.append(replace(nic, excluded=str(error)))
    if not devices:
        raise TransportError(
            f"no RDMA device opens ({describe_exclusions(others)}): {_WHAT_IT_TAKES}"
        )
    for device in devices:
        device.refresh()
    devices.sort(key=lambda device: device.port is None)
    if devices[0].port is None and any(
        isinstance(d.problem, InvalidArgumentError) for d in devices
    ):
        for device in devices:
            device.close()
        raise InvalidArgumentError("; ".join(f"{d.name}: {d.problem}" for d in devices))
    return devices, others


def describe_exclusions(nics: Sequence[Nic]) -> str:
    names: dict[str | None, list[str]] = {}
    for nic in nics:
        names.setdefault(nic.excluded, []).append(nic.name)
    return "; ".join(f"{', '.join(alike)}: {reason}" for reason, alike in names.items())
