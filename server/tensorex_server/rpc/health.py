"""gRPC's standard health service, which needs no token.

gRPC has one limit on a message's size for a whole server, and here it is large. So a tokenless
request is never read: whatever service it names, the answer is the worker's own state.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import DESCRIPTOR, HealthCheckRequest, HealthCheckResponse

from tensorex.limits import MAX_HEALTH_WATCHES
from tensorex.net.dialing import SERVICE

Context = grpc.aio.ServicerContext[Any, Any]
HEALTH = DESCRIPTOR.services_by_name["Health"]


class Health:
    def __init__(
        self,
        closing: asyncio.Event,
        is_trusted: Callable[[Context], bool],
        read: Callable[[Context, type[HealthCheckRequest]], Awaitable[HealthCheckRequest]],
    ) -> None:
        self._closing, self._is_trusted, self._read = closing, is_trusted, read
        self._watches = 0
        serialize = HealthCheckResponse.SerializeToString
        methods: dict[str, Any] = {
            "Check": grpc.stream_unary_rpc_method_handler(self._check, None, serialize),
            "Watch": grpc.stream_stream_rpc_method_handler(self._watch, None, serialize),
        }
        self.handler = grpc.method_handlers_generic_handler(HEALTH.full_name, methods)

    async def _names_another_service(self, context: Context) -> bool:
        if not self._is_trusted(context):
            return False
        return (await self._read(context, HealthCheckRequest)).service not in ("", SERVICE)

    def _state(self) -> HealthCheckResponse:
        return HealthCheckResponse(status="NOT_SERVING" if self._closing.is_set() else "SERVING")

    async def _check(self, _: object, context: Context) -> HealthCheckResponse:
        if await self._names_another_service(context):
            await context.abort(grpc.StatusCode.NOT_FOUND, f"the only service here is {SERVICE}")
        return self._state()

    async def _watch(self, _: object, context: Context) -> None:
        """It ends with the news of closing, which is final, so that nothing waits for it."""
        if self._watches >= MAX_HEALTH_WATCHES and not self._is_trusted(context):
            await context.abort(
                grpc.StatusCode.RESOURCE_EXHAUSTED, f"{MAX_HEALTH_WATCHES} watches are already open"
            )
        self._watches += 1
        try:
            if await self._names_another_service(context):
                await context.write(HealthCheckResponse(status="SERVICE_UNKNOWN"))
                await self._closing.wait()
                return
            if not self._closing.is_set():
                await context.write(self._state())
                await self._closing.wait()
            await context.write(self._state())
        finally:
            self._watches -= 1
