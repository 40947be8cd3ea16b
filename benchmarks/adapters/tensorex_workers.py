"""tensorex, a worker embedded in each rank: one `send` and one `recv` a round."""

import tensorex as tx
from adapters.tensorex_node import NodePeer


class Adapter(NodePeer):
    async def start(self, name: str) -> tx.Node:
        transports = ["tcp"] if self.ctx.placement == "tcp" else None
        return await tx.Worker(name, token=self.token, transports=transports)
