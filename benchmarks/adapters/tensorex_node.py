"""What the tensorex adapters share: a node on uvloop, and rounds that never leave its loop.

Options: mode (lend, copy or give), out (1: receive into `out`; 0: take a result from the pool).
"""

import asyncio
import secrets
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import AsyncExitStack
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

import uvloop
from peer import Context, Peer, Tensor

import tensorex as tx

T = TypeVar("T")
Step = Callable[[], Awaitable[Any]]


def as_value(tensors: list[Tensor]) -> Tensor | list[Tensor]:
    return tensors[0] if len(tensors) == 1 else tensors


class NodePeer(Peer):
    package = "tensorex"

    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        self.preallocated = ctx.options.get("out", "1") == "1"
        self.other = f"rank:{1 - ctx.rank}"
        self.result: Any = None
        self.opened = AsyncExitStack()
        # The loop has a thread, so that it answers the other rank while the runner is blocked.
        self.loop = uvloop.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        self.token = ctx.agree(secrets.token_urlsafe())
        self.node = self.on_loop(self.start(f"rank:{ctx.rank}"))
        self.opened.push_async_callback(self.node.close)
        self.other_address = ctx.swap(self.node.address)
        if ctx.rank == 0:
            self.on_loop(self.node.add_peer(self.other, self.other_address))

    async def start(self, name: str) -> tx.Node:
        raise NotImplementedError

    def on_loop(self, call: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(call, self.loop).result()

    def prepare(self, outbox: list[Tensor], inbox: list[Tensor]) -> None:
        super().prepare(outbox, inbox)
        # A reply that only says "received" is copied, as anyone would send it.
        acknowledges = self.ctx.rank == 1 and outbox[0].nbytes < inbox[0].nbytes
        self.mode: Any = "copy" if acknowledges else self.ctx.options.get("mode", "lend")
        self.value = as_value(outbox)
        self.out = as_value(inbox) if self.preallocated else None

    def steps(self) -> tuple[Step, Step]:
        """This rank's send and receive, with their arguments bound before the clock starts."""
        return (
            partial(self.node.send, "round", self.value, to=self.other, mode=self.mode),
            partial(self.node.recv, "round", src=self.other, out=self.out),
        )

    def play(self, rounds: int) -> list[float]:
        return self.on_loop(self.lead(rounds) if self.ctx.rank == 0 else self.follow(rounds))

    async def lead(self, rounds: int) -> list[float]:
        send, recv = self.steps()
        times = []
        for _ in range(rounds):
            start = perf_counter()
            await send()
            self.result = await recv()
            times.append(perf_counter() - start)
        return times

    async def follow(self, rounds: int) -> list[float]:
        send, recv = self.steps()
        times = []
        for _ in range(rounds):
            start = perf_counter()
            self.result = None  # hands the last result's memory back to the pool
            self.result = await recv()
            await send()
            times.append(perf_counter() - start)
        return times

    def collect(self) -> Sequence[Tensor]:
        result, self.result = self.result, None
        if self.preallocated:
            return self.inbox
        return result if isinstance(result, list) else [result]

    def close(self) -> None:
        self.on_loop(self.node.flush())
        self.ctx.swap()
        self.on_loop(self.opened.aclose())
