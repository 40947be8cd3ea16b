"""The HTTP port that Prometheus scrapes.

prometheus_client's own server would read the worker from other threads, and give each
unauthenticated connection a thread for as long as it liked.
"""

from __future__ import annotations

import asyncio
import logging
import socket
from http import HTTPStatus
from typing import cast

from prometheus_client import CollectorRegistry, generate_latest

from tensorex.errors import FailedPreconditionError
from tensorex.forks import guard_endpoint
from tensorex.limits import GREETING_SECONDS, MAX_SCRAPE_REQUEST_BYTES, MAX_SCRAPES
from tensorex.net.addresses import Address

log = logging.getLogger("tensorex")


class MetricsPort:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.registry = registry
        self.callers: dict[asyncio.Transport, None] = {}  # oldest first
        self.is_open = True
        self._server: asyncio.Server | None = None

    async def start(self, listen: Address) -> None:
        try:
            host, port = (await listen.resolve())[0]
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            sock = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
        except OSError as error:
            cause = (error.strerror or str(error)).partition(" (while")[0]
            raise FailedPreconditionError(f"cannot serve `metrics` on {listen}: {cause}") from error
        address = Address(host, sock.getsockname()[1])
        guard_endpoint(self, *address, listening=True)
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(lambda: _Scrape(self), sock=sock)
        log.info("metrics are at http://%s/metrics", address)

    def stop(self) -> None:
        self.is_open = False
        if self._server is not None:
            self._server.close()
        for caller in list(self.callers):
            caller.abort()


class _Scrape(asyncio.Protocol):
    """One request, and its answer."""

    def __init__(self, port: MetricsPort) -> None:
        self._port, self._request = port, bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        caller = self._caller = cast(asyncio.Transport, transport)
        self._timer = asyncio.get_running_loop().call_later(GREETING_SECONDS, caller.abort)
        callers = self._port.callers
        callers[caller] = None
        # The oldest goes, so that idle connections cannot keep a scraper out.
        if len(callers) > MAX_SCRAPES or not self._port.is_open:
            oldest = next(iter(callers)) if self._port.is_open else caller
            del callers[oldest]
            oldest.abort()

    def connection_lost(self, _: Exception | None) -> None:
        self._timer.cancel()
        self._port.callers.pop(self._caller, None)

    def data_received(self, data: bytes) -> None:
        self._request += data
        if len(self._request) > MAX_SCRAPE_REQUEST_BYTES:
            self._answer(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, b"the request is too long\n")
        elif b"\r\n\r\n" not in self._request:
            return
        elif self._request.startswith((b"GET /metrics ", b"GET /metrics?")):
            self._answer(HTTPStatus.OK, generate_latest(self._port.registry))
        else:
            self._answer(HTTPStatus.NOT_FOUND, b"there is only GET /metrics\n")

    def _answer(self, status: HTTPStatus, body: bytes) -> None:
        head = (
            f"HTTP/1.1 {status.value} {status.phrase}\r\n"
            "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
            f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
        )
        self._caller.write(head.encode() + body)
        self._caller.close()
