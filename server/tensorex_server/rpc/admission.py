"""Checks the token of a gRPC call, before anything of its request is read."""

from __future__ import annotations

import hmac
from typing import Any, NoReturn, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from tensorex.errors import TensorexError
from tensorex.net.tokens import authorization
from tensorex_server.rpc.sessions import Sessions

Context = grpc.aio.ServicerContext[Any, Any]
Request = TypeVar("Request", bound=Message)


class Admission:
    def __init__(self, sessions: Sessions) -> None:
        self.sessions, self._token = sessions, sessions.exchange.endpoint.token

    def fault_in_token(self, context: Context) -> str | None:
        if self._token is None:
            return None
        name, expected = authorization(self._token)
        given = next((v for key, v in context.invocation_metadata() or () if key == name), "")
        if hmac.compare_digest(str(given).encode(), expected.encode()):
            return None
        return "wrong" if given else "missing"

    async def authenticate(self, context: Context) -> None:
        if fault := self.fault_in_token(context):
            await context.abort(
                grpc.StatusCode.UNAUTHENTICATED,
                f"the token is {fault}: both ends need the same `token`",
            )

    async def read(
        self,
        context: Context,
        kind: type[Request],
        malformed: grpc.StatusCode = grpc.StatusCode.INVALID_ARGUMENT,
    ) -> Request:
        try:
            return kind.FromString(await self.sessions.first_message(context))
        except DecodeError:
            await context.abort(malformed, "the request is malformed")
        except TensorexError as error:
            await abort_with(context, error)


async def abort_with(context: Context, error: TensorexError) -> NoReturn:
    await context.abort(error.code, str(error)[:1000])
