"""gRPC as tensorex uses it: the options, and opening the stream to a worker."""

from __future__ import annotations

import asyncio
import errno
import os
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from tensorex.concurrency import resolve
from tensorex.errors import ProtocolError, UnauthenticatedError, UnavailableError
from tensorex.forks import guard_endpoint, guard_socket
from tensorex.limits import GREETING_SECONDS, MAX_FRAME_BYTES
from tensorex.net.addresses import Address
from tensorex.net.endpoint import Endpoint, check_protocol
from tensorex.net.session import Session, raise_if_error
from tensorex.net.tokens import authorization
from tensorex.threads import start_thread
from tensorex.tls import Tls
from tensorex.transports.open_files import check_free_files
from tensorex.transports.tcp.sockets import family_of
from tensorex.v1 import worker_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["Worker"].full_name
GREETING_ATTEMPTS = 5
CONNECT_SECONDS = 5
GRPC_FILES = 8

# gRPC's own threads answer pings, so these tell a frozen peer (seen within 7 s) from one whose
# event loop is busy. Heartbeats written in Python cannot. Each option is needed for that.
_KEEPALIVE = [
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
]
_MESSAGES = [("grpc.max_receive_message_length", MAX_FRAME_BYTES)]
SERVER_OPTIONS = [
    *_KEEPALIVE,
    *_MESSAGES,
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.so_reuseport", 0),  # else two workers would silently share a port
    ("grpc.server_handshake_timeout_ms", int(1000 * GREETING_SECONDS)),
]
CHANNEL_OPTIONS = [
    *_KEEPALIVE,
    *_MESSAGES,
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    # Each attempt has a channel of its own, which must not inherit another's back-off.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.min_reconnect_backoff_ms", 1000 * CONNECT_SECONDS),  # in fact the time to connect
    ("grpc.max_reconnect_backoff_ms", 1000 * CONNECT_SECONDS),
]
_TLS_FAILURES = {
    "CERTIFICATE_VERIFY_FAILED": "its certificate is not valid, or not signed by `tls_ca`",
    "Verification Check failed": "its certificate bears another name: see `tls_name`",
    "WRONG_VERSION_NUMBER": "it does not use TLS",
}


def check_grpc_can_start() -> None:
    """If gRPC fails to start, it crashes the process at its next use."""
    check_free_files(GRPC_FILES)
    start_thread(int, "tensorex-trial").join()


def open_channel(address: Address, tls: Tls | None, name: str) -> grpc.aio.Channel:
    if tls is None:
        channel = grpc.aio.insecure_channel(str(address), CHANNEL_OPTIONS)
    else:
        options = [*CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", name)]
        channel = grpc.aio.secure_channel(str(address), tls.grpc_calling, options)
    guard_endpoint(channel, *address, listening=False)
    return channel


async def check_listens(address: Address) -> None:
    """Call this before dialling again, since gRPC leaks a little at each dial that fails."""
    loop = asyncio.get_running_loop()
    # Not `sock_connect`: it starts libuv's threads, and a forked child then crashes at exit.
    with guard_socket(socket.socket(family_of(address.host))) as sock:
        sock.setblocking(False)
        if (code := sock.connect_ex(address)) == errno.EINPROGRESS:
            ended: asyncio.Future[int] = loop.create_future()
            timer = loop.call_later(CONNECT_SECONDS, resolve, ended, errno.ETIMEDOUT)
            loop.add_writer(sock.fileno(), resolve, ended, 0)
            try:
                code = await ended or sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            finally:
                timer.cancel()
                loop.remove_writer(sock.fileno())
    if code:
        raise UnavailableError(f"cannot connect to {address}: {os.strerror(code)}")


@asynccontextmanager
async def open_session(
    address: Address, endpoint: Endpoint, expects: str, host: str, is_retry: bool = False
) -> AsyncIterator[Session]:
    """Call a worker at an IP address, which is that of `host`, and exchange hellos."""
    name = (endpoint.tls and endpoint.tls.name) or host
    if endpoint.name:  # a worker's server keeps gRPC running
        check_free_files(GRPC_FILES)  # if it finds none, it logs a traceback
    else:
        check_grpc_can_start()
    if is_retry:
        await check_listens(address)
    async with open_channel(address, endpoint.tls, name) as channel:
        for attempt in range(1, GREETING_ATTEMPTS + 1):
            async with _exchange_on(channel, endpoint) as call:
                greeted = time.monotonic()  # as late as can be, since a restart is dated by it
                try:
                    hello = await _greet(call, endpoint, expects)
                except UnavailableError:
                    # If a write meets a refusal, gRPC puts INTERNAL in place of the reason.
                    if (
                        attempt < GREETING_ATTEMPTS
                        and await call.code() == grpc.StatusCode.INTERNAL
                    ):
                        continue
                    raise
                yield Session(call, hello, greeted, address.host, name)
                return


@asynccontextmanager
async def _exchange_on(
    channel: grpc.aio.Channel, endpoint: Endpoint
) -> AsyncIterator[grpc.aio.StreamStreamCall[bytes, bytes]]:
    exchange: grpc.aio.StreamStreamMultiCallable[bytes, bytes]
    exchange = channel.stream_stream(f"/{SERVICE}/Exchange")
    others = asyncio.all_tasks()
    call = exchange(metadata=[authorization(endpoint.token)] if endpoint.token else [])
    try:
        try:
            await asyncio.sleep(0)  # in which gRPC starts its own tasks
        finally:
            endpoint.stragglers.update(filter(_is_grpcs, asyncio.all_tasks() - others))
        with suppress(Exception):  # the greeting says why
            await call.wait_for_connection()
        yield call
    finally:
        call.cancel()


def _is_grpcs(task: asyncio.Task[Any]) -> bool:
    return getattr(task.get_coro(), "__qualname__", "").startswith("_AioCall.")


async def _greet(
    call: grpc.aio.StreamStreamCall[bytes, bytes], endpoint: Endpoint, expects: str
) -> pb.Hello:
    first: object = None
    with suppress(Exception):  # gRPC has several for a call that has ended; its status says why
        hello = endpoint.hello(expects)
        await call.write(pb.Frame(greeting={"hello": hello}).SerializeToString())
        first = await call.read()
    if isinstance(first, bytes):
        return hello_in(first)
    if await call.code() == grpc.StatusCode.UNAUTHENTICATED:
        raise UnauthenticatedError(await call.details())
    cause = (await call.details()).rpartition("last error: ")[2]
    cause = cause.partition("\n\0")[0]  # gRPC may append the raw bytes of an address
    for sign, meaning in _TLS_FAILURES.items():
        if sign in cause:
            raise UnauthenticatedError(f"{meaning} ({cause})")
    if cause.endswith("Socket closed"):  # which is all that gRPC tells those whom its TLS refuses
        cause += " (if it uses TLS, this end needs a certificate that it trusts)"
    raise UnavailableError(cause)


def hello_in(frame: bytes) -> pb.Hello:
    """Raises the other end's refusal, or ours."""
    try:
        greeting = raise_if_error(pb.Frame.FromString(frame).greeting)
    except DecodeError:
        raise ProtocolError("the first frame is malformed") from None
    if not check_protocol(greeting.hello).incarnation:
        raise ProtocolError("the first frame is no hello")
    return greeting.hello
