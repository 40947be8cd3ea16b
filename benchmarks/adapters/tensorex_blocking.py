"""tensorex, by `tx.blocking`: a tuple of two torch tensors on a channel, with no `out`."""

import secrets
from collections.abc import Sequence
from contextlib import ExitStack

from peer import Context, Peer, Tensor

import tensorex as tx
from adapters.tensorex_tuple import as_arrays, as_tuple


class Adapter(Peer):
    package = "tensorex"
    preallocated = False

    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        self.opened = ExitStack()
        enter, other = self.opened.enter_context, f"rank:{1 - ctx.rank}"
        node = enter(tx.blocking.Worker(f"rank:{ctx.rank}", token=ctx.agree(secrets.token_hex())))
        address = ctx.swap(node.address)
        if ctx.rank == 0:
            node.add_peer(other, address)
        self.receiver = enter(node.receiver("round", src=other))
        self.sender = enter(node.sender("round", to=other))

    def prepare(self, outbox: list[Tensor], inbox: list[Tensor]) -> None:
        super().prepare(outbox, inbox)
        self.value = as_tuple(outbox)

    def send(self) -> None:
        self.sender.send(self.value)

    def recv(self) -> None:
        self.result = self.receiver.recv()

    def collect(self) -> Sequence[Tensor]:
        return as_arrays(self.result)

    def close(self) -> None:
        self.opened.close()
