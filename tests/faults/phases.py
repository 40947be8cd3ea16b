"""The moments of a transfer at which a process can be stopped, and the hooks that find them.

A hook is called with `strike`, and patches its own process to call that at the moment.
"""

import inspect
from itertools import count
from types import SimpleNamespace
from typing import NamedTuple

from tensorex.memory.allocator import SMALL_BYTES
from tensorex.net.endpoint import Endpoint
from tensorex.transfer.acks import Acks
from tensorex.transfer.inbound import Inbound, RemoteLease
from tensorex.transfer.offers import Offer
from tensorex.transfer.outbound import Outbound
from tensorex.transfer.reader import Reader
from tensorex.transports import cma, shm
from tensorex.transports.cuda_ipc import Importer
from tensorex.transports.inline import GrpcManager
from tensorex.transports.rdma.paths.reads import ReadQueue
from tensorex.transports.tcp.data_connection import DataConnection
from tensorex.values.payloads import Progress
from tensorex_client.client import DaemonBackend
from tensorex_server.rpc.served_requests import ServedRequest


def before(owner, name, when=lambda *_: True):
    def hook(strike):
        original = getattr(owner, name)

        def patched(*arguments, **options):
            if when(*arguments):
                strike()
            return original(*arguments, **options)

        setattr(owner, name, patched)

    return hook


def after(owner, name):
    def hook(strike):
        original = getattr(owner, name)

        def patched(*arguments, **options):
            result = original(*arguments, **options)
            strike()
            return result

        async def awaited(*arguments, **options):
            result = await original(*arguments, **options)
            strike()
            return result

        setattr(owner, name, awaited if inspect.iscoroutinefunction(original) else patched)

    return hook


def _halves(regions):
    first, *rest = regions
    half = first.nbytes // 2
    return [first.slice(0, half)], [first.slice(half, first.nbytes - half), *rest]


def in_mid_payload(strike):
    """In the reader, once it has some of the bytes. Each transport has its own such moment."""
    copy, in_jobs, fetch = shm.copy_on_host, cma.in_jobs, DataConnection.fetch

    async def copy_in_halves(sources, targets):
        for some in zip(_halves(sources), _halves(targets), strict=True):
            await copy(*some)
            strike()

    def read_in_halves(nbytes, read):
        def halved(start, end):
            read(start, middle := (start + end) // 2)
            strike()
            read(middle, end)

        return in_jobs(nbytes, halved)

    def fetch_in_halves(lane, ticket, targets, *span):
        def move(start, end, call):
            targets.move(start, middle := (start + end) // 2, call)
            strike()
            targets.move(middle, end, call)

        fetch(lane, ticket, SimpleNamespace(move=move), *span)

    shm.copy_on_host, cma.in_jobs, DataConnection.fetch = (
        copy_in_halves,
        read_in_halves,
        fetch_in_halves,
    )
    after(GrpcManager, "tensor_from_transport_options")(strike)  # one window of several
    after(ReadQueue, "_post")(strike)  # the READs are under way
    # These move no bytes a part at a time: the holder's memory is mapped, and not yet taken.
    after(shm.ShmManager, "borrow")(strike)
    after(Importer, "sources")(strike)


def in_overlap(strike):
    """In a daemon that is reading a large value, and has already offered some of it onward."""
    slices = count(1)
    before(Progress, "advance", lambda *_: next(slices) == 2)(strike)


class Phase(NamedTuple):
    hook: object
    # Who runs the hook, if not the victim. A holder runs no code while it is read one-sidedly, so
    # its reader stands still at that moment until the holder has signalled itself.
    witness: str | None = None


_READING = {
    "offered": before(RemoteLease, "place"),
    "mid_payload": in_mid_payload,
    "read": before(RemoteLease, "claim"),
    "claimed": after(RemoteLease, "claim"),
}
_CONNECTING = {"connecting": Phase(before(Endpoint, "hello"))}
_TRIAL = before(Reader, "_try")
_ACKNOWLEDGED = Phase(before(ServedRequest, "acknowledge"))


def _as_reader(prefix=""):
    return {prefix + name: Phase(hook) for name, hook in _READING.items()}


def _as_holder(reader, prefix=""):
    return {
        prefix + "offered": Phase(_READING["offered"], reader),
        prefix + "mid_payload": Phase(in_mid_payload, reader),
        prefix + "read": Phase(before(Offer, "confirm")),
        prefix + "claimed": _ACKNOWLEDGED,
    }


def _as_source(reader):
    def is_bulk(outbound, lease, payload, *_):
        return payload.descriptor.nbytes > SMALL_BYTES

    return {
        **_CONNECTING,
        "trial": Phase(_TRIAL, reader),
        "buffered": Phase(before(Outbound, "choose_way", is_bulk)),
        **_as_holder(reader),
        "pushed": _ACKNOWLEDGED,
    }


_AS_DESTINATION = {
    **_CONNECTING,
    "trial": Phase(_TRIAL),
    "requested": Phase(after(Inbound, "send_request")),
    **_as_reader(),
    "pushed": Phase(before(Acks, "acknowledge")),
}

# "read" is read but unclaimed, and "claimed" is claimed but unacknowledged. "pushed" is that too,
# for a value that needs no claim. A daemon also has its client's hop: "intake" and "relay".
PHASES = {
    "sender": _as_source("receiver"),
    "receiver": _AS_DESTINATION,
    "sending_client": {
        **_CONNECTING,
        "trial": Phase(_TRIAL, "sending_daemon"),
        **_as_holder("sending_daemon"),
        "claimed": Phase(_READING["claimed"], "sending_daemon"),
        "overlapped": Phase(in_overlap, "sending_daemon"),
        "buffered": Phase(after(DaemonBackend, "_transfer")),
    },
    "sending_daemon": {
        **_as_reader("intake_"),
        "overlapped": Phase(in_overlap),
        **_as_source("receiving_daemon"),
    },
    "receiving_daemon": {
        **_AS_DESTINATION,
        **_as_holder("receiving_client", "relay_"),
        "overlapped": Phase(in_overlap),
        "pushed": _ACKNOWLEDGED,
    },
    "receiving_client": _AS_DESTINATION,
}
