"""Admits the streams of peers and clients, and routes their messages."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Awaitable

from tensorex.concurrency import outlast
from tensorex.errors import DeadlineExceededError, ProtocolError, TensorexError, UnavailableError
from tensorex.keys import Key, step_from_wire
from tensorex.limits import GREETING_SECONDS
from tensorex.names import DeviceName, WorkerName
from tensorex.net.addresses import parse_peer
from tensorex.net.dialing import hello_in
from tensorex.net.endpoint import Endpoint
from tensorex.net.session import Reply, Session, Stream, error_body, read_from
from tensorex.protocol.messages import SEND
from tensorex.transfer.connection import Connection
from tensorex.transfer.peer import Peer
from tensorex.transports.wire import EagerData
from tensorex.v1 import worker_pb2 as pb
from tensorex_server.exchange.budget import Footprint
from tensorex_server.exchange.core import Exchange
from tensorex_server.exchange.near_misses import near_misses
from tensorex_server.rpc.clients import ClientState
from tensorex_server.rpc.served_requests import Grants, parse_request

log = logging.getLogger("tensorex")
MAX_ABSENT_CLIENTS = 1024


class Sessions:
    def __init__(self, endpoint: Endpoint, name: WorkerName, limits: Footprint) -> None:
        self._endpoint = endpoint
        self.exchange = Exchange(endpoint, name, limits, self._serve_dialed)
        self._grants = Grants(self.exchange)
        self._clients: OrderedDict[int, ClientState] = OrderedDict()
        self.links: dict[Connection, asyncio.Future[None]] = {}  # each with the news of its end
        self.closing = False

    @property
    def has_clients(self) -> bool:
        return any(client.link for client in self._clients.values())

    async def first_message(self, stream: Stream) -> bytes:
        reading = self._endpoint.tasks.spawn(read_from(stream))
        if not (await asyncio.wait([reading], timeout=GREETING_SECONDS))[0]:
            raise DeadlineExceededError(f"no message came within {GREETING_SECONDS:g} s")
        if reading.cancelled() or (message := reading.result()) is None:
            raise ProtocolError("the call ended before its first message")
        return message

    async def accept(self, stream: Stream, caller_ip: str) -> None:
        """Serve a stream that came in, until it ends. Raises what it was refused for."""
        first = await self.first_message(stream)
        greeted = time.monotonic()
        try:
            hello = hello_in(first)
            remote = await self.exchange.peers.admit(hello, caller_ip) if hello.name else None
        except TensorexError as error:
            await stream.write(pb.Frame(greeting=error_body(error)).SerializeToString())
            raise
        session = Session(stream, hello, None, greeted)
        session.grpc.greet(pb.Frame(greeting={"hello": self._endpoint.hello()}))
        await self._serve(session, remote)
        if session.violation is not None:
            raise session.violation

    async def _serve_dialed(self, session: Session) -> None:
        await self._serve(session, await self.exchange.peers.admit(session.peer))

    async def _serve(self, session: Session, remote: Peer | None) -> None:
        if self._endpoint.stopped:
            return
        exchange = self.exchange
        link = Connection(
            self._endpoint, session, exchange.from_peers if remote else exchange.from_clients
        )
        self._grants.serve(link)
        session.handlers |= {"abort": exchange.abort, "near_misses": self._near_misses}
        if remote is None:
            self._welcome_client(link)
        else:
            self._welcome_peer(link, remote)
        self.links[link] = asyncio.get_running_loop().create_future()
        try:
            await link.run()
        finally:
            self.links.pop(link).set_result(None)

    async def close(self) -> None:
        for link in self.links:
            link.session.close()
        await outlast(self.links.values())

    async def _near_misses(self, request: pb.RecvTensorRequest) -> Reply:
        return {"hint": await near_misses(self.exchange, *parse_request(request))}

    def _welcome_peer(self, link: Connection, remote: Peer) -> None:
        if link.session.dialed_ip is None:
            # A peer dials only when it has no link, so what it dialled before is dead.
            for stale in [each for each in remote.links if each.session.dialed_ip is None]:
                stale.session.close()
        for abort in self.exchange.steps.aborts.values():
            link.session.tell(abort=abort)
        if not remote.links:
            log.info("connected to %s", remote)
        remote.adopt(link)
        self.exchange.wildcards.welcome(DeviceName.parse(remote.name).worker)

    def _welcome_client(self, link: Connection) -> None:
        exchange, incarnation = self.exchange, link.session.peer.incarnation
        client = self._clients.pop(incarnation, None) or ClientState(exchange, incarnation)
        absent = [known for known, each in self._clients.items() if each.link is None]
        for known in absent[:-MAX_ABSENT_CLIENTS]:
            del self._clients[known]
        self._clients[incarnation] = client
        client.attach(link)

        def on_send(
            flags: int,
            number: int,
            request_id: int,
            call_id: int,
            body: bytes,
            content: bytes,
            cargo: EagerData | None,
        ) -> None:
            def send(request: pb.Send) -> asyncio.Task[None] | None:
                if self.closing:
                    raise UnavailableError(f"the daemon {exchange.name} is shutting down")
                lease = request_id, 0
                pull = link.inbound.pull(lease, flags, number, request.value, content, cargo)
                return client.send(request_id, request, pull)

            link.session.serve(call_id, send, pb.Send.FromString(body))

        def settle(message: pb.Settle) -> Awaitable[Reply] | None:
            self._grants.settle(link, message)
            return client.settle(message)

        def add_peer(peer: pb.AddPeer) -> None:
            address = parse_peer("the address", peer.address)
            exchange.peers.add(DeviceName.parse(peer.name).worker, address)

        async def get_stats(_: pb.Nothing) -> Reply:
            return {"stats": await exchange.stats()}

        link.session.record_handlers[SEND] = on_send
        link.session.handlers |= {
            "open_channel": lambda key: client.open_channel(Key.parse(key)),
            "settle": settle,
            "unpublish": exchange.shelf.drop,
            "flush": client.flush,
            "cleanup": lambda step: exchange.cleanup(step_from_wire(step)),
            "add_peer": add_peer,
            "get_stats": get_stats,
        }
