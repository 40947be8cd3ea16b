"""tensorex, each rank a client of its own daemon: one `send` and one `recv` a round."""

import tensorex as tx
from adapters.tensorex_node import NodePeer
from tensorex_server.cli.children import ChildDaemon

# By rank. As on two hosts, the daemons share only tcp, while the payload enters the first by cma
# and leaves the second by shm.
AS_TWO_HOSTS = ("cma,tcp", "shm,tcp")


def daemon_flags(placement: str, rank: int) -> list[str]:
    return ["--transports", AS_TWO_HOSTS[rank]] if placement == "tcp" else []


class Adapter(NodePeer):
    async def start(self, name: str) -> tx.Node:
        flags = daemon_flags(self.ctx.placement, self.ctx.rank)
        daemon = self.opened.enter_context(ChildDaemon(name, *flags, token=self.token))
        self.helper_pids.append(daemon.process.pid)
        return await tx.connect(await daemon.address(), token=self.token)
