"""Runs a worker as a process of its own."""

from __future__ import annotations

import asyncio
import logging
import signal

import uvloop

from tensorex_server.worker import Worker

log = logging.getLogger("tensorex")


def run_daemon(worker: Worker) -> None:
    """Serve until SIGTERM or SIGINT, then flush and stop. A second signal skips the flush."""
    uvloop.run(_serve(worker))


async def _serve(worker: Worker) -> None:
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    await worker.start()
    print(f"{worker.name} is listening on {worker.address}", flush=True)
    await signals.get()
    log.info("stopping; signal again to drop what is undelivered at once")
    ends = [asyncio.create_task(worker.close()), asyncio.create_task(signals.get())]
    await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    for task in ends:
        task.cancel()
    await worker.close()
