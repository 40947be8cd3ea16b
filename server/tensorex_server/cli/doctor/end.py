"""One of the two child processes: a worker for one transport at a time, run by its parent."""

from __future__ import annotations

import asyncio
import hashlib
import json
import logging
import os
import socket
import sys
import threading
from logging.handlers import BufferingHandler
from typing import Any

import numpy as np
import uvloop

from tensorex.errors import InvalidArgumentError, TensorexError
from tensorex.memory.gpu import driver
from tensorex.quantities import MIB
from tensorex_server.cli.doctor.facts import cuda_facts, gpudirect_facts, transport_facts
from tensorex_server.worker import Worker

NBYTES = MIB  # too large to travel inline
Reply = dict[str, Any]


class ChildWorker:
    """Each public method is an order. A reply with a `reason` says that it failed."""

    _worker: Worker
    _transport: str

    def __init__(self, name: str) -> None:
        self._name = name
        self._workers: list[Worker] = []
        self._log = BufferingHandler(capacity=sys.maxsize)
        log = logging.getLogger("tensorex")
        log.setLevel(logging.INFO)
        log.addHandler(self._log)

    async def load(self) -> Reply:
        """An answer shows that the imports are over."""
        return {}

    async def start(self, transport: str, peers: dict[str, str]) -> Reply:
        worker = Worker(self._name, transports=[transport], peers=peers, linger=0)
        try:
            await worker.start()
        except InvalidArgumentError as error:
            outcome = f"no worker will start unless its `transports` leaves {transport} out"
            return {"reason": f"{error}. Until that is mended, {outcome}"}
        except TensorexError as error:
            return {"reason": str(error).removeprefix(f"{transport} is unavailable: ")}
        self._worker, self._transport = worker, transport
        self._workers.append(worker)
        facts = transport_facts(worker._backend.endpoint.transports[transport])
        return {"address": worker.address, "facts": facts}

    async def load_cuda(self) -> Reply:
        try:
            return {"facts": cuda_facts(await driver.load([0]))}
        except TensorexError as error:
            return {"reason": str(error), "facts": cuda_facts(driver.loaded())}

    async def send(self, on_gpu: bool) -> Reply:
        value = noise = np.frombuffer(os.urandom(NBYTES), np.uint8)
        if on_gpu:
            array = await self._worker.empty(NBYTES, np.uint8, device="cuda:0")
            array.set(noise)
            value = array
        await self._worker.send("trial", value, to="receiver")
        return {"digest": _digest(noise)}

    async def receive(self, digest: str, on_gpu: bool) -> Reply:
        worker, transport = self._worker, self._transport
        out = await worker.empty(NBYTES, np.uint8, device="cuda:0" if on_gpu else None)
        before = (await worker.stats()).bytes_received[transport]
        try:
            await worker.recv("trial", src="sender", out=out)
        except TensorexError as error:
            # The error quotes the transport's refusal, which `stats()` has forgotten by now.
            refusal = str(error).partition(f"({transport}: ")[2].removesuffix(")")
            return {"reason": refusal or str(error), "facts": gpudirect_facts(self._log.buffer)}
        reply: Reply = {"facts": gpudirect_facts(self._log.buffer)}
        carried = (await worker.stats()).bytes_received[transport] - before
        if _digest(out.get() if on_gpu else out) != digest:
            reply["reason"] = f"the tensor arrived changed: leave {transport} out of `transports`"
        elif carried != NBYTES:
            reply["reason"] = f"it carried {carried} of the tensor's {NBYTES} bytes"
        return reply

    async def stop(self) -> Reply:
        while self._workers:
            await self._workers.pop().close()
        self._log.buffer.clear()
        return {}


def _digest(array: Any) -> str:
    return hashlib.sha256(array).hexdigest()


async def _obey(end: ChildWorker, parent: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    orders: asyncio.Queue[bytes] = asyncio.Queue()

    def listen() -> None:
        """On a thread, so that the parent's death ends this process even if its loop is stuck."""
        try:
            for line in parent.makefile("rb"):
                loop.call_soon_threadsafe(orders.put_nowait, line)
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        order, arguments = json.loads(await orders.get())
        try:
            reply = await getattr(end, order)(**arguments)
        except TensorexError as error:
            reply = {"reason": str(error)}
        except Exception as error:  # a broken library is a finding too
            reply = {"reason": f"{type(error).__name__}: {error}"}
        parent.sendall(json.dumps(reply).encode() + b"\n")


if __name__ == "__main__":
    uvloop.run(_obey(ChildWorker(sys.argv[1]), socket.socket(fileno=sys.stdin.fileno())))
