"""What the calls of nodes and channels share."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Literal, ParamSpec, TypeAlias, TypeVar

from tensorex.errors import TensorexError
from tensorex.landing import Landing
from tensorex.memory.fences import Fence
from tensorex.memory.regions import overlap
from tensorex.payloads import Payload
from tensorex.values import Outgoing, Ready
from tensorex_client.lifecycle import about
from tensorex_client.routes import Route

T = TypeVar("T")
P = ParamSpec("P")
Mode: TypeAlias = Literal["copy", "lend", "give"]
Call: TypeAlias = Coroutine[Any, Any, T]


class Dispatch:
    """One `send`, checked."""

    in_doubt = False  # it failed, but a receiver may have the value
    fence: Fence | None = None  # around memory that is the caller's again when the call ends

    def __init__(self, route: Route, value: Outgoing, mode: Mode, ttl: float | None) -> None:
        self.route, self.value, self.mode, self.ttl = route, value, mode, ttl

    @property
    def ends_channel(self) -> bool:
        return isinstance(self.value, Ready)

    def mark(self, payload: Payload, *, lent: bool, has_one_receiver: bool) -> Payload:
        """Say what the caller has promised of a payload's memory."""
        if payload.content is None:
            payload.lent, payload.given = lent, self.mode == "give"
            # Leaves that overlap must arrive apart, so they are copied.
            payload.exclusive = has_one_receiver and not (lent or overlap(payload.regions))
        return payload

    def fence_off(self, payload: Payload) -> None:
        """Have nothing read a payload's memory once this call has ended."""
        if payload.content is None:
            self.fence = Fence()
            for region in payload.regions:
                region.fence = self.fence


def eager(prepare: Callable[P, Call[T]]) -> Callable[P, Call[T]]:
    """Read the arguments at the call, on the caller's thread, but raise only at the await."""

    async def fail(error: TensorexError) -> T:
        raise error

    @wraps(prepare)
    def call(*args: P.args, **kwargs: P.kwargs) -> Call[T]:
        try:
            return prepare(*args, **kwargs)
        except TensorexError as error:
            return fail(error)

    return call


def landing_for(
    route: Route,
    out: Any,
    device: Any,
    framework: Any,
    full_key: bool = False,
    sharded: bool = False,
) -> Landing:
    try:
        return Landing(out, device, framework, route.keys[0].dst.gpu, full_key, sharded)
    except TensorexError as error:
        raise about(route, error) from error.__cause__
