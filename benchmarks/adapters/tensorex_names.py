"""tensorex, embedded: every tensor under a name of its own, all in flight together."""

import asyncio
from collections.abc import Sequence

from peer import Tensor

from adapters import tensorex_workers
from adapters.tensorex_node import Step


def named(tensors: Sequence[Tensor | None]) -> list[tuple[str, Tensor | None]]:
    return [(f"tensor{index}", tensor) for index, tensor in enumerate(tensors)]


class Adapter(tensorex_workers.Adapter):
    def steps(self) -> tuple[Step, Step]:
        send, recv, other, mode = self.node.send, self.node.recv, self.other, self.mode
        values = named(self.outbox)
        outs = named(self.inbox if self.preallocated else [None] * len(self.inbox))
        return (
            lambda: asyncio.gather(*[send(name, v, to=other, mode=mode) for name, v in values]),
            lambda: asyncio.gather(*[recv(name, src=other, out=out) for name, out in outs]),
        )
