"""Which steps are aborted, and how the news reaches every worker.

A worker tells each of its peers, and lists them in the message as informed. So a peer passes it on
only to those that the first cannot reach, and a full mesh needs one message for each worker. If a
reply is late, or a connection breaks just after it carried the abort, that is sent again with no
list, and then everyone tells all their peers once.

A worker that connects gets a replay of the aborts that it may have missed. A replay never lists its
own receiver as informed.
"""

from __future__ import annotations

import asyncio
import itertools
import secrets
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

from tensorex.concurrency import run_all
from tensorex.errors import AbortedError, SessionLostError
from tensorex.keys import Step, step_from_wire, step_to_wire
from tensorex.net.endpoint import Endpoint
from tensorex.net.session import Session
from tensorex.transfer.peer import Peer
from tensorex.v1 import worker_pb2 as pb
from tensorex_server.exchange.peers import Peers

MAX_ABORTS = 16_384
REPLY_SECONDS = 1.0  # after which a peer may be cut off from this worker alone
ABORT_SECONDS = 2.0  # how long an abort waits to hear that its peers have it


@dataclass(slots=True)
class _Abort:
    id: int
    reason: str
    number: int  # in the order in which this worker heard them
    told_by_others: frozenset[int]  # incarnations

    def error(self, step: Step) -> AbortedError:
        reason = self.reason if self.reason.isprintable() else repr(self.reason)
        return AbortedError(f"step {step!r} was aborted: {reason}")


class Aborts:
    def __init__(
        self, endpoint: Endpoint, peers: Peers, end_step: Callable[[Step, AbortedError], None]
    ) -> None:
        self._endpoint, self._peers, self._end_step = endpoint, peers, end_step
        self._aborts: OrderedDict[Step, _Abort] = OrderedDict()
        self._seen: OrderedDict[int, bool] = OrderedDict()  # by id, whether all peers were told
        self._numbers = itertools.count(1)
        self._last_informed: frozenset[int] = frozenset()  # which most aborts can share
        # For each peer: its incarnation, and the number from which it may lack aborts.
        self._replayed: WeakKeyDictionary[Peer, tuple[int, int]] = WeakKeyDictionary()

    def check(self, step: Step) -> None:
        if step in self._aborts:
            raise self._aborts[step].error(step)

    def forget(self, step: Step) -> None:
        self._aborts.pop(step, None)

    def begin(self, step: Step, reason: str) -> Awaitable[None]:
        """Abort a step here and now. The result waits for the peers."""
        abort = pb.Abort(step=step_to_wire(step), reason=reason, id=secrets.randbits(64))
        self._apply(abort)
        return self._wait_for(self._tell_the_uninformed(abort))

    def hear(self, abort: pb.Abort, session: Session) -> Awaitable[None] | None:
        """The same for a peer's abort, unless it is no news."""
        is_news = abort.id not in self._seen
        if is_news:
            self._apply(abort)
        if not abort.informed:
            return self._wait_for(self._tell_all(abort))
        if not is_news:
            return None
        if self._endpoint.incarnation not in abort.informed:
            self._pass_replay_on(abort)
            return None
        # Its sender may die before it has found that it cannot reach the others.
        session.on_close.append(fall_back := partial(self._tell_all, abort))
        asyncio.get_running_loop().call_later(ABORT_SECONDS, session.on_close.remove, fall_back)
        return self._wait_for(self._tell_the_uninformed(abort))

    def replay(self, peer: Peer, session: Session) -> None:
        """Tell a peer that has just connected of the aborts that it may have missed."""
        incarnation = session.peer.incarnation
        informed = self._neighbourhood() - {incarnation}
        known, first = self._replayed.get(peer, (0, 0))
        missed = [
            (step, abort)
            for step, abort in self._aborts.items()
            if (known != incarnation or abort.number >= first)
            and incarnation not in abort.told_by_others
        ]
        for step, abort in missed:
            message = pb.Abort(step=step_to_wire(step), reason=abort.reason, id=abort.id)
            message.informed.extend(informed)
            session.tell(abort=message)
        following = next(self._numbers)

        def on_reply(reply: pb.Message | None) -> None:
            if reply is not None:
                self._replayed[peer] = incarnation, following

        if missed:
            session.ask(on_reply, ping=pb.Nothing())

    def _pass_replay_on(self, abort: pb.Abort) -> None:
        """Thousands come at once, so none waits for a reply. One that is lost is replayed."""
        abort.informed.append(self._endpoint.incarnation)
        for session in self._sessions_except(set(abort.informed)):
            session.tell(abort=abort)

    def _sessions_except(self, informed: set[int]) -> list[Session]:
        return [
            peer.connections[0].session
            for peer in self._peers
            if peer.connections and peer.incarnation not in informed
        ]

    def _apply(self, abort: pb.Abort) -> None:
        """A step keeps its first reason."""
        step, self._seen[abort.id] = step_from_wire(abort.step), False
        if (informed := frozenset(abort.informed)) != self._last_informed:
            self._last_informed = informed
        kept = _Abort(abort.id, abort.reason, next(self._numbers), self._last_informed)
        kept = self._aborts.setdefault(step, kept)
        if len(self._aborts) > MAX_ABORTS:
            self._aborts.popitem(last=False)
        if len(self._seen) > 4 * MAX_ABORTS:
            self._seen.popitem(last=False)
        self._end_step(step, kept.error(step))

    def _neighbourhood(self) -> set[int]:
        connected = (peer.incarnation for peer in self._peers if peer.connections)
        return {self._endpoint.incarnation, *connected}

    async def _wait_for(self, telling: asyncio.Task[None] | None) -> None:
        if telling is not None:
            await asyncio.wait([telling], timeout=ABORT_SECONDS)

    def _tell_the_uninformed(self, abort: pb.Abort) -> asyncio.Task[None]:
        informed = set(abort.informed)
        sessions = self._sessions_except(informed)
        message = pb.Abort(step=abort.step, reason=abort.reason, id=abort.id)
        message.informed.extend(informed | self._neighbourhood())

        async def tell(session: Session) -> None:
            try:
                async with asyncio.timeout(REPLY_SECONDS):
                    await session.call(abort=message)
            except (SessionLostError, TimeoutError):
                await self._wait_for(self._tell_all(abort))

        return self._endpoint.tasks.spawn(run_all(map(tell, sessions)))

    def _tell_all(self, abort: pb.Abort) -> asyncio.Task[None] | None:
        if self._seen.get(abort.id, True) or self._endpoint.stopped:
            return None
        self._seen[abort.id] = True
        message = pb.Abort(step=abort.step, reason=abort.reason, id=abort.id)
        if kept := self._aborts.get(step_from_wire(abort.step)):
            kept.told_by_others = frozenset()

        async def tell(session: Session) -> None:
            with suppress(SessionLostError):  # it hears on its next connection
                await session.call(abort=message)

        # On every connection: one may break with no new one to follow, while another lives.
        sessions = [each.session for peer in self._peers for each in peer.connections]
        return self._endpoint.tasks.spawn(run_all(map(tell, sessions)))
