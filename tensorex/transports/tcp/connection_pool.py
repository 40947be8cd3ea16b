"""A reader's data connections to one peer, each opened when a stripe finds no idle one.

Base connections stay open. Extra ones only add speed, so they close when they are idle, and a
stripe that cannot have one waits for another connection.
"""

from __future__ import annotations

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import TypeAlias

from tensorex.errors import ResourceExhaustedError, TransportError
from tensorex.limits import MAX_EXTRA_CONNECTIONS
from tensorex.transports.open_files import check_ample_files
from tensorex.transports.tcp.data_connection import (
    READER_TIMEOUT,
    DataConnection,
    data_connection_on,
)
from tensorex.transports.tcp.striping import BASE_CONNECTIONS

log = logging.getLogger("tensorex")
IDLE_SECONDS = 5.0
RETRY_SECONDS = 5.0  # after a refusal, by when other peers' idle connections have closed
SLOW_RETRY_SECONDS = 60.0  # after a failure that held a transfer up, such as a dropped SYN
_SLOW_SECONDS = 1.0
_Work: TypeAlias = Callable[[DataConnection], Awaitable[None]]


class ExtraBudget:
    """Counts a node's extra connections, to all peers and in both directions."""

    def __init__(self) -> None:
        self._open = 0

    def check(self) -> None:
        if self._open >= MAX_EXTRA_CONNECTIONS:
            raise TransportError(f"{self._open} extra data connections are open already")
        check_ample_files(self._open)

    def take(self) -> None:
        self.check()
        self._open += 1

    def give(self) -> None:
        self._open -= 1


class _NoExtraError(Exception):
    pass


class ConnectionPool:
    def __init__(
        self, connect: Callable[[bool], Awaitable[socket.socket]], budget: ExtraBudget
    ) -> None:
        """`connect` is told whether the connection is an extra one."""
        self._connect, self._budget = connect, budget
        self.width = 0  # how many may be in use at once
        self._slots = asyncio.Semaphore(0)
        self._narrow_until = 0.0
        self._base = 0  # that are open or being opened
        self._idle_base: list[DataConnection] = []
        self._idle_extra: dict[DataConnection, asyncio.TimerHandle] = {}
        self._busy: set[DataConnection] = set()
        self._stopped = False

    def widen(self, width: int) -> None:
        while self.width < width and monotonic() >= self._narrow_until:
            self.width += 1
            self._slots.release()

    def stop(self) -> None:
        self._stopped = True
        for connection in self._busy:
            connection.interrupt()
        self._close_idle()

    async def run(self, work: _Work) -> None:
        """Do some work on a connection that nothing else uses meanwhile."""
        while True:
            await self._slots.acquire()
            began, keeps_slot = monotonic(), False
            try:
                return await self._run(work)
            except (_NoExtraError, ResourceExhaustedError) as error:
                if keeps_slot := self.width > BASE_CONNECTIONS:
                    self._narrow(str(error), is_slow=monotonic() - began > _SLOW_SECONDS)
                elif isinstance(error, ResourceExhaustedError):
                    raise
            finally:
                if not keeps_slot:
                    self._slots.release()

    def _narrow(self, reason: str, *, is_slow: bool) -> None:
        if (now := monotonic()) >= self._narrow_until:
            log.info("tcp reads on fewer than %d connections for a while: %s", self.width, reason)
        self.width -= 1
        until = now + (SLOW_RETRY_SECONDS if is_slow else RETRY_SECONDS)
        self._narrow_until = max(self._narrow_until, until)

    async def _run(self, work: _Work) -> None:
        is_extra = not self._idle_base and self._base >= BASE_CONNECTIONS
        connection = await (self._take_extra() if is_extra else self._take_base())
        self._busy.add(connection)
        if self._stopped:
            connection.interrupt()
        reusable = False  # a connection that was interrupted mid-message is not
        try:
            await work(connection)
            reusable = not self._stopped
        except OSError:
            self._close_idle()  # what broke this one has probably broken them all
            raise
        finally:
            self._busy.discard(connection)
            if not reusable:
                (self._close_extra if is_extra else self._close_base)(connection)
            elif is_extra:
                later = asyncio.get_running_loop().call_later
                self._idle_extra[connection] = later(IDLE_SECONDS, self._close_extra, connection)
            else:
                self._idle_base.append(connection)

    async def _take_base(self) -> DataConnection:
        if self._idle_base:
            return self._idle_base.pop()
        self._base += 1
        try:
            return data_connection_on(await self._connect(False), READER_TIMEOUT)
        except BaseException:
            self._base -= 1
            raise

    async def _take_extra(self) -> DataConnection:
        if self._idle_extra:
            connection, expiry = self._idle_extra.popitem()  # the newest, so that others expire
            expiry.cancel()
            return connection
        try:
            self._budget.take()
            try:
                return data_connection_on(await self._connect(True), READER_TIMEOUT)
            except BaseException:
                self._budget.give()
                raise
        except (TransportError, OSError) as error:
            raise _NoExtraError(error) from None

    def _close_base(self, connection: DataConnection) -> None:
        self._base -= 1
        connection.close()

    def _close_extra(self, connection: DataConnection) -> None:
        if (expiry := self._idle_extra.pop(connection, None)) is not None:
            expiry.cancel()
        self._budget.give()
        connection.close()

    def _close_idle(self) -> None:
        while self._idle_base:
            self._close_base(self._idle_base.pop())
        for connection in list(self._idle_extra):
            self._close_extra(connection)
