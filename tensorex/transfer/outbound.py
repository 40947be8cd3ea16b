"""The holding side of a link: how each leased value is put to the other end."""

from __future__ import annotations

from collections.abc import Awaitable, Hashable, Sequence
from typing import TYPE_CHECKING, TypeAlias

from tensorex.errors import LeaseLostError, SessionLostError
from tensorex.memory.allocator import SMALL_BYTES
from tensorex.memory.regions import Region
from tensorex.names import WorkerName
from tensorex.net.session import Reply
from tensorex.protocol.messages import (
    ANNOUNCED,
    CARGO,
    CLAIMED,
    CONTENT,
    DESCRIPTIONS,
    LeaseId,
    pack_header,
)
from tensorex.quantities import MIB
from tensorex.transfer.leases import Lease
from tensorex.transfer.offers import Export
from tensorex.v1 import worker_pb2 as pb
from tensorex.values.descriptors import Descriptor
from tensorex.values.payloads import Payload

if TYPE_CHECKING:
    from tensorex.transfer.connection import Connection

MAX_UNSETTLED_BYTES = 32 * MIB  # of cargo, which bounds what the other end holds
MAX_KEPT_MANIFEST_BYTES = MIB  # larger ones take turns with one number

# A record's flags, its RecvTensorResponse, its content and its cargo.
Presented: TypeAlias = tuple[int, pb.RecvTensorResponse | None, bytes, Sequence[Region]]
ANNOUNCEMENT: Presented = (ANNOUNCED, None, b"", ())


class Outbound:
    def __init__(self, link: Connection) -> None:
        self._link, self._session = link, link.session
        self.exports: dict[LeaseId, Export] = {}
        self.read_by: set[str] = set()  # what the peer has proven, as far as can be seen
        self._cargo: dict[LeaseId, int] = {}
        self._cargo_bytes = 0
        self._numbers: dict[Hashable, int] = {}
        self._described: dict[int, Hashable] = {}
        self._next_number = 0
        link.session.handlers |= {
            "window": self._open_window,
            "close_window": self._close_window,
            "claim": self._claim,
        }
        link.session.on_close.append(self._on_close)

    def describe(
        self,
        descriptor: Descriptor,
        source: WorkerName | None = None,
        incarnation: int = 0,
        destination_gpu: int | None = None,
    ) -> int:
        """The number of a description, which is sent unless the other end still has it."""
        subject = descriptor, incarnation, destination_gpu  # no two sources have one incarnation
        number = self._numbers.get(subject)
        if number is None:
            number = self._next_number = self._next_number % (DESCRIPTIONS - 1) + 1
            if len(descriptor.manifest) > MAX_KEPT_MANIFEST_BYTES:
                number = 0
            self._numbers.pop(self._described.get(number), None)
            self._numbers[subject], self._described[number] = number, subject
            description = pb.Description(
                number=number,
                manifest=descriptor.manifest,
                sizes=descriptor.sizes,
                source=None if source is None else str(source),
                incarnation=incarnation,
                destination_gpu=destination_gpu,
            )
            self._session.tell(lazy=True, description=description)
        return number

    def present(
        self, lease: LeaseId, payload: Payload, source: Lease | None, awaited: bool = False
    ) -> Presented:
        """Push a value's bytes if the wire takes them, or else say where they can be read.

        `awaited` says that one `recv` has asked for it, and so may have a place for it.
        """
        content, nbytes = payload.content, payload.descriptor.nbytes
        outline = pb.RecvTensorResponse(scalars=payload.scalars) if payload.scalars else None
        if content is None and nbytes <= SMALL_BYTES:
            if any(region.gpu is not None for region in payload.regions):
                return ANNOUNCEMENT  # it must first be copied to the host
            content = b"".join([region.view() for region in payload.regions])
        if content is not None:
            return CONTENT | CLAIMED, outline, content, ()
        wire = self._session.writer.wire
        if (
            self._cargo_bytes + nbytes <= MAX_UNSETTLED_BYTES
            and payload.arrival is None
            and not (payload.given and self._session.writes_by == "shm")  # it is handed over
            and not (awaited and wire.prefers_reads)
            and wire.takes(payload.regions)
        ):
            self._cargo[lease] = nbytes
            self._cargo_bytes += nbytes
            if (wire.copies_eager_data or not payload.lent) and (source is None or source.claimed):
                return CARGO | CLAIMED, outline, b"", payload.regions
            self.export(lease, payload, source)
            return CARGO, outline, b"", payload.regions
        return 0, self.export(lease, payload, source).outline(), b"", ()

    def export(self, lease: LeaseId, payload: Payload, source: Lease | None) -> Export:
        export = self.exports[lease] = Export(self._link, payload, source)
        return export

    def post(
        self, kind: int, number: int, request_id: int, sequence: int, body: bytes, of: Presented
    ) -> None:
        flags, _, content, cargo = of
        header = pack_header(kind, flags, number, len(body), len(content), request_id, sequence)
        self._session.writer.post(header + body + content, False, cargo)

    def end(self, lease: LeaseId) -> None:
        """Let go of a value's memory."""
        if self._cargo:
            self._cargo_bytes -= self._cargo.pop(lease, 0)
        if export := self.exports.pop(lease, None):
            export.revoke(_ENDED)

    def _on_close(self) -> None:
        for export in self.exports.values():
            export.revoke(SessionLostError("the connection broke"))

    def _exported(self, said: pb.Window | pb.Claim) -> Export:
        export = self.exports.get((said.request_id, said.sequence))
        if export is None:
            raise _ENDED.reworded()
        return export

    def _open_window(self, window: pb.Window) -> Awaitable[Reply]:
        # Opened now and not in a task, or the message that closes it could overtake it.
        ready = self._exported(window).open_window(window)
        if window.request_id:
            self.read_by.add(window.transport)

        async def reply() -> Reply:
            return {"transport": pb.TransportMessage(body=await ready)}

        return reply()

    def _close_window(self, window: pb.Window) -> None:
        if export := self.exports.get((window.request_id, window.sequence)):
            export.close_window(window.window)

    def _claim(self, claim: pb.Claim) -> Awaitable[None] | None:
        export = self._exported(claim)
        if not export.can_vouch:
            return export.claim(adopted=claim.adopted)
        export.vouch(adopted=claim.adopted)
        return None


_ENDED = LeaseLostError("the lease has ended")
