"""The processes of the fan-out: a publisher, and readers that each start a daemon."""

from __future__ import annotations

import asyncio
import time
from contextlib import ExitStack

from cases import MIB, arena, checksum, renew
from peer import TIMEOUT_S

import tensorex as tx
from tensorex_server.cli.children import ChildDaemon
from versions.sockets import tcp_bytes_sent

NBYTES = 256 * MIB  # every reader holds it twice: in `out`, and in its daemon


class Member:
    node: tx.blocking.BlockingNode

    def __init__(self) -> None:
        self.value = arena(NBYTES)

    def checksum(self) -> tuple[int, int]:
        return checksum([self.value])

    def bytes_sent(self) -> int:
        """A chunk counts once it is acknowledged, which may be after its fetch has returned."""
        deadline = time.monotonic() + TIMEOUT_S
        while (stats := self.node.stats()).leases:
            if time.monotonic() > deadline:
                raise RuntimeError(f"{self.node.name} still has {stats.leases} leases")
            time.sleep(0.01)
        return stats.bytes_sent


class Publisher(Member):
    def __init__(self, token: str) -> None:
        super().__init__()
        self.node = tx.blocking.Worker("publisher", token=token, transports=["tcp"])

    def address(self) -> str:
        return self.node.address

    def publish(self, version: int) -> None:
        renew([self.value])
        self.node.publish("value", self.value, version=version)
        self.sockets = tcp_bytes_sent()

    def kernel_bytes_sent(self) -> int:
        """Since the last `publish`."""
        now = tcp_bytes_sent()
        if self.sockets.keys() - now.keys():
            raise RuntimeError("a socket closed, and took its count with it")
        return sum(now.values()) - sum(self.sockets.values())


class Reader(Member):
    def __init__(self, index: int, token: str) -> None:
        super().__init__()
        self.opened = ExitStack()  # never closed: the daemon ends when this process does
        daemon = self.opened.enter_context(
            ChildDaemon(f"reader:{index}", "--transports", "tcp", token=token)
        )
        self.node = tx.blocking.connect(asyncio.run(daemon.address()), token=token)

    def meet(self, address: str) -> None:
        self.node.add_peer("publisher", address)

    def fetch(self, version: int) -> None:
        self.node.fetch(
            "value", src="publisher", version=version, out=self.value, timeout=TIMEOUT_S
        )
