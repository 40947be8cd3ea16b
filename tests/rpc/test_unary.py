"""Unary RecvTensor, called as another language would."""

import asyncio
import struct

import grpc
import numpy as np
import pytest

import tensorex as tx
from tensorex.transports.base import pack, unpack
from tensorex.v1 import worker_pb2 as pb
from tensorex.v1.transport_pb2 import GrpcOptions, TcpDial, TcpOptions
from tensorex_server.rpc import unary
from tests.harness import noise, until_stat, workers

pytestmark = pytest.mark.anyio
KEY = "/job:a/replica:0/task:0/device:CPU:0;{:016x};/job:ext/replica:0/task:0/device:CPU:0;x;0:0"


class Caller:
    def __init__(self, worker, channel):
        self.worker, self._channel = worker, channel

    async def raw(self, method, request, token="secret"):
        call = self._channel.unary_unary(f"/tensorex.v1.Worker/{method}")
        return await call(request, metadata=[("authorization", f"Bearer {token}")])

    async def recv(self, request_id, **fields):
        fields = {"step_id": 7, "rendezvous_key": KEY.format(self.worker.incarnation)} | fields
        request = pb.RecvTensorRequest(request_id=request_id, **fields).SerializeToString()
        return pb.RecvTensorResponse.FromString(await self.raw("RecvTensor", request))

    async def finish(self, request_id):
        request = pb.MarkRecvFinishedRequest(request_id=request_id)
        await self.raw("MarkRecvFinished", request.SerializeToString())

    async def offer(self, value, **options):
        await self.worker.send("x", value, to="ext", step=7, **options)


@pytest.fixture
async def caller():
    async with (
        workers("a", token="secret") as (a,),
        grpc.aio.insecure_channel(a.address) as channel,
    ):
        yield Caller(a, channel)


async def status_of(call):
    with pytest.raises(grpc.aio.AioRpcError) as failure:
        await call
    return failure.value.code()


async def test_the_wire_has_tensorflows_field_numbers(caller):
    await caller.offer(np.array([1, 2], np.int32))
    key = KEY.format(caller.worker.incarnation).encode()
    reply = await caller.raw("RecvTensor", b"\x08\x07\x12" + bytes([len(key)]) + key + b"\x38\x05")
    tensor = bytes.fromhex("0803 1204 12020802 2208 01000000 02000000")
    assert reply.startswith(b"\x0a" + bytes([len(tensor)]) + tensor + b"\x18")
    assert pb.RecvTensorResponse.FromString(reply).require_ack
    await caller.raw("MarkRecvFinished", b"\x08\x05")


async def test_strings_scalars_dead_tensors_and_trees(caller):
    for value in (np.array([b"ab", b"", b"\xff\0c"]), np.float32(1), tx.DEAD, [noise(3)] * 2):
        await caller.offer(value)
    strings, scalar, dead, tree = [await caller.recv(0) for _ in range(4)]
    assert strings.tensor.dtype == 7
    assert strings.tensor.tensor_content == bytes.fromhex("02 00 03 61 62 ff 00 63")
    assert not scalar.tensor.HasField("tensor_shape") and not scalar.require_ack
    assert (dead.is_dead, dead.tensor.dtype, dead.tensor.tensor_shape.dim[0].size) == (True, 1, 0)
    assert unpack(tree.transport_options, GrpcOptions).content == noise(3).tobytes()


async def test_a_retry_is_replayed_until_it_is_acknowledged(caller):
    early = [asyncio.create_task(caller.recv(-1)) for _ in range(2)]
    await until_stat(caller.worker, "waiters", 1)
    await caller.offer(np.int8(1))
    await caller.offer(np.int8(2))
    replies = [*await asyncio.gather(*early), await caller.recv(-1)]
    assert [reply.tensor.tensor_content for reply in replies] == [b"\1"] * 3
    await caller.finish(-1)
    await caller.finish(-1)
    assert await status_of(caller.recv(-1)) == grpc.StatusCode.ABORTED
    assert (await caller.recv(0)).tensor.tensor_content == b"\2"


async def test_a_lease_that_is_never_acknowledged_lapses(caller, monkeypatch):
    monkeypatch.setattr(unary, "LEASE_SECONDS", 0.05)
    await caller.offer(np.int8(1))
    await caller.recv(1)
    assert (await caller.recv(0)).tensor.tensor_content == b"\1"
    assert await status_of(caller.finish(1)) == grpc.StatusCode.ABORTED


async def test_a_cancelled_call_takes_nothing(caller):
    waiting = asyncio.create_task(caller.recv(1))
    await until_stat(caller.worker, "waiters", 1)
    waiting.cancel()
    await until_stat(caller.worker, "waiters", 0)
    await caller.offer(np.int8(1))
    assert (await caller.recv(0)).tensor.tensor_content == b"\1"


async def test_transport_options_lead_to_the_data_port(caller):
    sent, secret = noise(), noise(16).tobytes()
    await caller.offer(sent)
    reply = await caller.recv(1, dma_ok=True, transport_options=pack(TcpDial(secret=secret)))
    assert not reply.tensor.tensor_content
    port, offer = unpack(reply.transport_answer, TcpDial).port, reply.transport_options
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(secret + struct.pack("<3Q", unpack(offer, TcpOptions).ticket, 0, sent.nbytes))
    assert await reader.readexactly(sent.nbytes) == sent.tobytes()
    writer.close()
    await caller.finish(1)


async def test_bad_requests_have_their_statuses(caller):
    status = grpc.StatusCode
    foreign = KEY.format(0).replace("job:a", "job:z")
    assert await status_of(caller.recv(1, rendezvous_key="x")) == status.INVALID_ARGUMENT
    assert await status_of(caller.recv(1, rendezvous_key=foreign)) == status.INVALID_ARGUMENT
    assert await status_of(caller.recv(1, rendezvous_key=KEY.format(1))) == status.ABORTED
    assert await status_of(caller.raw("RecvTensor", b"\xff")) == status.INVALID_ARGUMENT
    assert await status_of(caller.raw("RecvTensor", b"", "guess")) == status.UNAUTHENTICATED
