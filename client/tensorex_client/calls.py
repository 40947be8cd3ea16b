"""What the calls of nodes and channels share."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Literal, ParamSpec, TypeAlias, TypeVar

from tensorex.errors import TensorexError
from tensorex.landing import Landing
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

    def __init__(self, route: Route, value: Outgoing, mode: Mode, ttl: float | None) -> None:
        self.route, self.value, self.mode, self.ttl = route, value, mode, ttl

    @property
    def ends_channel(self) -> bool:
        return isinstance(self.value, Ready)

    def mark(self, payload: Payload) -> Payload:
        """Say what the caller has promised of a payload's memory."""
        payload.lent, payload.given = self.mode == "lend", self.mode == "give"
        payload.exclusive = not payload.lent and self.route.has_one_receiver
        return payload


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
