"""Runs a worker as a process of its own."""

from __future__ import annotations

import asyncio
import logging
import signal

import uvloop

from tensorex.errors import TensorexError
from tensorex_server.monitoring.logs import configure_logging
from tensorex_server.worker import Worker

log = logging.getLogger("tensorex")


def run_daemon(worker: Worker) -> None:
    """Serve until SIGTERM or SIGINT, then flush and stop. A second signal skips the flush."""
    settings = worker._settings
    configure_logging(settings.log_format, settings.log_level, worker.name)
    try:
        uvloop.run(_serve(worker))
    except Exception as error:
        if settings.log_format == "text":
            raise
        # A reader of JSON logs could not parse the command's plain error message.
        log.critical("%s", error, exc_info=not isinstance(error, TensorexError))
        raise SystemExit(1) from error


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
