"""A real `tf.distribute.Server`, and calls to it."""

import asyncio

import grpc
import tensorflow as tf

from tensorex.v1.tensorflow_pb2 import GetStatusResponse
from tests.harness import patience

WORKER = "/job:worker/replica:0/task:0/device:CPU:0"
EXT = "/job:ext/replica:0/task:0/device:CPU:0"


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


def message(fields):
    """By field number, since TensorFlow's package has no classes for its workers' messages."""
    return b"".join(
        varint(number << 3) + varint(value)
        if isinstance(value, int)
        else varint(number << 3 | 2) + varint(len(value)) + value
        for number, value in fields.items()
    )


def signed(incarnation):
    """As an op's attribute takes it."""
    return incarnation - 2**64 * (incarnation >= 2**63)


def recv_op(name, dtype, incarnation=0):
    return tf.raw_ops.Recv(
        tensor_type=dtype,
        tensor_name=name,
        send_device=EXT,
        send_device_incarnation=signed(incarnation),
        recv_device=WORKER,
    )


class Service:
    """Whatever answers as tensorflow.WorkerService."""

    def __init__(self, channel):
        self._channel = channel

    async def call(self, method, request):
        stub = self._channel.unary_unary(f"/tensorflow.WorkerService/{method}")
        return await stub(request, timeout=patience())

    async def status_of(self, method, request):
        try:
            await self.call(method, request)
        except grpc.aio.AioRpcError as error:
            return error.code().name
        return "OK"

    async def device(self):
        return GetStatusResponse.FromString(await self.call("GetStatus", b"")).device_attributes[0]


class Server(Service):
    def __init__(self, address, channel):
        super().__init__(channel)
        self.address = address

    async def start(self, ext_address):
        cluster = {"worker": [self.address], "ext": [ext_address]}
        self._server = tf.distribute.Server(cluster, job_name="worker", task_index=0)
        self.incarnation = (await self.device()).incarnation
        return self

    def send_op(self, name, tensor):
        return tf.raw_ops.Send(
            tensor=tensor,
            tensor_name=name,
            send_device=WORKER,
            send_device_incarnation=signed(self.incarnation),
            recv_device=EXT,
        )

    async def run_step(self, step, build):
        """Run a graph as TensorFlow's master does, which lets a test choose the step."""
        # The server keeps an op's kernel under its name, across graphs.
        with tf.Graph().as_default() as graph, tf.device(WORKER), tf.name_scope(f"step{step}"):
            build()
        definition = graph.as_graph_def()
        for node in definition.node:
            if node.op in ("Send", "Recv"):
                node.op = f"_{node.op}"  # only these pass dead tensors on
        # The reply is the graph's handle, in field 1 as RunGraph wants it.
        handle = await self.call("RegisterGraph", message({2: definition.SerializeToString()}))
        await self.call("RunGraph", handle + message({2: step}))

    async def send(self, step, **values):
        await self.run_step(
            step, lambda: [self.send_op(name, tf.constant(each)) for name, each in values.items()]
        )

    async def run_session(self, build):
        """Run a graph as a user does. TensorFlow draws the step."""

        def run():
            with tf.Graph().as_default(), tf.device(WORKER):
                fetches = build()
                with tf.compat.v1.Session(self._server.target) as session:
                    return session.run(fetches)

        return await asyncio.to_thread(run)
