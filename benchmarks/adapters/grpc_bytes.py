"""grpcio (threaded API): one long-lived bidirectional stream, a protobuf bytes field per tensor.

Same host: a Unix socket.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import grpc
import numpy as np
from google.protobuf.wrappers_pb2 import BytesValue
from peer import HOST, Context, ServedPeer, Tensor

OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
]


def encode(tensor: Tensor) -> bytes:
    message: bytes = BytesValue(value=tensor.tobytes()).SerializeToString()
    return message


def decode(message: bytes) -> Tensor:
    return np.frombuffer(BytesValue.FromString(message).value, np.float32)


class Adapter(ServedPeer):
    package = "grpcio"

    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        tcp = ctx.placement == "tcp"
        unix = f"unix:{ctx.scratch}/grpc"
        if ctx.rank == 1:
            method = grpc.stream_stream_rpc_method_handler(self.serve, decode, encode)
            service = grpc.method_handlers_generic_handler("Bench", {"Exchange": method})
            self.server = grpc.server(ThreadPoolExecutor(1), [service], options=OPTIONS)
            port = self.server.add_insecure_port(f"{HOST}:0" if tcp else unix)
            self.server.start()
            ctx.swap(f"ipv4:{HOST}:{port}" if tcp else unix)
        else:
            self.channel = grpc.insecure_channel(ctx.swap(), OPTIONS)
            self.queue: SimpleQueue[list[Tensor] | None] = SimpleQueue()
            call = self.channel.stream_stream("/Bench/Exchange", encode, decode)
            self.replies = call(t for tensors in iter(self.queue.get, None) for t in tensors)

    def serve(self, tensors: Iterator[Tensor], context: grpc.ServicerContext) -> Iterator[Tensor]:
        arrived = []
        for tensor in tensors:
            arrived.append(tensor)
            if len(arrived) == len(self.inbox):
                self.received, arrived = arrived, []
                yield self.outbox[0]

    def request(self) -> None:
        self.queue.put(self.outbox)
        self.received = [next(self.replies)]

    def close(self) -> None:
        if self.ctx.rank == 0:
            self.queue.put(None)
            next(self.replies, None)
            self.channel.close()
        self.ctx.swap()
        if self.ctx.rank == 1:
            self.server.stop(None).wait()
