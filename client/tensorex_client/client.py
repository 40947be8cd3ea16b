"""A client of a worker daemon."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from typing import Any, TypeVar, Unpack

from tensorex.concurrency import Scope, Turns
from tensorex.errors import (
    AbortedError,
    FailedPreconditionError,
    LeaseLostError,
    PeerRestartedError,
    SessionLostError,
    UnavailableError,
)
from tensorex.keys import Key, Step, slot_of, step_to_wire
from tensorex.memory.space import Space
from tensorex.names import DeviceName, WorkerName
from tensorex.quantities import GIB
from tensorex.stats import add_waiters
from tensorex.v1 import worker_pb2 as pb
from tensorex.values import Payload
from tensorex_client.addresses import Address
from tensorex_client.delivery import Use
from tensorex_client.endpoint import Endpoint
from tensorex_client.export import Export
from tensorex_client.link import Link
from tensorex_client.node import Dispatch, Node
from tensorex_client.options import ClientOptions, ConnectionSettings
from tensorex_client.remote import Remote
from tensorex_client.session import Session

T = TypeVar("T")
WITHDRAWAL_SECONDS = 1.0
IDLE_POOL_BYTES = 4 * GIB


class Client(Node):
    """The calls of a worker that runs as a daemon. Use `async with`, or await it."""

    _linger = 10.0  # for sends that are still on their way to the daemon

    def __init__(self, address: str, **options: Unpack[ClientOptions]) -> None:
        super().__init__()
        self._address = Address.parse("the daemon's address", address)
        self._settings = ConnectionSettings.gather(options)
        transports, connect_timeout = self._settings.transports, self._settings.connect_timeout
        self._endpoint = Endpoint(Space(IDLE_POOL_BYTES), transports, connect_timeout)
        self._daemon = Remote(self._endpoint, "", self._serve)
        self._order = Turns()
        self._queued: dict[Scope, tuple[Key, Step, float]] = {}  # receives that await their turn
        self._unflushed: set[int] = set()  # incarnations of the daemon that may hold our sends

    @property
    def address(self) -> str:
        return str(self._address)

    @property
    def incarnation(self) -> int:
        return self._daemon.incarnation

    async def _start(self) -> None:
        self._endpoint.token = self._settings.find_token()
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
        await self._daemon.farewell()

    async def _stop(self) -> None:
        await self._endpoint.stop()

    async def _dispatch(self, dispatch: Dispatch) -> None:
        request_id = next(self._endpoint.request_ids)
        try:
            with self._daemon.attend():
                async with self._order.take((dispatch.step, dispatch.keys[0].name)):
                    # The daemon's copy is the snapshot.
                    payload = await dispatch.value.pack(
                        self._endpoint.space, snapshot=False, exclusive=dispatch.mode == "give"
                    )
                    while not await self._hand_over(request_id, dispatch, payload):
                        pass
                if dispatch.mode == "lend":
                    await self._daemon.call(flush=pb.Flush(request_id=request_id))
                else:
                    self._unflushed.add(self.incarnation)
        except BaseException:
            withdrawn = self._daemon.settle(pb.Settle(request_id=request_id, done=False))
            if dispatch.in_doubt and self._daemon.links:
                await asyncio.wait([withdrawn], timeout=WITHDRAWAL_SECONDS)
                dispatch.in_doubt = not withdrawn.done() or withdrawn.result()
            raise
        self._daemon.settle(pb.Settle(request_id=request_id, done=True), lazy=True)

    async def _hand_over(self, request_id: int, dispatch: Dispatch, payload: Payload) -> bool:
        """Have the daemon read and buffer a value. False if the connection broke."""
        link = await self._daemon.link()
        export = link.exports[request_id] = Export(link, payload)
        try:
            send = pb.Send(
                request_id=request_id,
                keys=map(str, dispatch.keys),
                step=step_to_wire(dispatch.step),
                ttl=dispatch.ttl,
                lend=dispatch.mode == "lend",
                value=await export.describe(link.read_by, to_gpu=True),
            )
            await link.session.call(send=send)
        except SessionLostError:
            return False
        finally:
            dispatch.in_doubt |= export.claimed
            del link.exports[request_id]
            export.revoke(LeaseLostError("the send has ended"))
        return True

    async def _receive(self, key: Key, step: Step, use: Use[T], gpu: bytes) -> T:
        slot = slot_of(key, step)
        with self._daemon.attend(), Scope() as scope:
            self._queued[scope] = key, step, time.monotonic()
            try:
                # One at a time, so that a retry keeps its place.
                async with self._order.take(slot):
                    del self._queued[scope]
                    return await self._daemon.receive(key, step, use, gpu)
            except (AbortedError, UnavailableError) as error:
                # The daemon does not know those behind this one, or it would fail them too.
                for other, (other_key, other_step, _) in self._queued.items():
                    if other is not scope and (other_key, other_step) == (key, step):
                        other.fail(error)
                raise
            finally:
                self._queued.pop(scope, None)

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
        add_waiters(stats, self._queued.values())
        return stats


def connect(address: str, **options: Unpack[ClientOptions]) -> Client:
    """A client of the daemon at `host:port`, which may still be starting."""
    return Client(address, **options)
