"""A loopback TCP proxy whose connections a test can break or silence."""

import asyncio
from contextlib import suppress


class Proxy:
    def __init__(self, target, listen="127.0.0.1:0"):
        self._target = target.rsplit(":", 1)
        self._listen = listen.rsplit(":", 1)
        self._writers, self._tasks = set(), set()
        self.silent = False  # swallow everything, as a cut cable does
        self.deaf = False  # swallow only what callers send
        self.connections = 0
        self.overheard = None  # a bytearray here collects what passes

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, *self._listen)
        self.address = f"{self._listen[0]}:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()
        await asyncio.gather(*self._tasks)

    def cut(self):
        self.silent = self.deaf = False
        while self._writers:
            self._writers.pop().transport.abort()

    async def _serve(self, reader, writer):
        self._tasks.add(asyncio.current_task())
        self.connections += 1
        self._writers.add(writer)
        try:
            far_reader, far_writer = await asyncio.open_connection(*self._target)
        except OSError:
            writer.close()
            return
        self._writers.add(far_writer)
        await asyncio.gather(self._pump(reader, far_writer, True), self._pump(far_reader, writer))

    async def _pump(self, reader, writer, inward=False):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                if self.overheard is not None:
                    self.overheard += data
                if not (self.silent or (inward and self.deaf) or writer.is_closing()):
                    writer.write(data)
                    await writer.drain()
        writer.transport.abort()
