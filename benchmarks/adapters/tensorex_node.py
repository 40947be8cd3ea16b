"""What the two tensorex adapters share: a node on uvloop, and rounds that never leave its loop.

Options: mode (copy or lend).
"""

import asyncio
import secrets
import threading
import time
from collections.abc import Coroutine
from contextlib import ExitStack
from typing import Any, ClassVar, TypeVar

import uvloop
from peer import Context, Peer

import tensorex as tx

T = TypeVar("T")


class NodePeer(Peer):
    package = "tensorex"
    default_mode: ClassVar[str]

    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        self.mode = ctx.options.get("mode", self.default_mode)
        self.name, self.other = f"rank:{ctx.rank}", f"rank:{1 - ctx.rank}"
        self.cleanup = ExitStack()
        # The loop has a thread, so that it answers the other rank while the runner is blocked.
        self.loop = uvloop.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        mine = secrets.token_urlsafe()
        self.node = self.on_loop(self.start(token=min(mine, ctx.swap(mine))))
        address = ctx.swap(self.node.address)
        if ctx.rank == 0:
            self.on_loop(self.node.add_peer(self.other, address))

    async def start(self, token: str) -> tx.Node:
        raise NotImplementedError

    def on_loop(self, call: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(call, self.loop).result()

    def play(self, rounds: int) -> list[float]:
        return self.on_loop(self.play_on_loop(rounds))

    async def play_on_loop(self, rounds: int) -> list[float]:
        steps = (self.send_tree, self.recv_tree)
        first, second = steps if self.ctx.rank == 0 else reversed(steps)
        times = []
        for _ in range(rounds):
            start = time.perf_counter()
            await first()
            await second()
            times.append(time.perf_counter() - start)
        return times

    async def send_tree(self) -> None:
        await self.node.send("round", self.outbox, to=self.other, mode=self.mode)

    async def recv_tree(self) -> None:
        if self.preallocated:
            await self.node.recv("round", src=self.other, out=self.inbox)
        else:
            self.received = []  # hands the last result's memory back to the pool
            self.received = await self.node.recv("round", src=self.other)

    def close(self) -> None:
        self.on_loop(self.node.close())
        self.ctx.swap()
        self.cleanup.close()
