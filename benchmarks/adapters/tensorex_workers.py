"""tensorex, a worker embedded in each rank: one tree a round, lent, and received into `out`."""

import tensorex as tx
from adapters.tensorex_node import NodePeer


class Adapter(NodePeer):
    default_mode = "lend"

    async def start(self, token: str) -> tx.Node:
        transports = ["tcp"] if self.ctx.placement == "tcp" else None
        return await tx.Worker(self.name, token=token, transports=transports)
