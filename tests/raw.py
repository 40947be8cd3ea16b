"""Speaks the protocol by hand, as a program in another language would, or a broken one."""

import asyncio
import secrets
from contextlib import asynccontextmanager

import grpc

from tensorex.net.dialing import SERVICE
from tensorex.net.tokens import authorization, find_token
from tensorex.protocol import messages as records
from tensorex.protocol.messages import HEADER_BYTES, message_record, pack_header, unpack_header
from tensorex.v1 import worker_pb2 as pb
from tensorex.values.packing import take_apart
from tests.harness import free_address

WIRE_HEADER_BYTES = 16


def key(src, dst, name="x"):
    return f"{src};{0:016x};{dst};{name};0:0"


def hello(name="", **fields):
    said = {"name": name, "incarnation": secrets.randbits(63) + 1, "address": free_address()}
    return pb.Frame(greeting={"hello": said | fields}).SerializeToString()


def frame(*parts):
    return pb.Frame(records=b"".join(parts)).SerializeToString()


def record(kind, body=b"", content=b"", *, flags=0, number=0, request=0, sequence=0):
    return (
        pack_header(kind, flags, number, len(body), len(content), request, sequence)
        + body
        + content
    )


def description(value, number=1, **fields):
    descriptor = take_apart(value).descriptor
    said = {"number": number, "manifest": descriptor.manifest, "sizes": descriptor.sizes}
    return message_record(description=said | fields)


def send(content, keys, *, number=1, request=1, **fields):
    body, flags = (
        pb.Send(keys=keys, **fields).SerializeToString(),
        records.INLINE | records.CLAIMED,
    )
    return record(
        records.SEND, body, content, flags=flags, number=number, request=request, sequence=request
    )


def value(content, request, sequence=1 << 40, number=1):
    flags = records.INLINE | records.CLAIMED
    return record(
        records.VALUE, b"", content, flags=flags, number=number, request=request, sequence=sequence
    )


def request(text, request_id=1, **fields):
    body = pb.RecvTensorRequest(rendezvous_key=text, step={}, **fields).SerializeToString()
    return record(records.REQUEST, body, request=request_id)


def split(data):
    """The kind, request id, sequence number and body of each record of a frame."""
    data, at = pb.Frame.FromString(data).records, 0
    while at < len(data):
        kind, _, _, size, extra, request_id, sequence = unpack_header(data, at)
        yield kind, request_id, sequence, data[at + HEADER_BYTES : at + HEADER_BYTES + size]
        at += HEADER_BYTES + size + extra


def messages_on_wire(data):
    """The control messages in one write to a socket wire."""
    size = int.from_bytes(data[:4], "little")
    for kind, _, _, body in split(frame(data[WIRE_HEADER_BYTES : WIRE_HEADER_BYTES + size])):
        if kind == records.MESSAGE:
            yield pb.Message.FromString(body)


class Caller:
    def __init__(self, call):
        self.call, self.write = call, call.write

    async def records(self):
        while isinstance(data := await self.call.read(), bytes):
            for each in split(data):
                yield each

    async def reply(self):
        async for kind, _, _, body in self.records():
            if kind == records.MESSAGE and (message := pb.Message.FromString(body)).is_reply:
                return message

    async def request_id(self):
        async for kind, request_id, _, _ in self.records():
            if kind == records.REQUEST:
                return request_id

    async def refusal(self):
        """The status that ends the stream."""
        try:
            async for _ in self.records():
                pass
        except grpc.aio.AioRpcError as error:
            return error.code().name, error.details()


@asynccontextmanager
async def calling(worker, first=None, method="Exchange", token=None):
    async with grpc.aio.insecure_channel(worker.address) as channel:
        metadata = [authorization(token or find_token(None))]
        call = channel.stream_stream(f"/{SERVICE}/{method}")(metadata=metadata)
        try:
            if first is not None:
                await call.write(first)
            yield Caller(call)
        finally:
            call.cancel()
            await asyncio.sleep(0)
