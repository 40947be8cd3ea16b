"""gRPC as tensorex uses it: the options, and opening the stream to a worker."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import grpc

from tensorex.errors import UnauthenticatedError, UnavailableError
from tensorex.forks import guard_endpoint
from tensorex.quantities import MIB
from tensorex.v1 import worker_pb2 as pb
from tensorex_client.addresses import Address
from tensorex_client.endpoint import Endpoint
from tensorex_client.session import Session, raise_if_error
from tensorex_client.tokens import authorization

SERVICE = pb.DESCRIPTOR.services_by_name["Worker"].full_name

# gRPC's own threads answer pings, so these tell a frozen peer (seen within 7 s) from one whose
# event loop is busy. Heartbeats written in Python cannot. Each option is needed for that.
_KEEPALIVE = [
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
]
_MESSAGES = [("grpc.max_receive_message_length", 256 * MIB)]
SERVER_OPTIONS = [
    *_KEEPALIVE,
    *_MESSAGES,
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.so_reuseport", 0),  # else two workers would silently share a port
]
CHANNEL_OPTIONS = [
    *_KEEPALIVE,
    *_MESSAGES,
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    # Each attempt has a channel of its own, which must not inherit another's back-off.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.min_reconnect_backoff_ms", 5000),  # in fact the time allowed for connecting
    ("grpc.max_reconnect_backoff_ms", 5000),
]


@asynccontextmanager
async def open_session(
    address: Address, endpoint: Endpoint, expects: str
) -> AsyncIterator[Session]:
    """Call a worker at an IP address and exchange hellos."""
    async with grpc.aio.insecure_channel(str(address), CHANNEL_OPTIONS) as channel:
        guard_endpoint(channel, *address, listening=False)
        exchange: grpc.aio.StreamStreamMultiCallable[bytes, bytes]
        exchange = channel.stream_stream(f"/{SERVICE}/Exchange")
        others = asyncio.all_tasks()
        call = exchange(metadata=[authorization(endpoint.token)] if endpoint.token else [])
        try:
            await asyncio.sleep(0)
            endpoint.stragglers.update(filter(_is_grpcs, asyncio.all_tasks() - others))
            greeted = time.monotonic()
            yield Session(call, await _greet(call, endpoint, expects), address.host, greeted)
        finally:
            call.cancel()


def _is_grpcs(task: asyncio.Task[Any]) -> bool:
    return getattr(task.get_coro(), "__qualname__", "").startswith("_AioCall.")


async def _greet(
    call: grpc.aio.StreamStreamCall[bytes, bytes], endpoint: Endpoint, expects: str
) -> pb.Hello:
    first: object = None
    with suppress(Exception):  # gRPC has several for a call that has ended; its status says why
        await call.wait_for_connection()
        hello = endpoint.hello(expects)
        await call.write(pb.Frame(greeting={"hello": hello}).SerializeToString())
        first = await call.read()
    if isinstance(first, bytes):
        return raise_if_error(pb.Frame.FromString(first).greeting).hello
    if await call.code() == grpc.StatusCode.UNAUTHENTICATED:
        raise UnauthenticatedError(await call.details())
    raise UnavailableError((await call.details()).rpartition("last error: ")[2])
