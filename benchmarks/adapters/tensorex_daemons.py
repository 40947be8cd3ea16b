"""tensorex, each rank a client of its own daemon: one tree a round, copied, the result pooled."""

import tensorex as tx
from adapters.tensorex_node import NodePeer
from tensorex_server.demo.daemons import child_daemon

# By rank. As on two hosts, the daemons share only tcp, while the payload enters the first by cma
# and leaves the second by shm.
AS_TWO_HOSTS = ("cma,tcp", "shm,tcp")


class Adapter(NodePeer):
    default_mode = "copy"
    preallocated = False

    async def start(self, token: str) -> tx.Node:
        flags = ["--transports", AS_TWO_HOSTS[self.ctx.rank]] if self.ctx.placement == "tcp" else []
        daemon = self.cleanup.enter_context(child_daemon(self.name, *flags, token=token))
        self.helper_pids.append(daemon.pid)
        return await tx.connect(await daemon.address(), token=token)
