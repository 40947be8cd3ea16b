"""tensorex, each rank a client of its own daemon: tensors one after another on a channel.

Options: root (the source tree that the daemon must run).
"""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import tensorex as tx
from adapters import tensorex_channel
from adapters.tensorex_node import Step

DAEMON = Path(__file__).parents[1] / "per_call" / "daemon.py"


class Adapter(tensorex_channel.Adapter):
    async def start(self, name: str) -> tx.Node:
        daemon = subprocess.Popen(
            [sys.executable, DAEMON, self.ctx.options["root"], "serve", name, "--log-level=error"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"TENSOREX_TOKEN": self.token},
            process_group=0,  # so that Ctrl-C reaches only the runner, which then tidies up
        )
        self.opened.enter_context(daemon)
        if not (announcement := await asyncio.to_thread(daemon.stdout.readline)):
            raise RuntimeError("a daemon died while starting")
        return await tx.connect(announcement.split()[-1], token=self.token)

    def steps(self) -> tuple[Step, Step]:
        async def send_all() -> None:
            for tensor in self.outbox:
                await self.sender.send(tensor)

        async def recv_all() -> list[object]:
            return [await self.receiver.recv() for _ in self.inbox]

        return send_all, recv_all
