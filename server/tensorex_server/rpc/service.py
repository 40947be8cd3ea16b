"""The gRPC server: its port and its methods."""

from __future__ import annotations

import asyncio
import logging
import resource
import socket
from collections.abc import Awaitable, Callable
from ipaddress import ip_address
from typing import Any, cast
from urllib.parse import unquote

import grpc
from google.protobuf.message import DecodeError, Message

from tensorex.errors import FailedPreconditionError, TensorexError
from tensorex.forks import guard_endpoint
from tensorex.limits import MAX_CONNECTIONS
from tensorex.net.addresses import Address
from tensorex.net.dialing import SERVER_OPTIONS, SERVICE, check_grpc_can_start
from tensorex.net.endpoint import Endpoint
from tensorex_server.rpc.admission import Admission, Context, abort_with
from tensorex_server.rpc.sessions import Sessions
from tensorex_server.rpc.tensorflow_handlers import TensorFlowHandlers
from tensorex_server.rpc.unary import UnaryHandlers
from tensorex_server.tensorflow import SERVICE as TENSORFLOW_SERVICE

log = logging.getLogger("tensorex")
STOP_SECONDS = 0.2  # with no grace at all, gRPC logs an error in every connected process


async def listening_address(listen: Address) -> Address:
    """Resolve the address and try it, since gRPC would not say why it cannot bind."""
    try:
        address = (await listen.resolve())[0]
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        with socket.socket(family) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind(address)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", error)
        raise FailedPreconditionError(f"cannot listen on {listen}: {cause}") from error
    if address.host != listen.host != "localhost" and ip_address(address.host).is_loopback:
        log.warning("%s is %s here, which no other host can reach", listen.host, address.host)
    return address


class StragglerInterceptor(grpc.aio.ServerInterceptor):
    """Has the endpoint wait for each call's task, which stopping the server does not do."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._stragglers = endpoint.stragglers

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        self._stragglers.add(cast(asyncio.Task[Any], asyncio.current_task()))
        return await continuation(handler_call_details)


class Service:
    def __init__(self, sessions: Sessions, address: Address, tensorflow: bool) -> None:
        check_grpc_can_start()
        endpoint = sessions.exchange.endpoint
        self._sessions, self._admission = sessions, Admission(sessions)
        methods = self._methods_of(UnaryHandlers(sessions.exchange))
        methods["Exchange"] = grpc.stream_stream_rpc_method_handler(self._exchange)
        handlers = [grpc.method_handlers_generic_handler(SERVICE, methods), *self._standard()]
        if tensorflow:
            methods = self._methods_of(TensorFlowHandlers(sessions.exchange))
            handlers.append(grpc.method_handlers_generic_handler(TENSORFLOW_SERVICE, methods))
        # So that callers with no token cannot take the descriptors that established sessions need.
        connections = min(MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        options = [*SERVER_OPTIONS, ("grpc.max_allowed_incoming_connections", connections)]
        self._server = grpc.aio.server(
            handlers=handlers, interceptors=[StragglerInterceptor(endpoint)], options=options
        )
        try:
            if endpoint.tls is None:
                self.port = self._server.add_insecure_port(str(address))
            else:
                self.port = self._server.add_secure_port(str(address), endpoint.tls.grpc_answering)
        except RuntimeError as error:
            raise FailedPreconditionError(f"cannot listen on {address}: port in use") from error
        guard_endpoint(self, address.host, self.port, listening=True)

    def _standard(self) -> list[grpc.GenericRpcHandler]:
        try:
            from tensorex_server.rpc.standard import Health, reflection_handler
        except ModuleNotFoundError as error:  # a checkout that was not installed
            log.info("serving without gRPC's health and reflection: %s", error)
            return []
        return [Health(self._admission).handler, reflection_handler(self._admission)]

    async def start(self) -> None:
        await self._server.start()

    async def stop(self) -> None:
        await self._server.stop(STOP_SECONDS)

    async def _exchange(self, _: object, context: Context) -> None:
        await self._admission.authenticate(context)
        await context.send_initial_metadata(())
        caller_ip = unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")
        try:
            await self._sessions.accept(context, caller_ip)
        except TensorexError as error:
            await abort_with(context, error)

    def _methods_of(self, handlers: UnaryHandlers) -> dict[str, Any]:
        return {
            name: self._unary(*each, handlers.malformed)
            for name, each in handlers.methods().items()
        }

    def _unary(
        self,
        method: Callable[[Any], Awaitable[Message]],
        kind: type[Message],
        malformed: grpc.StatusCode,
    ) -> Any:
        """Served as a stream of one, since gRPC would read a request before its token is seen."""

        async def handle(_: object, context: Context) -> bytes:
            await self._admission.authenticate(context)
            request = await self._admission.read(context, kind, malformed)
            try:
                return (await method(request)).SerializeToString()
            except DecodeError:
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the request is malformed")
            except TensorexError as error:
                await abort_with(context, error)

        return grpc.stream_unary_rpc_method_handler(handle)
