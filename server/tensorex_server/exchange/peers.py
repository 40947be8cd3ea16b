"""The other workers: who may have a name, and the links to each."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress

from tensorex.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NameTakenError,
    PeerRestartedError,
    SessionLostError,
)
from tensorex.keys import Step
from tensorex.names import ANY_TASK, DeviceName, WorkerName
from tensorex.net.addresses import Address, TensorFlowAddress
from tensorex.net.endpoint import Endpoint
from tensorex.net.session import Session
from tensorex.transfer.peer import Peer
from tensorex.v1 import worker_pb2 as pb
from tensorex_server.tensorflow.peer import TensorFlowPeer

MAX_IDLE_PEERS = 4096
# Longer than keep-alive takes to expose a frozen holder of a name.
NAME_DISPUTE_SECONDS = 10.0


class Peers:
    def __init__(
        self, endpoint: Endpoint, own: WorkerName, serve: Callable[[Session], Awaitable[None]]
    ) -> None:
        self._endpoint, self._own, self._serve = endpoint, own, serve
        self._remotes: dict[WorkerName, Peer] = {}
        self.tensorflow: dict[WorkerName, TensorFlowPeer] = {}  # those of them that are tf://

    def __iter__(self) -> Iterator[Peer]:
        return iter(list(self._remotes.values()))

    def __getitem__(self, name: WorkerName) -> Peer:
        """A worker that is not yet known may still call in, so every name has a Remote."""
        if name not in self._remotes:
            if len(self._remotes) >= MAX_IDLE_PEERS:
                idle = [known for known, remote in self._remotes.items() if remote.idle]
                for known in idle[: -MAX_IDLE_PEERS // 2]:
                    del self._remotes[known]
            self._remotes[name] = Peer(self._endpoint, str(name), self._serve)
        return self._remotes[name]

    def other(self, name: WorkerName) -> Peer | None:
        """None for this worker itself, and for "any task", which cannot be lost."""
        found = self._remotes.get(name)
        return found or (None if name == self._own or name.task == ANY_TASK else self[name])

    def knows_other_than(self, name: WorkerName) -> bool:
        return any(other != name and each.address for other, each in self._remotes.items())

    def connected(self) -> list[WorkerName]:
        return [name for name, remote in self._remotes.items() if remote.links]

    def locate(self, name: str) -> str | None:
        """The address of a worker that is connected."""
        remote = self._remotes.get(DeviceName.parse(name).worker)
        return str(remote.address) if remote and remote.links and remote.address else None

    def add(self, name: WorkerName, address: Address) -> None:
        if name == self._own:  # so that one list of peers serves a whole job
            return
        if isinstance(address, TensorFlowAddress) != (name in self.tensorflow):
            self._change_kind(name, address)
        self[name].configure(address)

    def _change_kind(self, name: WorkerName, address: Address) -> None:
        if self._endpoint.tls is not None:
            raise FailedPreconditionError(f"TLS is on, which {name} at {address} does not speak")
        if self[name].links:
            raise NameTakenError(f"the name {name} is taken by a worker that is still running")
        moved = PeerRestartedError(f"{name} is now at {address}; call again to reach it")
        self._remotes.pop(name).retire(moved)
        if self.tensorflow.pop(name, None) is None:
            peer = TensorFlowPeer(self._endpoint, str(name), self._serve)
            self._remotes[name] = self.tensorflow[name] = peer

    def check_step(self, name: WorkerName, step: Step) -> None:
        """Raise if a peer is a TensorFlow server, and so could never meet a call in this step."""
        if name in self.tensorflow and not isinstance(step, int):
            raise InvalidArgumentError(
                f"{self[name]} speaks TensorFlow's wire, which has only `send` and `recv` with an "
                "int for `step`: no channels, no `fetch` and no other steps"
            )

    async def admit(self, hello: pb.Hello, caller_ip: str | None = None) -> Peer:
        """The Remote for a worker that said hello, unless a live one has its name."""
        name = DeviceName.parse(hello.name).worker
        if hello.expects and DeviceName.parse(hello.expects).worker != self._own:
            raise FailedPreconditionError(f"the worker there is {self._own}, not {hello.expects}")
        taken = NameTakenError(f"the name {name} is taken by a worker that is still running")
        if name == self._own:
            raise taken
        if name in self.tensorflow:
            raise FailedPreconditionError(f"{self._own} knows that name as {self[name]}")
        while (remote := self[name]).links and remote.incarnation != hello.incarnation:
            with suppress(SessionLostError):
                with suppress(TimeoutError):
                    async with asyncio.timeout(NAME_DISPUTE_SECONDS):
                        await remote.links[0].session.call(ping=pb.Nothing())
                raise taken
        if caller_ip is not None and not remote.configured:
            address = Address.parse("the advertised address", hello.address)
            remote.address = Address(caller_ip, address.port) if address.is_wildcard else address
        return remote

    def describe(self, stats: pb.Stats) -> None:
        for remote in self:
            if remote.address is None and remote.idle:
                continue
            links = remote.links[:1]
            stats.peers.add(
                name=remote.name,
                address=str(remote.address or ""),
                connected=remote.is_connected,
                incarnation=remote.incarnation,
                transports=[name for link in links for name in link.proven],
                refused=self._endpoint.unavailable | (links[0].refused if links else {}),
                transport=links[0].inbound.last_transport if links else None,
                wire=links[0].session.reads_by if links else None,
                problem=None if remote.is_connected else remote.absence,
            )
