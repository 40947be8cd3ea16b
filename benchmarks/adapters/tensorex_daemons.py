"""tensorex, each rank a client of its own daemon: one `send` and one `recv` a round."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import tensorex as tx
from adapters.tensorex_node import NodePeer

DAEMON = Path(__file__).parents[1] / "per_call" / "daemon.py"
ROOT = Path(tx.__file__).parents[1]  # a daemon runs the same version as its client

# By rank. As on two hosts, the daemons share only tcp, while the payload enters the first by cma
# and leaves the second by shm.
AS_TWO_HOSTS = ("cma,tcp", "shm,tcp")


def daemon_flags(placement: str, rank: int) -> list[str]:
    return ["--transports", AS_TWO_HOSTS[rank]] if placement == "tcp" else []


class Adapter(NodePeer):
    async def start(self, name: str) -> tx.Node:
        flags = daemon_flags(self.ctx.placement, self.ctx.rank)
        inherited = {k: value for k, value in os.environ.items() if not k.startswith("TENSOREX_")}
        daemon = subprocess.Popen(
            [sys.executable, DAEMON, ROOT, "serve", name, "--log-level=error", *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=inherited | {"TENSOREX_TOKEN": self.token},
            process_group=0,  # so that Ctrl-C reaches only the runner, which then tidies up
        )
        self.opened.enter_context(daemon)
        self.helper_pids.append(daemon.pid)
        if not (announcement := await asyncio.to_thread(daemon.stdout.readline)):
            raise RuntimeError("a daemon died while starting")
        return await tx.connect(announcement.split()[-1], token=self.token)
