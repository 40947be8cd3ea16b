"""tensorex, embedded: every tensor to a worker of its own, into `out`. Rank 1 hosts them all."""

import asyncio

from peer import Context, Tensor

import tensorex as tx
from adapters import tensorex_workers
from adapters.tensorex_node import Step


class Adapter(tensorex_workers.Adapter):
    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        self.workers: list[tx.Node] = [self.node]

    def prepare(self, outbox: list[Tensor], inbox: list[Tensor]) -> None:
        super().prepare(outbox, inbox)
        while self.ctx.rank == 1 and len(self.workers) < len(inbox):
            self.on_loop(self.add_worker())

    async def add_worker(self) -> None:
        worker = await self.start(f"rank:{len(self.workers) + 1}")
        self.opened.push_async_callback(worker.close)
        self.workers.append(worker)
        await worker.add_peer(self.other, self.other_address)

    def steps(self) -> tuple[Step, Step]:
        send_one, recv_one = super().steps()
        send, other, mode = self.node.send, self.other, self.mode
        values = [(f"rank:{index + 1}", tensor) for index, tensor in enumerate(self.outbox)]
        outs = list(zip(self.workers, self.inbox, strict=False))

        async def send_each() -> None:
            await asyncio.gather(*[send("round", v, to=to, mode=mode) for to, v in values])

        async def recv_each() -> None:
            await asyncio.gather(*[node.recv("round", src=other, out=out) for node, out in outs])

        return (send_each, recv_one) if self.ctx.rank == 0 else (send_one, recv_each)
