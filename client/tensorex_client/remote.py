"""A worker at the other end, across its connections and restarts."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from tensorex.concurrency import Scope, resolve
from tensorex.errors import (
    LeaseLostError,
    PeerRestartedError,
    SessionLostError,
    TensorexError,
    UnavailableError,
)
from tensorex.keys import ANY_INCARNATION, Key, Step, step_to_wire
from tensorex.transports.base import pack
from tensorex.v1 import worker_pb2 as pb
from tensorex.v1.transport_pb2 import Accepts
from tensorex_client.addresses import Address
from tensorex_client.channels import open_session
from tensorex_client.delivery import Use
from tensorex_client.endpoint import Endpoint
from tensorex_client.link import Link
from tensorex_client.pull import Pull
from tensorex_client.session import Session

log = logging.getLogger("tensorex")
T = TypeVar("T")

REDIAL_SECONDS = 0.5  # how long pending calls outlive their connection
FIRST_PAUSE, PAUSE_WHILE_WANTED, LONGEST_PAUSE = 0.02, 0.2, 1.0
MAX_UNCONFIRMED = 1 << 17


@dataclass(eq=False)
class _Call:
    scope: Scope
    began: float
    incarnation: int


class Remote:
    def __init__(
        self, endpoint: Endpoint, name: str, serve: Callable[[Session], Awaitable[None]]
    ) -> None:
        """`name` is empty for a client's daemon. `serve` runs each session that is dialled."""
        self._endpoint, self.name, self._serve = endpoint, name, serve
        self.address: Address | None = None
        self.configured = False  # else the address is the one that it gave itself
        self.incarnation = ANY_INCARNATION
        self.links: list[Link] = []  # two, when both ends dial at once; requests use the first
        self.problem: TensorexError | None = None  # why the last attempt to dial failed
        self.tried = asyncio.Event()
        self._calls: set[_Call] = set()
        self._up = asyncio.Event()
        self._stirred = asyncio.Event()
        self._dialer: asyncio.Task[None] | None = None
        self._unconfirmed: OrderedDict[int, tuple[pb.Settle, asyncio.Future[bool]]] = OrderedDict()

    def __str__(self) -> str:
        where = f" at {self.address}" if self.address else ""
        return f"{self.name or 'the daemon'}{where}"

    @property
    def idle(self) -> bool:
        return not (self.links or self._calls or self.configured)

    def configure(self, address: Address) -> None:
        if self._dialer is not None and not self.links and address != self.address:
            self._dialer.cancel()
            self._dialer = None
        self.address, self.configured = address, True
        self._stir()

    @contextmanager
    def attend(self, incarnation: int = ANY_INCARNATION) -> Iterator[None]:
        """Fail the block if this worker does not come up, refuses us, is lost or restarts."""
        with Scope() as scope:
            call = _Call(scope, time.monotonic(), self.incarnation if self.links else incarnation)
            self._calls.add(call)
            if not self.links:
                if incarnation == self.incarnation != ANY_INCARNATION:
                    scope.fail_after(REDIAL_SECONDS, self._lost)
                else:
                    scope.fail_after(self._endpoint.connect_timeout, self._never_came)
                self._stir()
            try:
                yield
            finally:
                self._calls.discard(call)

    async def link(self) -> Link:
        """The current link. Only `attend` bounds the wait."""
        while not self.links:
            await self._up.wait()
        return self.links[0]

    async def call(self, **body: Any) -> pb.Message:
        """Make a call that can safely be repeated after a broken connection."""
        while True:
            with suppress(SessionLostError):
                return await (await self.link()).session.call(**body)

    async def receive(self, key: Key, step: Step, use: Use[T], gpu: bytes) -> T:
        """Lease the next value on a key and `use` it, again if the lease is lost on the way."""
        while True:
            link = await self.link()
            request = pb.RecvTensorRequest(
                step=step_to_wire(step),
                rendezvous_key=str(key),
                dma_ok=True,
                transport_options=pack(Accepts(transports=link.proven, gpu=gpu)),
                request_id=next(self._endpoint.request_ids),
            )
            pull = None
            try:
                reply = (await link.session.call(recv=request)).value
                pull = Pull(link, request.request_id, reply, partial(self._reconnect, link))
                return await use(pull)
            except (SessionLostError, LeaseLostError):
                if pull is not None:
                    key = replace(key, incarnation=pull.receipt.incarnation)
            finally:
                receipt = pull.receipt if pull is not None and pull.consumed else None
                done = receipt is not None
                self.settle(pb.Settle(request_id=request.request_id, done=done, receipt=receipt))

    async def _reconnect(self, lost: Link) -> None:
        with self.attend(lost.session.peer.incarnation):
            await self.link()

    def settle(self, settle: pb.Settle, *, lazy: bool = False) -> asyncio.Future[bool]:
        """End a request for certain: this leads every new connection until it is confirmed."""
        confirmed: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        number = next(self._endpoint.request_ids)
        self._unconfirmed[number] = settle, confirmed
        if len(self._unconfirmed) > MAX_UNCONFIRMED:
            self._unconfirmed.popitem(last=False)
        if self.links:
            session = self.links[0].session
            session.ask(partial(self._confirm, number), lazy=lazy, settle=settle)
            if not lazy:
                session.writer.flush()
        return confirmed

    def _confirm(self, number: int, reply: pb.Message | None) -> None:
        if reply is not None and number in self._unconfirmed:
            resolve(self._unconfirmed.pop(number)[1], reply.settle.done)

    async def farewell(self) -> None:
        """See the last acknowledgements out. The caller bounds the wait."""
        if self._unconfirmed and self.address is not None:
            with suppress(TensorexError), self.attend(self.incarnation):
                await asyncio.wait([confirmed for _, confirmed in self._unconfirmed.values()])
        for link in list(self.links):
            await link.session.writer.drain()

    def adopt(self, link: Link) -> None:
        """Take on a link to the live incarnation."""
        peer = link.session.peer
        self.links.append(link)
        self.incarnation, self.problem = peer.incarnation, None
        link.session.on_close.append(partial(self._drop, link))
        born = link.session.peer_born
        for call in self._calls:
            # A call made after the restart, but before the news of it, belongs to the new one.
            if call.incarnation not in (ANY_INCARNATION, peer.incarnation) and call.began < born:
                call.scope.fail(PeerRestartedError(f"{self} restarted; call again to reach it"))
            call.scope.disarm()
            call.incarnation = peer.incarnation
        if len(self.links) == 1:
            self._resend()
        self._up.set()
        self.tried.set()

    def _drop(self, link: Link) -> None:
        was_current = link is self.links[0]
        self.links.remove(link)
        if not self.links:
            log.info("the connection to %s ended", self)
            self._up.clear()
            for call in self._calls:
                call.scope.fail_after(REDIAL_SECONDS, self._lost)
            self._stir()
        elif was_current:
            self._resend()

    def _resend(self) -> None:
        for number, (settle, _) in self._unconfirmed.items():
            self.links[0].session.ask(partial(self._confirm, number), settle=settle)

    def _lost(self) -> TensorexError:
        return UnavailableError(f"{self} was lost: it exited, froze or was cut off")

    def _never_came(self) -> TensorexError:
        cause = self.problem or "it did not answer"
        if self.address is None:
            cause = "its address is unknown and it has not called; name it in `peers` or `add_peer`"
        seconds = self._endpoint.connect_timeout
        return UnavailableError(f"{self} was not reached within {seconds:g} s: {cause}")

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
        try:
            for address in await self.address.resolve():
                try:
                    async with open_session(address, self._endpoint, self.name) as session:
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
                for call in self._calls:
                    call.scope.fail(refusal)
            self.problem = refusal
        finally:
            self.tried.set()
