"""A client of a worker daemon."""

from __future__ import annotations

import asyncio
from collections import Counter
from functools import partial
from typing import Any, Unpack

from tensorex.concurrency import Turns, resolve
from tensorex.errors import (
    FailedPreconditionError,
    PeerRestartedError,
    SessionLostError,
)
from tensorex.keys import ANY_INCARNATION, Key, Step, slot_of, step_to_wire
from tensorex.landing import Filling
from tensorex.memory.space import Space
from tensorex.names import DeviceName, WorkerName
from tensorex.payloads import Payload
from tensorex.quantities import GIB
from tensorex.stats import add_waiters
from tensorex.v1 import worker_pb2 as pb
from tensorex_client.addresses import Address
from tensorex_client.calls import Dispatch
from tensorex_client.endpoint import Endpoint
from tensorex_client.feed import ONCE, Feed
from tensorex_client.link import Link
from tensorex_client.node import Node
from tensorex_client.options import ClientOptions, ConnectionSettings
from tensorex_client.outbound import ANNOUNCEMENT
from tensorex_client.records import CLAIMED, SEND
from tensorex_client.remote import Remote
from tensorex_client.remote_feed import RemoteFeed
from tensorex_client.routes import Route
from tensorex_client.session import Session

WITHDRAWAL_SECONDS = 1.0
IDLE_POOL_BYTES = 4 * GIB


class Client(Node):
    """The calls of a worker that runs as a daemon. Use `async with`, or await it."""

    _linger = 10.0  # for sends that are still on their way to the daemon

    def __init__(self, address: str, **options: Unpack[ClientOptions]) -> None:
        super().__init__()
        self._address = Address.parse("the daemon's address", address)
        self._endpoint = Endpoint(Space(IDLE_POOL_BYTES), ConnectionSettings.gather(options))
        self._daemon = Remote(self._endpoint, "", self._serve)
        self._order = Turns()
        self._unflushed: set[int] = set()  # incarnations of the daemon that may hold our sends

    @property
    def address(self) -> str:
        return str(self._address)

    @property
    def incarnation(self) -> int:
        return self._daemon.incarnation

    async def _start(self) -> None:
        self._endpoint.load_credentials()
        await self._endpoint.start()
        self._daemon.configure(self._address)
        with self._daemon.attend():
            await self._daemon.link()

    async def _serve(self, session: Session) -> None:
        device = DeviceName.parse(session.peer.name)
        if self._started and device.worker != self._device.worker:
            raise FailedPreconditionError(f"it is now {device.worker}, not {self._device.worker}")
        self._device = device
        link = Link(self._endpoint, session, Counter())
        self._daemon.adopt(link)
        await link.run()

    async def _drain(self) -> None:
        await self._sends_settled()

    async def _farewell(self) -> None:
        for line in list(self._daemon.feeds.values()):  # those of receivers that were left open
            for feed in reversed(list(line)):
                feed.fail(FailedPreconditionError("this client was closed"))
        await self._daemon.farewell()

    async def _stop(self) -> None:
        await self._endpoint.stop()

    async def _dispatch(self, dispatch: Dispatch) -> None:
        request_id, settlements = next(self._endpoint.request_ids), self._daemon.settlements
        holder = self.incarnation
        try:
            # A channel's end is for the daemon that it was opened on, and waits for no other.
            with self._daemon.attend(
                self.incarnation if dispatch.ends_channel else ANY_INCARNATION
            ):
                async with self._order.take(dispatch.route.slots):
                    await dispatch.value.describe()
                    # The daemon's copy is the snapshot.
                    payload = await dispatch.value.pack(self._endpoint.space, snapshot=False)
                    dispatch.mark(payload, lent=dispatch.mode != "give", has_one_receiver=True)
                    dispatch.fence_off(payload)
                    while not await self._hand_over(request_id, dispatch, payload):
                        pass
                if dispatch.mode == "lend":
                    await self._daemon.call(flush=pb.Flush(request_id=request_id))
                elif not (dispatch.ends_channel or dispatch.route.publication):
                    self._unflushed.add(self.incarnation)
        except BaseException:
            answer: asyncio.Future[pb.Message | None] = asyncio.get_running_loop().create_future()
            settlements.settle(pb.Settle(request_id=request_id), on_reply=partial(resolve, answer))
            if dispatch.in_doubt:
                await asyncio.wait([answer], timeout=WITHDRAWAL_SECONDS)
                reply = answer.result() if answer.done() else None
                dispatch.in_doubt = (
                    reply is None or reply.settle.done or holder != self.incarnation
                )  # a successor cannot know
            raise
        settlements.settle(pb.Settle(request_id=request_id, done=True), lazy=True)

    async def _hand_over(self, request_id: int, dispatch: Dispatch, payload: Payload) -> bool:
        """Have the daemon read and buffer a value. False if the connection broke."""
        link = await self._daemon.link()
        outbound, lease, route = link.outbound, (request_id, 0), dispatch.route
        try:
            presented = outbound.present(lease, payload, None)
            if presented is ANNOUNCEMENT:
                presented = 0, await outbound.export(lease, payload, None).describe(), b"", ()
            body = pb.Send(
                keys=map(str, route.keys),
                step=step_to_wire(route.step),
                ttl=dispatch.ttl,
                lend=dispatch.mode == "lend",
                value=presented[1],
                on_channel=route.on_channel,
                **({} if route.publication is None else route.publication._asdict()),
            ).SerializeToString()
            number = outbound.describe(payload.form)
            dispatch.in_doubt |= bool(presented[0] & CLAIMED)
            post = partial(outbound.post, SEND, number, request_id, body=body, of=presented)
            await link.session.call_by(post)
        except SessionLostError:
            return False
        finally:
            dispatch.in_doubt |= lease in outbound.exports and outbound.exports[lease].claimed
            outbound.end(lease)
        return True

    def _feed(self, route: Route, window: int) -> Feed:
        return RemoteFeed(self._daemon, route.keys[0], route.step, route.slots[0], window)

    def _query(self, key: Key, query: pb.Query) -> Feed:
        return RemoteFeed(self._daemon, key, None, slot_of(key, None), ONCE, query)

    async def _read_chunk(self, key: Key, read: pb.Read, filling: Filling) -> None:
        await self._query(key, pb.Query(read=read)).take_once(filling)

    async def _near_misses(self, key: Key, step: Step) -> str:
        if not self._daemon.links:
            return f"{self._daemon} is not connected: {self._daemon.absence}"
        request = pb.RecvTensorRequest(rendezvous_key=str(key), step=step_to_wire(step))
        return (await self._daemon.call(near_misses=request)).hint

    async def _unpublish(self, name: str) -> None:
        await self._ask(unpublish=name)

    async def _open_channel(self, route: Route) -> None:
        for key in route.keys:
            await self._ask(open_channel=str(key))
        for link in self._daemon.links:
            link.seek_wire()

    async def _ask(self, **body: Any) -> pb.Message:
        with self._daemon.attend():
            return await self._daemon.call(**body)

    async def _flush(self, step: Step) -> None:
        holders = set(self._unflushed)
        await self._ask(flush=pb.Flush(step=None if step is None else step_to_wire(step)))
        gone = holders - {self.incarnation}
        self._unflushed -= holders if step is None else gone
        if gone:
            raise PeerRestartedError(
                f"{self._daemon} restarted: what it had not delivered by then is lost"
            )

    async def _abort(self, step: Step, reason: str) -> None:
        await self._ask(abort=pb.Abort(step=step_to_wire(step), reason=reason))

    async def _cleanup(self, step: Step) -> None:
        await self._ask(cleanup=step_to_wire(step))

    async def _add_peer(self, name: WorkerName, address: Address) -> None:
        await self._ask(add_peer=pb.AddPeer(name=str(name), address=str(address)))

    async def _stats(self) -> pb.Stats:
        stats = (await self._ask(get_stats=pb.Nothing())).stats
        unasked = (feed for line in self._daemon.feeds.values() for feed in list(line)[1:])
        add_waiters(stats, ((feed.key, feed.step, feed.since) for feed in unasked))
        return stats


def connect(address: str, **options: Unpack[ClientOptions]) -> Client:
    """A client of the daemon at `host:port`, which may still be starting."""
    return Client(address, **options)
