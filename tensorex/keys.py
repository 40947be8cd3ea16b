"""Rendezvous keys, and the step that travels beside them."""

from __future__ import annotations

import re
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple, TypeAlias

from tensorex.errors import InvalidArgumentError
from tensorex.limits import MAX_TEXT
from tensorex.names import ANY_TASK, DeviceName, WorkerName
from tensorex.quoting import quoted
from tensorex.v1 import worker_pb2 as pb

Step: TypeAlias = int | str | None

ANY_INCARNATION = 0
_KEY = re.compile(r"([^;]+);([0-9a-fA-F]{16});([^;]+);([^;]+);([0-9]{1,20}):([0-9]{1,20})")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class Key:
    """`src_device;incarnation;dst_device;name;frame:iter`. Incarnation 0 means the current one."""

    src: DeviceName
    incarnation: int
    dst: DeviceName
    name: str
    frame: int = 0
    iteration: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", check_text("a tensor's name", self.name))
        if not self.name or ";" in self.name:
            raise InvalidArgumentError(
                f"{quoted(self.name)} is not a tensor's name: it must not be empty or hold ';'"
            )

    @classmethod
    def parse(cls, text: str) -> Key:
        match = _KEY.fullmatch(text) if isinstance(text, str) else None
        if match is None:
            raise InvalidArgumentError(
                f"{quoted(text)} is not a key: expected 'src_device;incarnation;dst_device;name;"
                "frame:iter', with an incarnation of 16 hex digits"
            )
        src, incarnation, dst, name, frame, iteration = match.groups()
        source, destination = DeviceName.parse(src, True), DeviceName.parse(dst, True)
        return cls(source, int(incarnation, 16), destination, name, int(frame), int(iteration))

    def __str__(self) -> str:
        return (
            f"{self.src};{self.incarnation:016x};{self.dst};{self.name};"
            f"{self.frame}:{self.iteration}"
        )


class QueueId(NamedTuple):
    """The fields on which a send and a receive meet."""

    step: Step
    source: WorkerName
    receiver: WorkerName
    name: str
    frame: int = 0
    iteration: int = 0


def queue_of(key: Key, step: Step) -> QueueId:
    return QueueId(step, key.src.worker, key.dst.worker, key.name, key.frame, key.iteration)


def shared_queue(queue: QueueId) -> QueueId:
    """Where the values wait that were sent to any task of the receiver's job."""
    return queue._replace(receiver=WorkerName(queue.receiver.job, 0, ANY_TASK))


def check_text(what: str, text: object) -> str:
    """Returns a plain str, since a subclass such as an enum may print as something else."""
    if not isinstance(text, str):
        raise InvalidArgumentError(f"{what} must be a str, not {type(text).__name__}")
    if len(text) > MAX_TEXT or (not text.isascii() and _SURROGATE.search(text)):
        raise InvalidArgumentError(f"{what} must be valid Unicode of at most {MAX_TEXT} characters")
    return str.__str__(text)


def check_step(step: object) -> Step:
    if step is None or (type(step) is int and -(2**63) <= step < 2**63):
        return step
    if isinstance(step, str):
        return check_text("a step", step)
    if isinstance(step, Integral) and not isinstance(step, bool) and -(2**63) <= int(step) < 2**63:
        return int(step)
    raise InvalidArgumentError(f"a step must be a 64-bit int, a str or None, not {quoted(step)}")


def check_version(what: str, version: object) -> int:
    if (
        isinstance(version, Integral)
        and not isinstance(version, bool)
        and abs(int(version)) < 2**63
    ):
        return int(version)
    raise InvalidArgumentError(f"{what} must be a 64-bit int, not {quoted(version)}")


def step_to_wire(step: Step) -> pb.Step:
    return pb.Step(text=step) if isinstance(step, str) else pb.Step(number=step)


def step_from_wire(step: pb.Step) -> Step:
    kind = step.WhichOneof("id")
    return None if kind is None else step.text if kind == "text" else step.number
