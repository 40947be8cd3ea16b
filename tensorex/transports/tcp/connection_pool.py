"""A reader's data connections to one peer, each opened when a stripe finds no idle one.

A stripe takes the first connection that comes free or opens, so it never waits for a particular
dial. Base connections stay open. Extra ones only add speed, so they close when they are idle, and
a failure to open one is no error.
"""

from __future__ import annotations

import asyncio
import logging
import socket
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import TypeAlias

from tensorex.concurrency import Tasks, reject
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
SLOW_RETRY_SECONDS = 60.0  # after a failure that was long in coming, such as a dropped SYN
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


class ConnectionPool:
    def __init__(
        self, connect: Callable[[bool], Awaitable[socket.socket]], budget: ExtraBudget
    ) -> None:
        """`connect` is told whether the connection is an extra one."""
        self._connect, self._budget = connect, budget
        self.width = 0  # how many may be in use at once
        self._narrow_until = 0.0
        self._line: OrderedDict[asyncio.Future[DataConnection], None] = OrderedDict()
        self._dials, self._base_dials, self._extra_dials = Tasks(), 0, 0
        self._base: set[DataConnection] = set()
        self._extra: set[DataConnection] = set()
        self._idle_base: list[DataConnection] = []
        self._idle_extra: dict[DataConnection, asyncio.TimerHandle] = {}
        self._busy: set[DataConnection] = set()
        self._stopped = False

    def widen(self, width: int) -> None:
        if monotonic() >= self._narrow_until:
            self.width = max(self.width, width)

    async def stop(self) -> None:
        self._stopped = True
        for connection in self._busy:
            connection.interrupt()
        self._close_idle()
        self._serve_line()
        await self._dials.close()

    async def run(self, work: _Work) -> None:
        """Do some work on a connection that nothing else uses meanwhile."""
        while True:
            connection = await self._take()
            began, is_reusable = monotonic(), False  # one that was interrupted mid-message is not
            try:
                await work(connection)
                is_reusable = True
                return
            except OSError:
                self._close_idle()  # what broke this one has probably broken them all
                raise
            except ResourceExhaustedError as error:
                if not self._narrow(error, began):
                    raise
            finally:
                self._put_back(connection, is_reusable=is_reusable)

    async def _take(self) -> DataConnection:
        turn: asyncio.Future[DataConnection] = asyncio.get_running_loop().create_future()
        self._line[turn] = None
        self._serve_line()
        try:
            return await turn
        except asyncio.CancelledError:
            self._line.pop(turn, None)
            if turn.done() and not turn.cancelled() and turn.exception() is None:
                self._put_back(turn.result(), is_reusable=True)
            raise
        finally:
            del turn  # an error's traceback leads here, and must not lead back to the error

    def _put_back(self, connection: DataConnection, *, is_reusable: bool) -> None:
        self._busy.discard(connection)
        if self._stopped or not is_reusable:
            self._close(connection)
        elif connection in self._extra:
            later = asyncio.get_running_loop().call_later
            self._idle_extra[connection] = later(IDLE_SECONDS, self._close, connection)
        else:
            self._idle_base.append(connection)
        self._serve_line()

    def _next_turn(self) -> asyncio.Future[DataConnection] | None:
        while self._line:
            if not (turn := self._line.popitem(last=False)[0]).done():
                return turn
        return None

    def _serve_line(self) -> None:
        """Hand out the idle connections, and dial for the stripes that are left waiting."""
        if self._stopped:
            while turn := self._next_turn():
                reject(turn, TransportError("the data connections were closed"))
        while self._idle_base or self._idle_extra:
            if len(self._busy) >= self.width or (turn := self._next_turn()) is None:
                return
            self._busy.add(connection := self._take_idle())
            turn.set_result(connection)
        wanted = min(len(self._line), self.width - len(self._busy))
        # Extra dials do not count here, since they may all fail.
        while self._base_dials < min(wanted, BASE_CONNECTIONS - len(self._base)):
            self._base_dials += 1
            self._dials.spawn(self._dial(is_extra=False))
        while self._base_dials + self._extra_dials < wanted:
            self._extra_dials += 1
            self._dials.spawn(self._dial(is_extra=True))

    def _take_idle(self) -> DataConnection:
        if self._idle_base:
            return self._idle_base.pop()
        connection, expiry = self._idle_extra.popitem()  # the newest, so that others expire
        expiry.cancel()
        return connection

    async def _dial(self, *, is_extra: bool) -> None:
        """It may outlast the transfer that caused it, and its connection then serves the next."""
        began, connection = monotonic(), None
        try:
            connection = await (self._open_extra() if is_extra else self._open_base())
        except Exception as error:
            is_lack = isinstance(error, ResourceExhaustedError)
            if is_extra and (is_lack or isinstance(error, TransportError | OSError)):
                self._narrow(error, began)
            elif not (is_lack and self._narrow(error, began)) and (turn := self._next_turn()):
                reject(turn, error)
        finally:
            self._extra_dials -= is_extra
            self._base_dials -= not is_extra
        if connection is None:
            self._serve_line()
        else:
            self._put_back(connection, is_reusable=True)

    async def _open_base(self) -> DataConnection:
        self._base.add(connection := data_connection_on(await self._connect(False), READER_TIMEOUT))
        return connection

    async def _open_extra(self) -> DataConnection:
        self._budget.take()
        try:
            connection = data_connection_on(await self._connect(True), READER_TIMEOUT)
        except BaseException:
            self._budget.give()
            raise
        self._extra.add(connection)
        return connection

    def _narrow(self, cause: Exception, began: float) -> bool:
        """Do with one connection less for a while. Returns whether it can."""
        if self.width <= BASE_CONNECTIONS:
            return False
        if (now := monotonic()) >= self._narrow_until:
            reason = str(cause)  # a kept record must not hold the error's frames
            log.info("tcp reads on fewer than %d connections for a while: %s", self.width, reason)
        self.width -= 1
        until = now + (SLOW_RETRY_SECONDS if now - began > _SLOW_SECONDS else RETRY_SECONDS)
        self._narrow_until = max(self._narrow_until, until)
        return True

    def _close(self, connection: DataConnection) -> None:
        if (expiry := self._idle_extra.pop(connection, None)) is not None:
            expiry.cancel()
        if connection in self._extra:
            self._extra.remove(connection)
            self._budget.give()
        self._base.discard(connection)
        connection.close()

    def _close_idle(self) -> None:
        while self._idle_base or self._idle_extra:
            self._close(self._take_idle())
