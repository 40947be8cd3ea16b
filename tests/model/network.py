"""Streams in memory, in place of gRPC's. Each frame waits until the history delivers it."""

import asyncio
from collections import deque
from contextlib import asynccontextmanager, suppress

from tensorex.concurrency import resolve
from tensorex.errors import TensorexError, UnavailableError
from tensorex.net.dialing import hello_in
from tensorex.net.session import Session
from tensorex.v1 import worker_pb2 as pb

END = None


class End:
    """One end of a connection, with the frames that are on their way to it."""

    def __init__(self, network, loop):
        self._network, self.loop = network, loop
        self.in_flight = deque()
        self._arrived = deque()
        self._reader = None
        self.is_broken = False

    async def read(self):
        while not self._arrived:
            self._reader = self.loop.create_future()
            await self._reader
        return END if self._arrived[0] is END else self._arrived.popleft()

    async def write(self, frame):
        if not self.other.is_broken:
            self.other.in_flight.append(frame)
        if self._network.writes_wait:
            self.loop.call_soon(resolve, written := self.loop.create_future(), None)
            await written

    def deliver(self):
        self._arrived.append(frame := self.in_flight.popleft())
        if frame is END:
            self._network.ends.remove(self)
        if self._reader is not None:
            resolve(self._reader, None)

    def end(self):
        """Nothing more comes but what is in flight."""
        if not self.is_broken:
            self.is_broken = True
            self.in_flight.append(END)

    def lose_all_but(self, count):
        if not self.is_broken or self.in_flight:
            self.in_flight = deque([each for each in self.in_flight if each is not END][:count])
            self.is_broken = False
            self.end()


class Network:
    def __init__(self, writes_wait):
        self.writes_wait = writes_wait  # a turn of the loop, so that a session can be congested
        self.ends = []
        self.services = {}  # by port
        self.unplugged = set()

    def cut(self, end, random):
        """Break a connection. Each end gets some of what was in flight, and then the news."""
        for each in (end, end.other):
            each.lose_all_but(random.choice([0, 0, 1, 2]))

    def unplug(self, loop, random):
        self.unplugged.add(loop)
        self.services = {port: s for port, s in self.services.items() if s.loop is not loop}
        for end in [each for each in self.ends if loop in (each.loop, each.other.loop)]:
            self.cut(end, random)

    @asynccontextmanager
    async def open_session(self, address, endpoint, expects, *_):
        loop = asyncio.get_running_loop()
        if address.port not in self.services or loop in self.unplugged:
            raise UnavailableError("connection refused")
        service = self.services[address.port]
        near, far = End(self, loop), End(self, service.loop)
        near.other, far.other = far, near
        self.ends += near, far
        service.accept(far)
        try:
            greeted = loop.time()
            await near.write(
                pb.Frame(greeting={"hello": endpoint.hello(expects)}).SerializeToString()
            )
            if (first := await near.read()) is END:
                raise UnavailableError("connection reset")
            yield Session(near, hello_in(first), greeted, address.host)
        finally:
            far.end()


class Service:
    def __init__(self, network, sessions, address, tensorflow):
        self._network, self._sessions, self.port = network, sessions, address.port
        self.loop = asyncio.get_running_loop()
        self._calls = []

    async def start(self):
        self._network.services[self.port] = self

    async def stop(self):
        if self._network.services.get(self.port) is self:
            del self._network.services[self.port]
        for call in self._calls:
            call.cancel()

    def accept(self, end):
        self._calls.append(call := self.loop.create_task(self._serve(end)))
        call.add_done_callback(lambda _: end.other.end())
        call.add_done_callback(lambda _: call.cancelled() or call.result())

    async def _serve(self, end):
        with suppress(TensorexError):  # a caller that is refused, or that went before its hello
            await self._sessions.accept(end, "127.0.0.1")
