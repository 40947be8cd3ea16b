"""tensorex, embedded, with a channel each way that stays open for all cases."""

from contextlib import AsyncExitStack
from functools import partial

from peer import Context

from adapters import tensorex_workers
from adapters.tensorex_node import Step


class Adapter(tensorex_workers.Adapter):
    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        self.ends = AsyncExitStack()
        self.on_loop(self.open())

    async def open(self) -> None:
        enter = self.ends.enter_async_context
        self.receiver = await enter(self.node.receiver("round", src=self.other))
        self.sender = await enter(self.node.sender("round", to=self.other))

    def steps(self) -> tuple[Step, Step]:
        return (
            partial(self.sender.send, self.value, mode=self.mode),
            partial(self.receiver.recv, out=self.out),
        )

    def close(self) -> None:
        self.on_loop(self.ends.aclose())
        super().close()
