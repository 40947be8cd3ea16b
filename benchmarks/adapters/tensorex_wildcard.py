"""tensorex, embedded: every tensor from a task of its own, by a wildcard, in a step of its own.

Rank 0 hosts all the tasks. Rank 1 makes one `recv` at a time, so a `recv` whose cost grows with
the number of tasks makes a round grow with its square.
"""

import asyncio
from itertools import count

from peer import Context, Tensor

import tensorex as tx
from adapters import tensorex_workers
from adapters.tensorex_node import Step


class Adapter(tensorex_workers.Adapter):
    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        self.tasks: list[tx.Node] = []
        self.numbers = count(1)  # of the steps, which both ranks draw in the same order

    def prepare(self, outbox: list[Tensor], inbox: list[Tensor]) -> None:
        super().prepare(outbox, inbox)
        while self.ctx.rank == 0 and len(self.tasks) < len(outbox):
            self.on_loop(self.add_task())

    async def add_task(self) -> None:
        task = await self.start(f"a:{len(self.tasks)}")
        self.opened.push_async_callback(task.close)
        self.tasks.append(task)
        await task.add_peer(self.other, self.other_address)

    def steps(self) -> tuple[Step, Step]:
        send_one, recv_one = super().steps()
        recv, other, mode, numbers = self.node.recv, self.other, self.mode, self.numbers
        sends = list(zip([task.send for task in self.tasks], self.outbox, strict=False))

        async def send_each() -> None:
            await asyncio.gather(
                *[send("round", v, to=other, step=next(numbers), mode=mode) for send, v in sends]
            )

        async def recv_each() -> None:
            for out in self.inbox:
                await recv("round", src="a:*", step=next(numbers), out=out)

        return (send_each, recv_one) if self.ctx.rank == 0 else (send_one, recv_each)
