"""Finds and opens the verbs devices that can carry reliable connections."""

from __future__ import annotations

from contextlib import ExitStack

from tensorex.errors import InvalidArgumentError, TensorexError, TransportError
from tensorex.transports.rdma.device import handles, verbs
from tensorex.transports.rdma.device.handles import Handle
from tensorex.transports.rdma.device.ports import choose_port
from tensorex.transports.rdma.device.settings import Settings

_MAX_READ_DEPTH = 255  # the field is one byte
_WIRE_REQUESTS = (
    verbs.IBV_QP_EX_WITH_RDMA_WRITE
    | verbs.IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
    | verbs.IBV_QP_EX_WITH_BIND_MW
    | verbs.IBV_QP_EX_WITH_LOCAL_INV
)


class Device:
    """One port of one NIC, with the protection domain of its registrations and queue pairs."""

    def __init__(self, name: str, settings: Settings, listen_ip: str | None) -> None:
        self.name, self.settings = name, settings
        library = verbs.library()
        with ExitStack() as opened, verbs.attempting("open it"):
            self.context = library.Context(name=name)
            opened.callback(handles.close, handles.keep(self.context, self.context.cmd_fd))
            self.port = choose_port(self.context, settings, listen_ip)
            limits = self.context.query_device()
            self.queue_depth: int = min(settings.queue_depth, limits.max_qp_wr, limits.max_cqe)
            self.reads_issued: int = min(limits.max_qp_init_rd_atom, _MAX_READ_DEPTH)
            self.reads_served: int = min(limits.max_qp_rd_atom, _MAX_READ_DEPTH)
            self.domain = handles.keep(library.PD(self.context))
            opened.callback(handles.close, self.domain)
            # A queue pair needs one, though serving a READ completes nothing.
            self.silent_queue = handles.keep(library.CQ(self.context, 1))
            opened.callback(handles.close, self.silent_queue)
            # Some devices open and look active, yet have no reliable connections.
            handles.close(self.create_queue_pair(self.silent_queue, 1))
            self._opened = opened.pop_all()

    def create_queue_pair(self, completions: Handle, sends: int) -> Handle:
        library = verbs.library()
        wanted = library.QPInitAttr(**_queues(completions, sends, 1))
        with verbs.attempting("create a reliable connection"):
            return handles.keep(library.QP(self.domain, wanted))

    def create_wire_pair(self, completions: Handle, depth: int) -> Handle:
        library = verbs.library()
        wanted = library.QPInitAttrEx(
            **_queues(completions, depth, depth),
            comp_mask=verbs.IBV_QP_INIT_ATTR_PD | verbs.IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            pd=self.domain,
            send_ops_flags=_WIRE_REQUESTS,
        )
        with verbs.attempting("create a connection that binds memory windows"):
            return handles.keep(library.QPEx(self.context, wanted))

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


def open_devices(settings: Settings, listen_ip: str | None) -> list[Device]:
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


def _names(settings: Settings) -> list[str]:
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
