"""Whatever frames a peer or a client sends, a worker refuses them or serves them, and lives on."""

import asyncio
import logging
import socket
import struct
from contextlib import ExitStack, suppress

import numpy as np
import pytest
from google.protobuf.any_pb2 import Any as Packed
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message_factory import GetMessageClass
from hypothesis import given
from hypothesis import strategies as st

import tensorex as tx
from tensorex.memory.pool import Pool
from tensorex.memory.slabs import SharedSlab
from tensorex.protocol import messages as records
from tensorex.transports.base import pack
from tensorex.transports.shared_wire import RING_BYTES, SharedWire
from tensorex.transports.socket_wire import SocketWire
from tensorex.transports.tcp.wire import TcpWire
from tensorex.v1 import transport_pb2
from tensorex.v1 import worker_pb2 as pb
from tensorex.values.packing import take_apart
from tests import raw
from tests.fuzz.effort import SCALE, cases, seeds
from tests.harness import assert_same, noise, workers

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(60 * SCALE)]

SMALL, LARGE = np.arange(4, dtype=np.int32), noise(70_000)
KEYS = [raw.key(*ends, name) for ends in ("ac", "ca", "aa", ("a", "c:*")) for name in "xy"]
# None of these is an address, so that no case makes the worker dial.
TEXTS = ["", "c", "x", "\x1b[2J", "shm", "cma", "tcp", "grpc", "rdma", "AbortedError", *KEYS, *KEYS]
BLOBS = [
    b"",
    b"\xff",
    bytes(16),
    *(take_apart(each).descriptor.manifest for each in (SMALL, LARGE)),
]
NUMBERS = [0, 0, 1, 1, 1, 2, 3, 16, 4096, LARGE.nbytes, 2**31 - 1]
OPTIONS = list(transport_pb2.DESCRIPTOR.message_types_by_name.values())


def field_value(field, dice):
    if field.type == Field.TYPE_MESSAGE:
        if field.message_type is Packed.DESCRIPTOR:
            return pack(message(dice.choice(OPTIONS), dice))
        return message(field.message_type, dice)
    choices = {
        Field.TYPE_STRING: TEXTS,
        Field.TYPE_BYTES: BLOBS,
        Field.TYPE_BOOL: [False, True],
        Field.TYPE_DOUBLE: [0.0, 0.001, -1.0, float("nan"), float("inf"), 1e300],
        Field.TYPE_UINT64: [*NUMBERS, 2**64 - 1],
        Field.TYPE_INT64: [*NUMBERS, -1],
    }
    return dice.choice(choices.get(field.type, NUMBERS))


def message(kind, dice):
    """A well-formed message with values that are likely to mean something."""
    chosen = [dice.choice(oneof.fields) for oneof in kind.oneofs]
    fields = {}
    for field in kind.fields:
        is_map = field.message_type is not None and field.message_type.GetOptions().map_entry
        if field.containing_oneof is not None and field not in chosen:
            continue
        if not is_map and dice.random() < 0.7:
            values = [field_value(field, dice) for _ in range(dice.choice([1, 1, 2]))]
            fields[field.name] = values if field.is_repeated else values[0]
    return GetMessageClass(kind)(**fields)


def record(dice, stream):
    bodies = [pb.Message, pb.RecvTensorRequest, pb.RecvTensorResponse, pb.Nothing, pb.Send]
    kind = dice.choices(range(5), [16, 3, 4, 1, 4])[0]
    body = message(bodies[kind].DESCRIPTOR, dice)
    request, sequence = dice.choice([(dice.randrange(6), dice.randrange(9)), *stream.leases])
    for _, part in body.ListFields():
        if hasattr(part, "request_id") and hasattr(part, "sequence"):
            part.request_id, part.sequence = request, sequence
    data = bytearray(
        raw.record(
            kind,
            body.SerializeToString(),
            bytes(dice.choice([0, 16, 16, 16, 17])),
            flags=dice.choice([0, 5, 5, 5, dice.randrange(16)]),
            number=dice.choice([1, 1, 1, 2, 2, 3]),
            request=stream.request_id if kind == records.VALUE else request,
            sequence=sequence,
        )
    )
    if dice.random() < 0.05:
        data[dice.randrange(len(data))] = dice.randrange(256)
    return data[: dice.randrange(len(data))] if dice.random() < 0.02 else data


class Stream:
    def __init__(self):
        self.incoming, self.request_id, self.leases = asyncio.Queue(), 0, []
        self.read = self.incoming.get

    async def write(self, frame):
        for kind, request_id, sequence, _ in raw.split(frame):
            if kind == records.VALUE:
                self.leases += [(request_id, sequence)] * 3
            if kind == records.REQUEST:
                self.request_id = request_id


async def turns(count=6):
    for _ in range(count):
        await asyncio.sleep(0)


@pytest.fixture
async def worker():
    async with workers("a", memory="1MiB", transports=["shm", "cma", "tcp", "grpc"]) as (a,):
        await a.send("bystander", LARGE, to="a", step="apart")
        yield a
        assert_same(await a.recv("bystander", src="a", step="apart"), LARGE)
        for step in (None, *NUMBERS, -1, *TEXTS):
            await a.cleanup(step)


@cases(200)
@given(dice=seeds, name=st.sampled_from(["", "c"]))
async def test_records(worker, caplog, dice, name):
    caplog.clear()
    stream = Stream()
    serving = asyncio.create_task(worker._backend.sessions.accept(stream, "127.0.0.1"))
    stream.incoming.put_nowait(raw.hello(name))
    stream.incoming.put_nowait(raw.frame(raw.description(SMALL), raw.description(LARGE, 2)))
    await worker.cleanup(None)
    await worker.send("x", dice.choice([SMALL, LARGE]), to="c")
    stream.incoming.put_nowait(raw.frame(raw.request(KEYS[0], 9, window=dice.choice([0, 4]))))
    await turns()
    calls = [asyncio.create_task(worker.recv("x", src="c"))] if name else []
    for _ in range(12):
        await turns()
        stream.incoming.put_nowait(raw.frame(record(dice, stream)))
    await turns()
    stream.incoming.put_nowait(None)
    for call in calls:
        call.cancel()
    for outcome in await asyncio.gather(serving, *calls, return_exceptions=True):
        assert not isinstance(outcome, Exception) or isinstance(outcome, tx.TensorexError), outcome
    assert not [each for each in caplog.records if each.levelno >= logging.ERROR], caplog.text
    assert "\x1b[2J" not in caplog.text


class Sink:
    def __init__(self):
        self.frames, self.is_closed = [], False

    def on_frame(self, frame, cargo):
        self.frames.append((frame, cargo and bytes(cargo.region.view())))

    def refuse(self, error):
        assert isinstance(error, tx.InvalidArgumentError)

    def close(self):
        self.is_closed = True


def connected_pair():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return socket.create_connection(server.getsockname()), server.accept()[0]


POOL, HOLD = Pool(SharedSlab.create, 4 << 20, 4 << 20), SharedSlab.create(2 * RING_BYTES)
WIRES = {
    "plain": SocketWire,
    "shared": lambda sock: SharedWire(sock, HOLD, half=0),
    "tcp": lambda sock: TcpWire(sock, POOL),
}
numbers = st.sampled_from([0, 0, 0, 1, 3, 64, 255, 256, 2 << 20, 2**32 - 1])
headers = st.builds(struct.Struct("<4I").pack, numbers, numbers, numbers, numbers)


@pytest.mark.parametrize("kind", WIRES)
@cases(40)
@given(
    good=st.lists(st.binary(max_size=40), max_size=4),
    junk=st.lists(headers | st.binary(max_size=70), max_size=5),
    stride=st.integers(1, 200),
)
async def test_a_wires_stream(kind, good, junk, stride):
    """The frames before the junk arrive whole, however the stream is cut up."""
    data = b"".join([*(struct.pack("<4I", len(each), 0, 0, 0) + each for each in good), *junk])
    with ExitStack() as stack:
        theirs, ours = map(stack.enter_context, connected_pair())
        theirs.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        wire, sink = WIRES[kind](ours), Sink()
        stack.callback(wire.close)
        wire.start(sink)
        for start in range(0, len(data), stride):
            if not sink.is_closed:
                theirs.sendall(data[start : start + stride])
                wire.poll()
        with suppress(OSError):
            theirs.shutdown(socket.SHUT_WR)
        while not sink.is_closed:
            wire.poll()
    assert sink.frames[: len(good)] == [(each, None) for each in good]
