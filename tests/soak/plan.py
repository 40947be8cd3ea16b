"""Who takes part, and what flows between them."""

from dataclasses import dataclass

HANG_SECONDS = 120  # of silence, faults apart: enough for a machine that is busy with other work
SETTINGS = {"memory": "96MiB", "linger": 5, "connect_timeout": 60}


@dataclass(frozen=True)
class Member:
    name: str
    has_daemon: bool
    is_mortal: bool  # the others are only frozen and cut off, so that a leak has time to show
    transports: str


MEMBERS = {
    member.name: member
    for member in [
        Member("left:1", False, False, "shm,cma,tcp,grpc"),
        Member("left:2", True, False, "shm,cma,tcp,grpc"),
        Member("left:3", False, True, "tcp,grpc"),
        Member("left:4", True, True, "shm,grpc"),
        Member("right:1", False, False, "cma,tcp,grpc"),
        Member("right:2", True, False, "tcp,grpc"),
        Member("right:3", False, True, "shm,cma,tcp,grpc"),
        Member("right:4", True, True, "shm,tcp,grpc"),
    ]
}


@dataclass(frozen=True)
class Stream:
    kind: str
    name: str
    senders: tuple[str, ...]
    receivers: tuple[str, ...]

    @property
    def to(self):
        return [wildcard(self.receivers[0])] if self.kind == "work" else list(self.receivers)

    @property
    def src(self):
        return wildcard(self.senders[0]) if self.kind == "gather" else self.senders[0]


def wildcard(name):
    return name.partition(":")[0] + ":*"


def _streams():
    names = list(MEMBERS)

    def ring(kind, senders, *distances):
        for at in senders:
            receivers = tuple(names[(at + distance) % len(names)] for distance in distances)
            yield Stream(kind, f"{kind}-{at}+{distances[0]}", (names[at],), receivers)

    yield from ring("keyed", range(8), 1)
    yield from ring("keyed", range(8), 6)
    yield from ring("keyed", [0, 3], 0)
    yield from ring("channel", range(8), 3)
    yield from ring("channel", [1, 6], 5, 2)
    yield from ring("several", [0, 3, 5, 6], 1, 2, 4)
    yield from ring("ttl", [0, 2, 5, 7], 4)
    yield from ring("steps", [1, 3, 4, 6], 5)
    yield from ring("versions", [0, 6], 1, 3, 4, 5, 7)
    yield from ring("versions", [5, 7], 2, 4, 5, 6)
    left, right = tuple(names[:4]), tuple(names[4:])
    yield Stream("gather", "gather-left", left, (right[0],))
    yield Stream("gather", "gather-right", right, (left[3],))
    yield Stream("work", "work-right", (left[1],), right)
    yield Stream("work", "work-left", (right[2],), left)


STREAMS = list(_streams())
# Both ends of these are clients that come for one value. Their daemons are never killed.
VISITS = [
    Stream("visit", "visit-from-afar", ("right:2",), ("left:2",)),
    Stream("visit", "visit-at-home", ("left:2",), ("left:2",)),
]
