"""Acks and releases. Those that are unconfirmed are sent again, first, on each new connection."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Sequence
from functools import partial
from itertools import islice

from tensorex.net.session import OnReply, Session
from tensorex.protocol.messages import ACK, message_record, pack_header
from tensorex.transfer.connection import Connection
from tensorex.v1 import worker_pb2 as pb

MAX_UNCONFIRMED = 1 << 17
CONFIRM_SECONDS = 0.02

# The arguments of `ack_to_wire`. The garbage collector stops tracking a plain tuple of numbers and
# text. As named tuples, the acks of a busy channel would set off full collections.
Ack = tuple[int, str, int, int]


def ack_to_wire(request_id: int, source: str, incarnation: int, sequence: int) -> pb.Settle:
    """It identifies the value, so it stays valid after a reconnect."""
    receipt = pb.Receipt(source=source, incarnation=incarnation, sequence=sequence)
    return pb.Settle(request_id=request_id, done=True, receipt=receipt)


class Acks:
    """Messages are handled in order, so the reply to one ping confirms all that went before it."""

    def __init__(self, connections: Sequence[Connection]) -> None:
        """`connections` is the peer's own list, of which the first is the current one."""
        self._connections = connections
        self._unconfirmed: deque[Ack | pb.Settle] = deque(maxlen=MAX_UNCONFIRMED)
        self._count = 0
        self._timer: asyncio.TimerHandle | None = None
        self._all_confirmed = asyncio.Event()

    def __bool__(self) -> bool:
        return bool(self._unconfirmed)

    def acknowledge(self, ack: Ack, session: Session | None, urgent: bool) -> None:
        """`session` is the one that the value came on, if that lasts, where a header is enough."""
        if session is None:
            return self.settle(ack_to_wire(*ack))
        request_id, _, _, sequence = ack
        header = pack_header(ACK, 0, 0, 0, 0, request_id, sequence)
        (session.send_now if urgent else session.writer.post)(header)
        self._note(ack)

    def settle(
        self, settle: pb.Settle, *, lazy: bool = False, on_reply: OnReply | None = None
    ) -> None:
        if self._connections:
            session = self._connections[0].session
            record = message_record(id=session.expect(on_reply) if on_reply else 0, settle=settle)
            (session.writer.post_lazily if lazy else session.send_now)(record)
        elif on_reply is not None:
            on_reply(None)
        self._note(settle)

    def resend(self) -> None:
        for each in self._unconfirmed:
            settle = ack_to_wire(*each) if isinstance(each, tuple) else each
            self._connections[0].session.tell(settle=settle)
        self._confirm()

    async def confirmed(self) -> None:
        self._confirm()
        while self._unconfirmed:
            self._all_confirmed.clear()
            await self._all_confirmed.wait()

    def _note(self, sent: Ack | pb.Settle) -> None:
        self._unconfirmed.append(sent)
        self._count += 1
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(CONFIRM_SECONDS, self._confirm)

    def _confirm(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self._connections and self._unconfirmed:
            on_reply = partial(self._on_confirmed, self._count)
            self._connections[0].session.ask(on_reply, ping=pb.Nothing())

    def _on_confirmed(self, count: int, reply: pb.Message | None) -> None:
        if reply is not None:
            later = min(self._count - count, len(self._unconfirmed))
            kept = islice(self._unconfirmed, len(self._unconfirmed) - later, None)
            self._unconfirmed = deque(kept, MAX_UNCONFIRMED)
            if not self._unconfirmed:
                self._all_confirmed.set()
