"""A worker in this process. The daemon is one of these too."""

from __future__ import annotations

import asyncio
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Self, Unpack

from tensorex.concurrency import Turns, run_all
from tensorex.errors import InvalidArgumentError, NameTakenError
from tensorex.keys import Key, Step, slot_of, step_to_wire
from tensorex.landing import Filling
from tensorex.memory.space import Space
from tensorex.names import WorkerName
from tensorex.payloads import Payload
from tensorex.rendezvous import Opening
from tensorex.v1 import worker_pb2 as pb
from tensorex_client.addresses import Address
from tensorex_client.calls import Call, Dispatch
from tensorex_client.endpoint import Endpoint
from tensorex_client.feed import ONCE, Feed
from tensorex_client.node import Node
from tensorex_client.routes import Route
from tensorex_server.launchers import find_launch
from tensorex_server.launchers.launch import Launch
from tensorex_server.near_misses import near_misses
from tensorex_server.outbox import Consignment, cost_of
from tensorex_server.receipts import received
from tensorex_server.room import Footprint
from tensorex_server.service import Service, listening_address
from tensorex_server.sessions import Sessions
from tensorex_server.settings import WorkerOptions, load_settings

if TYPE_CHECKING:
    from tensorex_server.scrapes import MetricsPort

RUN = 64  # sends that may end without a wait before the loop serves others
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
        self._endpoint = Endpoint(Space(settings.memory), settings)
        self._endpoint.name, self._endpoint.worker = str(self._device), self._device.worker
        limits = Footprint(settings.memory, settings.device_memory)
        self._sessions = Sessions(self._endpoint, self._device.worker, limits)
        self._exchange = self._sessions.exchange
        self._outbox = self._exchange.outbox
        self._order = Turns()
        self._openings: dict[Route, list[Opening]] = {}
        self._run = 0
        self._service: Service | None = None
        self._metrics: MetricsPort | None = None
        self._launch: Launch | None = None

    @classmethod
    def from_env(
        cls,
        job: str | None = None,
        *,
        name: str | None = None,
        base_port: int | None = None,
        **options: Unpack[WorkerOptions],
    ) -> Self:
        """A worker whose name, address and peers come from torchrun, TF_CONFIG or Slurm.

        Settings win over what the launcher says. `base_port` is each node's first under Slurm.
        """
        launch = find_launch(job, base_port)
        worker = cls(str(load_settings({"name": name, **options}).name or launch.name), **options)
        worker._launch = launch
        return worker

    @property
    def address(self) -> str:
        return self._endpoint.address or str(self._settings.advertise or self._settings.listen)

    @property
    def incarnation(self) -> int:
        return self._endpoint.incarnation

    async def _start(self) -> None:
        if self._launch is not None:
            self._settings = await self._launch.place(self._settings)
        settings, endpoint, peers = self._settings, self._endpoint, self._exchange.peers
        endpoint.load_credentials()
        address = await listening_address(settings.listen)
        await endpoint.start(address.host, settings.data_port)
        self._service = Service(self._sessions, address, settings.tensorflow)
        host, port = settings.advertise or Address(settings.listen.host, 0)
        endpoint.address = str(Address(host, port or self._service.port))
        await self._service.start()
        if settings.metrics is not None:
            await self._serve_metrics(settings.metrics)
        found = await self._launch.meet(settings, endpoint.address) if self._launch else ()
        for name, peer_address in dict(found + settings.peers).items():
            peers.add(name, peer_address)
        # Peers that are up answer at once, so a taken name is found here.
        with suppress(TimeoutError):
            async with asyncio.timeout(INTRODUCTION_SECONDS):
                for peer in peers:
                    await peer.tried.wait()
        for peer in peers:
            if isinstance(peer.problem, NameTakenError):
                raise peer.problem

    async def _serve_metrics(self, address: Address) -> None:
        # Imported here so that other workers do not load prometheus_client.
        from tensorex_server.metrics import registry_of
        from tensorex_server.scrapes import MetricsPort

        self._metrics = MetricsPort(registry_of(self._exchange))
        await self._metrics.start(address)

    async def _wind_down(self) -> None:
        if self._service is not None:
            self._service.closing.set()
        await super()._wind_down()

    async def _drain(self) -> None:
        self._sessions.closing = True
        await self._sends_settled()
        # Only a client could still take what this worker sent to itself.
        ignore = None if self._sessions.has_clients else self._device.worker
        await self._outbox.emptied(ignore)
        await self._exchange.shelf.unpinned()

    async def _farewell(self) -> None:
        await run_all(peer.farewell() for peer in self._exchange.peers)
        await run_all(link.session.drain() for link in self._sessions.links)

    async def _stop(self) -> None:
        self._endpoint.stopped = True
        if self._metrics is not None:
            self._metrics.stop()
            self._metrics = None
        await self._sessions.close()
        self._exchange.close()
        if self._service is not None:
            await self._service.stop()
            self._service = None
        await self._endpoint.stop()
        self._abandon()

    def _abandon(self) -> None:
        self._outbox.close()

    def _dispatch(self, dispatch: Dispatch) -> Call[None] | None:
        route, value, mode, outbox = dispatch.route, dispatch.value, dispatch.mode, self._outbox
        if route.step is not None or route.keys[0].incarnation or self._exchange.peers.tensorflow:
            self._exchange.admit(route)
        self._run += 1
        is_plain = value.is_described and route.publication is None
        if is_plain and self._run % RUN and self._order.are_free(route.slots):
            payload = value.pack_now(snapshot=mode == "copy")
            cost = _cost(dispatch)
            if payload is not None and payload.form.manifest and outbox.try_reserve(cost, route):
                _mark(dispatch, payload)
                held = outbox.hold(OWN_CALLER, route, payload, cost, dispatch.ttl)
                return self._lend(dispatch, held) if mode == "lend" else None
        return self._dispatch_in_turn(dispatch)

    async def _dispatch_in_turn(self, dispatch: Dispatch) -> None:
        """Wait for earlier sends on its keys, then for room, and only then take the snapshot."""
        route, value, outbox = dispatch.route, dispatch.value, self._outbox
        if value.is_described:
            outbox.check_fits(_cost(dispatch))
        with self._exchange.steps.guard(route.step):
            queued = not self._order.are_free(route.slots)
            with outbox.watching(route) if queued else ExitStack() as watching:
                async with self._order.take(route.slots):
                    watching.close()
                    await asyncio.sleep(0)
                    await value.describe()
                    held = await self._buffer(dispatch)
        if dispatch.mode == "lend":
            await self._lend(dispatch, held)

    async def _buffer(self, dispatch: Dispatch) -> list[Consignment]:
        route, outbox, cost = dispatch.route, self._outbox, _cost(dispatch)
        pack = partial(dispatch.value.pack, self._endpoint.space, snapshot=dispatch.mode == "copy")
        if dispatch.ends_channel:
            for each in zip(route.slots, route.keys, self._openings.pop(route), strict=True):
                outbox.close_channel(*each, await pack())
            return []
        await self._exchange.reserve(route, cost)
        try:
            payload = _mark(dispatch, await pack())
        except BaseException:
            outbox.unreserve(cost, route)
            raise
        return self._exchange.hold(OWN_CALLER, route, payload, cost, dispatch.ttl)

    async def _lend(self, dispatch: Dispatch, held: list[Consignment]) -> None:
        try:
            await received(held, self._exchange.peers)
        except BaseException as error:
            self._outbox.withdraw(held)
            if not isinstance(error, GeneratorExit):
                dispatch.in_doubt = await self._outbox.is_in_doubt(held)
            raise

    def _feed(self, route: Route, window: int) -> Feed:
        return self._exchange.feed(route.keys[0], route.step, route.slots[0], window)

    def _query(self, key: Key, query: pb.Query) -> Feed:
        return self._exchange.feed(key, None, slot_of(key, None), ONCE, query)

    async def _read_chunk(self, key: Key, read: pb.Read, filling: Filling) -> None:
        await self._exchange.read_chunk(key, read, filling)

    async def _near_misses(self, key: Key, step: Step) -> str:
        return await near_misses(self._exchange, key, step)

    async def _unpublish(self, name: str) -> None:
        self._exchange.shelf.drop(name)

    async def _open_channel(self, route: Route) -> None:
        for key in route.keys:
            self._exchange.peers.check_step(key.dst.worker, None)
        self._openings[route] = list(map(self._outbox.open_channel, route.slots))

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


def _mark(dispatch: Dispatch, payload: Payload) -> Payload:
    if lent := dispatch.mode == "lend":
        dispatch.fence_off(payload)
    return dispatch.mark(payload, lent=lent, has_one_receiver=dispatch.route.has_one_receiver)


def _cost(dispatch: Dispatch) -> tuple[int, int]:
    """Lent memory stays the caller's, and its call waits: nothing can pile up."""
    value = dispatch.value
    return (
        (0, 0) if dispatch.mode == "lend" else cost_of(value.form, value.scalars, value.gpu_bytes)
    )
