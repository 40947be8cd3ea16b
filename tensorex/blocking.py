"""The same calls without `await`, from any thread."""

from __future__ import annotations

from typing import Self, Unpack

from tensorex.api.blocking import (
    BlockingNode,
    BlockingReceiver,
    BlockingRendezvous,
    BlockingSender,
)
from tensorex.net.settings import ClientOptions
from tensorex_client.client import Client
from tensorex_server.settings import WorkerOptions
from tensorex_server.worker import Worker as AsyncWorker

__all__ = [
    "BlockingNode",
    "BlockingReceiver",
    "BlockingRendezvous",
    "BlockingSender",
    "Worker",
    "connect",
]


def connect(address: str, **options: Unpack[ClientOptions]) -> BlockingNode:
    """Connect to a daemon, with the options of `tensorex.connect`."""
    return BlockingNode(Client(address, **options))


class Worker(BlockingNode):
    """Start a worker in this process, with the settings of `tensorex.Worker`."""

    def __init__(self, name: str | None = None, **settings: Unpack[WorkerOptions]) -> None:
        super().__init__(AsyncWorker(name, **settings))

    @classmethod
    def from_env(
        cls,
        job: str | None = None,
        *,
        name: str | None = None,
        base_port: int | None = None,
        **settings: Unpack[WorkerOptions],
    ) -> Self:
        """Start the worker that `tensorex.Worker.from_env` describes."""
        inner = AsyncWorker.from_env(job, name=name, base_port=base_port, **settings)
        worker = cls.__new__(cls)
        BlockingNode.__init__(worker, inner)
        return worker
