"""The frozen snapshot that `stats()` returns."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from tensorex.keys import Key, Step, step_from_wire, step_to_wire
from tensorex.v1 import worker_pb2 as pb


class _FrozenDict(dict[str, Any]):
    """A dict, unlike a `MappingProxyType`, can be copied, pickled and written as JSON."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("stats cannot be changed")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


class _FrozenCounts(_FrozenDict):
    def __missing__(self, key: str) -> int:
        return 0

    def copy(self) -> Counter[str]:
        return Counter(self)


@dataclass(frozen=True)
class PeerStats:
    name: str
    address: str | None
    connected: bool
    incarnation: int  # the last one seen, or 0
    transports: tuple[str, ...]  # those that have been tried and can read from this peer
    refused: Mapping[str, str]  # those that cannot, each with its reason
    transport: str | None  # the one that carried the last value from this peer
    wire: str | None  # the transport that carries its control messages
    problem: str | None  # why it is not connected


@dataclass(frozen=True)
class ValueStats:
    key: Key
    step: Step
    nbytes: int
    age: float
    leased: bool


@dataclass(frozen=True)
class WaiterStats:
    key: Key
    step: Step
    age: float


@dataclass(frozen=True)
class VersionStats:
    name: str
    version: int
    nbytes: int
    pinned: bool  # it is being read
    run: str | None = None  # of its group
    rank: int | None = None


@dataclass(frozen=True)
class Stats:
    memory: int  # the setting
    buffered_bytes: int  # what counts against `memory`
    buffered_device_bytes: int  # what counts against `device_memory`
    waiters: int
    leases: int
    bytes_received: Mapping[str, int]  # from peers, by transport; an unused one reads 0
    client_bytes_received: Mapping[str, int]  # likewise, from this worker's clients
    bytes_sent: int  # what peers have received from it
    cached_bytes: int  # of other workers' versions
    pool_bytes: int  # the size of the pool's slabs, touched or not
    device_pool_bytes: int
    peers: tuple[PeerStats, ...]
    values: tuple[ValueStats, ...]
    waiting: tuple[WaiterStats, ...]
    versions: tuple[VersionStats, ...]
    headroom_bytes: int = 0  # relayed values, cached chunks, and what overflows `memory`
    idle_bytes: int = 0  # of the pool: touched, and kept for the next value
    shared_bytes: int = 0  # what the kernel has allocated for this process's slabs
    nic_bytes_received: Mapping[str, int] = field(default_factory=_FrozenCounts)  # by RDMA device


def add_waiters(wire: pb.Stats, waiters: Iterable[tuple[Key, Step, float]]) -> None:
    for key, step, since in waiters:
        wire.waiters.add(key=str(key), step=step_to_wire(step), age=time.monotonic() - since)


def _version_from_wire(wire: pb.Stats.Version) -> VersionStats:
    run, rank = (wire.group.run, wire.group.rank) if wire.HasField("group") else (None, None)
    return VersionStats(wire.name, wire.version, wire.nbytes, wire.pins > 0, run, rank)


def stats_from_wire(wire: pb.Stats) -> Stats:
    return Stats(
        memory=wire.memory,
        buffered_bytes=wire.buffered_bytes,
        buffered_device_bytes=wire.buffered_device_bytes,
        device_pool_bytes=wire.device_pool_bytes,
        waiters=len(wire.waiters),
        leases=wire.leases,
        bytes_received=_FrozenCounts(wire.bytes_received),
        client_bytes_received=_FrozenCounts(wire.client_bytes_received),
        nic_bytes_received=_FrozenCounts(wire.nic_bytes_received),
        bytes_sent=wire.bytes_sent,
        cached_bytes=wire.cached_bytes,
        versions=tuple(map(_version_from_wire, wire.versions)),
        pool_bytes=wire.pool_bytes,
        headroom_bytes=wire.headroom_bytes,
        idle_bytes=wire.idle_bytes,
        shared_bytes=wire.shared_bytes,
        peers=tuple(
            PeerStats(
                peer.name,
                peer.address or None,
                peer.connected,
                peer.incarnation,
                tuple(peer.transports),
                _FrozenDict(peer.refused),
                peer.transport or None,
                peer.wire or None,
                peer.problem or None,
            )
            for peer in wire.peers
        ),
        values=tuple(
            ValueStats(Key.parse(v.key), step_from_wire(v.step), v.nbytes, v.age, v.leased)
            for v in wire.values
        ),
        waiting=tuple(
            WaiterStats(Key.parse(w.key), step_from_wire(w.step), w.age) for w in wire.waiters
        ),
    )
