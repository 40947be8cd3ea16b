"""Acknowledgements and releases, which lead every new connection until they are confirmed."""

from __future__ import annotations

import asyncio
from collections import deque
from functools import partial
from itertools import islice
from typing import TypeAlias

from tensorex.names import WorkerName
from tensorex.net.session import OnReply
from tensorex.protocol.messages import ACK, pack_header
from tensorex.transfer.connection import Connection
from tensorex.v1 import worker_pb2 as pb

Acknowledgement: TypeAlias = tuple[int, WorkerName, int, int]  # a request id and a Receipt's fields
MAX_UNCONFIRMED = 1 << 17
CONFIRM_SECONDS = 0.02


class Settlements:
    """Messages are handled in order, so the answer to one ping confirms all before it."""

    def __init__(self, links: list[Connection]) -> None:
        self._links = links
        self._unconfirmed: deque[Acknowledgement | pb.Settle] = deque(maxlen=MAX_UNCONFIRMED)
        self._count = 0
        self._timer: asyncio.TimerHandle | None = None
        self._all_confirmed = asyncio.Event()

    def __bool__(self) -> bool:
        return bool(self._unconfirmed)

    def acknowledge(self, ack: Acknowledgement, link: Connection | None, *, now: bool) -> None:
        """`link` is the one that the value came on, if it lasts."""
        if link is None:
            return self.settle(_spelled_out(ack))
        link.session.writer.post(pack_header(ACK, 0, 0, 0, 0, ack[0], ack[3]), now)
        self._note(ack)

    def settle(
        self, settle: pb.Settle, *, lazy: bool = False, on_reply: OnReply | None = None
    ) -> None:
        if self._links:
            session = self._links[0].session
            session.tell(lazy=lazy, id=session.expect(on_reply) if on_reply else 0, settle=settle)
        elif on_reply is not None:
            on_reply(None)
        self._note(settle)

    def resend(self) -> None:
        for each in self._unconfirmed:
            settle = _spelled_out(each) if isinstance(each, tuple) else each
            self._links[0].session.tell(settle=settle)
        self._confirm()

    async def confirmed(self) -> None:
        self._confirm()
        while self._unconfirmed:
            self._all_confirmed.clear()
            await self._all_confirmed.wait()

    def _note(self, settlement: Acknowledgement | pb.Settle) -> None:
        self._unconfirmed.append(settlement)
        self._count += 1
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(CONFIRM_SECONDS, self._confirm)

    def _confirm(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self._links and self._unconfirmed:
            self._links[0].session.ask(partial(self._on_confirmed, self._count), ping=pb.Nothing())

    def _on_confirmed(self, count: int, reply: pb.Message | None) -> None:
        if reply is not None:
            later = min(self._count - count, len(self._unconfirmed))
            kept = islice(self._unconfirmed, len(self._unconfirmed) - later, None)
            self._unconfirmed = deque(kept, MAX_UNCONFIRMED)
            if not self._unconfirmed:
                self._all_confirmed.set()


def _spelled_out(ack: Acknowledgement) -> pb.Settle:
    request_id, source, incarnation, sequence = ack
    receipt = pb.Receipt(source=str(source), incarnation=incarnation, sequence=sequence)
    return pb.Settle(request_id=request_id, done=True, receipt=receipt)
