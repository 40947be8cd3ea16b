"""pyzmq PAIR sockets with copy=False, a message per tensor. Same host: ipc://."""

import numpy as np
import zmq
from peer import HOST, Context, Peer


class Adapter(Peer):
    package = "pyzmq"
    preallocated = False

    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        self.sock: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PAIR)
        if ctx.rank == 1:
            tcp = ctx.placement == "tcp"
            self.sock.bind(f"tcp://{HOST}:*" if tcp else f"ipc://{ctx.scratch}/zmq")
            ctx.swap(self.sock.getsockopt_string(zmq.LAST_ENDPOINT))
        else:
            self.sock.connect(ctx.swap())

    def send(self) -> None:
        for tensor in self.outbox:
            self.sock.send(tensor.data, copy=False)

    def recv(self) -> None:
        self.received = [
            np.frombuffer(self.sock.recv(copy=False).buffer, np.float32) for _ in self.inbox
        ]

    def close(self) -> None:
        self.sock.close(linger=0)
