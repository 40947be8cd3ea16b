"""The layer below `send` and `recv`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tensorex.api.calls import Call, Mode, destination_for, eager
from tensorex.errors import (
    InvalidArgumentError,
)
from tensorex.keys import Key, Step
from tensorex.protocol.routes import Route
from tensorex.quoting import quoted

if TYPE_CHECKING:
    from tensorex.api.node import Node


class Rendezvous:
    """`send` and `recv` on full keys, within one step."""

    def __init__(self, node: Node, step: Step) -> None:
        self._node, self.step = node, step

    @eager
    def send(
        self,
        key: Key | str,
        value: Any,
        *,
        mode: Mode = "copy",
        ttl: float | None = None,
        timeout: float | None = None,
    ) -> Call[None]:
        """Send on a key whose source is this worker."""
        route = Route("send", [self._own(key, "src")], self.step)
        return self._node._prepare_send(route, value, mode, ttl, timeout)

    @eager
    def recv(
        self,
        key: Key | str,
        *,
        out: Any = None,
        device: Any = None,
        framework: str | None = None,
        timeout: float | None = None,
    ) -> Call[Any]:
        """Receive on a key whose destination is this worker."""
        route = Route("recv", [self._own(key, "dst")], self.step)
        destination = destination_for(route, out, device, framework, full_key=True)
        return self._node._traced(route, self._node._recv(route, destination, timeout))

    def _own(self, key: Key | str, end: str) -> Key:
        self._node._check_open()
        parsed = key if isinstance(key, Key) else Key.parse(key)
        if getattr(parsed, end).worker != self._node._device.worker:
            raise InvalidArgumentError(
                f"the {end}_device of {quoted(str(parsed))} "
                f"is not on this worker, {self._node.name}"
            )
        return parsed
