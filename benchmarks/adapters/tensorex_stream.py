"""tensorex, each rank a client of its own daemon: tensors one after another on a channel."""

from adapters import tensorex_channel, tensorex_daemons
from adapters.tensorex_node import Step


class Adapter(tensorex_channel.Adapter):
    start = tensorex_daemons.Adapter.start

    def steps(self) -> tuple[Step, Step]:
        async def send_all() -> None:
            for tensor in self.outbox:
                await self.sender.send(tensor)

        async def recv_all() -> list[object]:
            return [await self.receiver.recv() for _ in self.inbox]

        return send_all, recv_all
