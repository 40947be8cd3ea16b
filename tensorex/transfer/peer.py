"""A worker at the other end, across its connections and restarts."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from tensorex.errors import (
    NeverCameError,
    PeerRestartedError,
    SessionLostError,
    TensorexError,
    UnavailableError,
)
from tensorex.keys import ANY_INCARNATION, QueueId
from tensorex.net.addresses import Address
from tensorex.net.dialing import open_session
from tensorex.net.endpoint import Endpoint
from tensorex.net.session import Session
from tensorex.transfer.acks import Settlements
from tensorex.transfer.attendance import Attendant, AttendingScope
from tensorex.transfer.connection import Connection
from tensorex.transfer.worker_peer import RemoteRequest
from tensorex.v1 import worker_pb2 as pb

log = logging.getLogger("tensorex")

REDIAL_SECONDS = 0.5  # how long pending calls outlive their connection
FIRST_PAUSE, PAUSE_WHILE_WANTED, LONGEST_PAUSE = 0.02, 0.2, 1.0


class Peer:
    def __init__(
        self, endpoint: Endpoint, name: str, serve: Callable[[Session], Awaitable[None]]
    ) -> None:
        """`name` is empty for a client's daemon. `serve` runs each session that is dialled."""
        self._endpoint, self.name, self._serve = endpoint, name, serve
        self.address: Address | None = None
        self.configured = False  # else the address is the one that it gave itself
        self.incarnation = ANY_INCARNATION
        self.links: list[
            Connection
        ] = []  # two, when both ends dial at once; requests use the first
        self.problem: TensorexError | None = None  # why the last attempt to dial failed
        self.tried = asyncio.Event()
        self.feeds: dict[
            QueueId, dict[RemoteRequest, None]
        ] = {}  # only the first on a key has asked
        self.settlements = Settlements(self.links)
        self._calls: dict[Attendant, None] = {}
        self._up = asyncio.Event()
        self._stirred = asyncio.Event()
        self._dialer: asyncio.Task[None] | None = None

    def __str__(self) -> str:
        where = f" at {self.address}" if self.address else ""
        return f"{self.name or 'the daemon'}{where}"

    @property
    def idle(self) -> bool:
        return not (self.links or self._calls or self.configured)

    @property
    def is_connected(self) -> bool:
        return bool(self.links)

    def retire(self, error: TensorexError) -> None:
        """Another kind of peer has taken its name."""
        self.address, self.configured = None, False
        if self._dialer is not None:
            self._dialer.cancel()
        for call in reversed(list(self._calls)):
            call.fail(error)

    def configure(self, address: Address) -> None:
        if self._dialer is not None and not self.links and address != self.address:
            self._dialer.cancel()
            self._dialer = None
        self.address, self.configured = address, True
        self._stir()

    def enrol(self, call: Attendant, incarnation: int = ANY_INCARNATION) -> None:
        """Until `dismiss`, fail it if this worker never comes, refuses us, is lost or restarts."""
        self._calls[call] = None
        call.began = time.monotonic()
        if self.links:
            call.incarnation = self.incarnation
            return
        call.incarnation = incarnation
        if incarnation == self.incarnation != ANY_INCARNATION:
            call.give_up_after(REDIAL_SECONDS, self._lost)
        else:
            call.give_up_after(self._endpoint.connect_timeout, self._never_came)
        self._stir()

    def dismiss(self, call: Attendant) -> None:
        del self._calls[call]
        call.carry_on()

    @contextmanager
    def attend(self, incarnation: int = ANY_INCARNATION) -> Iterator[None]:
        with AttendingScope() as scope:
            self.enrol(scope, incarnation)
            try:
                yield
            finally:
                self.dismiss(scope)

    async def link(self) -> Connection:
        """The current link. Only `attend` bounds the wait."""
        while not self.links:
            await self._up.wait()
        return self.links[0]

    async def call(self, **body: Any) -> pb.Message:
        """Make a call that can safely be repeated after a broken connection."""
        while True:
            with suppress(SessionLostError):
                return await (await self.link()).session.call(**body)

    async def farewell(self) -> None:
        """See the last acknowledgements out. The caller bounds the wait."""
        if self.settlements and self.address is not None:
            with suppress(TensorexError), self.attend(self.incarnation):
                await self.settlements.confirmed()
        for link in list(self.links):
            await link.session.drain()

    def adopt(self, link: Connection) -> None:
        """Take on a link to the live incarnation."""
        peer = link.session.peer
        self.links.append(link)
        self.incarnation, self.problem = peer.incarnation, None
        link.session.on_close.append(partial(self._drop, link))
        if len(self.links) == 1:
            self.settlements.resend()
        born = link.session.peer_born
        for call in reversed(list(self._calls)):
            call.carry_on()
            # A call made after the restart, but before the news of it, belongs to the new one.
            if call.incarnation not in (ANY_INCARNATION, peer.incarnation) and call.began < born:
                call.fail(PeerRestartedError(f"{self} restarted; call again to reach it"))
            call.incarnation = peer.incarnation
        for line in self.feeds.values():
            next(iter(line)).request()
        self._up.set()
        self.tried.set()

    def _drop(self, link: Connection) -> None:
        was_current = link is self.links[0]
        self.links.remove(link)
        if not self.links:
            log.info("the connection to %s ended", self)
            self._up.clear()
            for call in self._calls:
                call.give_up_after(REDIAL_SECONDS, self._lost)
            if (violation := link.session.violation) is not None:  # a redial would meet it again
                for call in reversed(list(self._calls)):
                    call.fail(violation.reworded(f"the connection to {self} ended: {violation}"))
            self._stir()
        elif was_current:
            self.settlements.resend()
        for feed in list(link.inbound.feeds.values()):
            feed.on_link_lost()

    def _lost(self) -> TensorexError:
        return UnavailableError(f"{self} was lost: it exited, froze or was cut off")

    @property
    def absence(self) -> str:
        """Why there is no link."""
        if self.address is None:
            return "its address is unknown and it has not called; name it in `peers` or `add_peer`"
        return str(self.problem or "it did not answer")

    def _never_came(self) -> TensorexError:
        seconds = self._endpoint.connect_timeout
        return NeverCameError(f"{self} was not reached within {seconds:g} s: {self.absence}")

    def _stir(self) -> None:
        self._stirred.set()
        wanted = self.address is not None and (self.configured or self._calls)
        if wanted and not self._endpoint.stopped and (self._dialer is None or self._dialer.done()):
            self._dialer = self._endpoint.tasks.spawn(self._keep_connected())

    async def _keep_connected(self) -> None:
        pause = FIRST_PAUSE
        while self.configured or self._calls:
            self._stirred.clear()
            if self.links:
                await self._stirred.wait()
                continue
            began = time.monotonic()
            await self._dial()
            if time.monotonic() - began > LONGEST_PAUSE:
                pause = FIRST_PAUSE
            await asyncio.sleep(FIRST_PAUSE)
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._stirred.wait()
            pause = min(2 * pause, PAUSE_WHILE_WANTED if self._calls else LONGEST_PAUSE)

    async def _dial(self) -> None:
        """One attempt, and the whole life of the session if it succeeds."""
        assert self.address is not None
        host = self.address.host
        try:
            for address in await self.address.resolve():
                try:
                    async with open_session(address, self._endpoint, self.name, host) as session:
                        return await self._serve(session)
                except UnavailableError as error:
                    self.problem = error
        except (OSError, UnicodeError) as error:
            self.problem = UnavailableError(str(error))
        except TensorexError as error:
            refusal = error.reworded(f"{self} refused the connection: {error}")
            # A stranger at an address that a peer once gave is no reason to give up on the peer.
            if self.configured and not self.links:
                if str(refusal) != str(self.problem) and self.name and not self._calls:
                    log.warning("%s", refusal)
                for call in list(self._calls):
                    call.fail(refusal)
            self.problem = refusal
        finally:
            self.tried.set()
