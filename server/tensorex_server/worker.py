"""A worker in this process. The daemon is one of these too."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from functools import partial
from typing import TypeVar, Unpack

from tensorex.concurrency import run_all
from tensorex.errors import InvalidArgumentError, NameTakenError
from tensorex.keys import Key, Step, step_to_wire
from tensorex.memory.space import Space
from tensorex.names import WorkerName
from tensorex.v1 import worker_pb2 as pb
from tensorex_client.addresses import Address
from tensorex_client.delivery import Use
from tensorex_client.endpoint import Endpoint
from tensorex_client.node import Dispatch, Node
from tensorex_server.outbox import Footprint, cost_of
from tensorex_server.service import Service, listening_address
from tensorex_server.sessions import Sessions
from tensorex_server.settings import WorkerOptions, load_settings

T = TypeVar("T")
INTRODUCTION_SECONDS = 1.0
OWN_CALLER = 0  # clients are known by their incarnations, which are never 0


class Worker(Node):
    """A worker embedded in this process, on the running event loop. Use `async with`."""

    def __init__(self, name: str | None = None, **options: Unpack[WorkerOptions]) -> None:
        super().__init__()
        settings = self._settings = load_settings({"name": name, **options})
        if settings.name is None:
            raise InvalidArgumentError("a worker needs a name")
        self._device, self._linger = settings.name, settings.linger
        space = Space(settings.memory)
        self._endpoint = Endpoint(space, settings.transports, settings.connect_timeout)
        self._endpoint.name = str(self._device)
        limits = Footprint(settings.memory, settings.device_memory)
        self._sessions = Sessions(self._endpoint, self._device.worker, limits)
        self._exchange = self._sessions.exchange
        self._service: Service | None = None

    @property
    def address(self) -> str:
        return self._endpoint.address or str(self._settings.advertise or self._settings.listen)

    @property
    def incarnation(self) -> int:
        return self._endpoint.incarnation

    async def _start(self) -> None:
        settings, endpoint, peers = self._settings, self._endpoint, self._exchange.peers
        endpoint.token = settings.find_token()
        address = await listening_address(settings.listen)
        await endpoint.start(address.host, settings.data_port)
        self._service = Service(self._sessions, endpoint.token, address)
        host, port = settings.advertise or Address(settings.listen.host, 0)
        endpoint.address = str(Address(host, port or self._service.port))
        await self._service.start()
        for name, peer_address in settings.peers:
            peers.add(name, peer_address)
        # Peers that are up answer at once, so a taken name is found here.
        with suppress(TimeoutError):
            async with asyncio.timeout(INTRODUCTION_SECONDS):
                for peer in peers:
                    await peer.tried.wait()
        for peer in peers:
            if isinstance(peer.problem, NameTakenError):
                raise peer.problem

    async def _drain(self) -> None:
        self._sessions.closing = True
        await self._sends_settled()
        # Only a client could still take what this worker sent to itself.
        ignore = None if self._sessions.has_clients else self._device.worker
        await self._exchange.outbox.emptied(ignore)

    async def _farewell(self) -> None:
        await run_all(peer.farewell() for peer in self._exchange.peers)
        await run_all(link.session.writer.drain() for link in self._sessions.links)

    async def _stop(self) -> None:
        self._endpoint.stopped = True
        await self._sessions.close()
        if self._service is not None:
            await self._service.stop()
            self._service = None
        await self._endpoint.stop()
        self._abandon()

    def _abandon(self) -> None:
        self._exchange.outbox.close()

    async def _dispatch(self, dispatch: Dispatch) -> None:
        value, lend, outbox = dispatch.value, dispatch.mode == "lend", self._exchange.outbox
        fetch = partial(
            value.pack, self._endpoint.space, snapshot=dispatch.mode == "copy", exclusive=not lend
        )
        # Lent memory stays the caller's, and its call waits: nothing can pile up.
        nbytes = sum(each.nbytes for each in value.layouts)
        on_gpus = sum(each.nbytes for each in value.layouts if each.gpu is not None)
        cost = Footprint() if lend else cost_of(value.manifest, nbytes, on_gpus)
        parcel = await self._exchange.post(
            OWN_CALLER, dispatch.keys, dispatch.step, dispatch.ttl, cost, fetch
        )
        if lend:
            try:
                await outbox.received([parcel])
            except BaseException:
                dispatch.in_doubt = outbox.withdraw(parcel)
                raise

    async def _receive(self, key: Key, step: Step, use: Use[T], gpu: bytes) -> T:
        return await self._exchange.receive(key, step, use, gpu)

    async def _flush(self, step: Step) -> None:
        await self._exchange.flush(OWN_CALLER, step)

    async def _abort(self, step: Step, reason: str) -> None:
        if spreading := self._exchange.abort(pb.Abort(step=step_to_wire(step), reason=reason)):
            await spreading

    async def _cleanup(self, step: Step) -> None:
        self._exchange.cleanup(step)

    async def _add_peer(self, name: WorkerName, address: Address) -> None:
        self._exchange.peers.add(name, address)

    async def _stats(self) -> pb.Stats:
        return await self._exchange.stats()
