"""What a daemon does for one client, across that client's connections."""

from __future__ import annotations

import asyncio
import logging
from dataclasses import dataclass

from tensorex.errors import AbortedError, FailedPreconditionError, ResourceExhaustedError
from tensorex.keys import Key, step_from_wire
from tensorex.v1 import worker_pb2 as pb
from tensorex.values import Payload
from tensorex_client.link import Link
from tensorex_client.pull import Pull
from tensorex_server.exchange import Exchange
from tensorex_server.grants import GRACE_SECONDS
from tensorex_server.outbox import Parcel, cost_of

log = logging.getLogger("tensorex")


@dataclass
class _Send:
    """Kept until the client settles it, so that a retry buffers no second copy."""

    lend: bool
    task: asyncio.Task[None] | None = None
    parcel: Parcel | None = None


class ClientState:
    def __init__(self, exchange: Exchange, incarnation: int) -> None:
        self._exchange, self._incarnation = exchange, incarnation
        self._sends: dict[int, _Send] = {}
        self._grace: asyncio.TimerHandle | None = None
        self.link: Link | None = None

    def attach(self, link: Link) -> None:
        if self.link is not None:
            self.link.session.close()
        if self._grace is not None:
            self._grace.cancel()
        self.link = link
        link.session.on_close.append(self._detach)

    def _detach(self) -> None:
        self.link = None
        for request_id, send in list(self._sends.items()):
            if send.parcel is None:
                self.settle(pb.Settle(request_id=request_id))
        self._grace = asyncio.get_running_loop().call_later(GRACE_SECONDS, self._withdraw_loans)

    def _withdraw_loans(self) -> None:
        """A `lend` ends with its caller, as it does in an embedded worker."""
        for send in self._sends.values():
            if send.lend and send.parcel is not None:
                self._exchange.outbox.withdraw(send.parcel)

    def send(self, link: Link, request: pb.Send) -> asyncio.Task[None] | None:
        if request.request_id in self._sends:
            return None
        send = self._sends[request.request_id] = _Send(request.lend)
        send.task = link.session.tasks.spawn(self._buffer(link, request, send))
        return send.task

    async def _buffer(self, link: Link, request: pb.Send, send: _Send) -> None:
        pull = Pull(link, request.request_id, request.value)
        keys, step = [Key.parse(key) for key in request.keys], step_from_wire(request.step)
        ttl = request.ttl if request.HasField("ttl") else None

        async def post(gpu: int | None) -> None:
            async def fetch() -> Payload:
                regions = await pull.fill(await pull.buffers_on(gpu))
                await pull.claim()
                return Payload(pull.manifest, regions, exclusive=True)

            on_gpu = 0 if gpu is None else pull.gpu_bytes
            cost = cost_of(pull.manifest, sum(pull.sizes), on_gpu)
            send.parcel = await self._exchange.post(self._incarnation, keys, step, ttl, cost, fetch)

        gpu = await self._exchange.gpu_for(pull, request.value.gpu)
        if gpu is not None and await link.works("cuda_ipc"):
            try:
                return await post(gpu)
            except (ResourceExhaustedError, FailedPreconditionError) as error:
                log.info("buffering a value in host memory: %s", error)
        await post(None)

    def settle(self, settle: pb.Settle) -> bool:
        """Forget a send, or withdraw it. Says whether a receiver may have it all the same."""
        send = self._sends.pop(settle.request_id, None)
        if send is None or settle.done:
            return False
        if send.task is not None:
            send.task.cancel()
        return send.parcel is not None and self._exchange.outbox.withdraw(send.parcel)

    async def flush(self, flush: pb.Flush) -> None:
        if not flush.request_id:
            return await self._exchange.flush(self._incarnation, step_from_wire(flush.step))
        send = self._sends.get(flush.request_id)
        if send is None or send.parcel is None:
            raise AbortedError("the daemon no longer has this send")
        await self._exchange.outbox.received([send.parcel])
