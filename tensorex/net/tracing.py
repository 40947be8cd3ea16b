"""An OpenTelemetry span for each transfer, in a program that has set a tracer provider."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Coroutine, Iterable
from contextvars import ContextVar
from typing import Any, TypeVar

from tensorex.protocol.routes import Route

T = TypeVar("T")
_read_by: ContextVar[Counter[str]] = ContextVar("read_by")  # by transport, in the present span


class Tracer:
    def __init__(self) -> None:
        from opentelemetry import context, trace

        self._context, self._tracer = context, trace.get_tracer("tensorex")

    def around(
        self, route: Route, call: Coroutine[Any, Any, T], sent: int | None = None
    ) -> Coroutine[Any, Any, T]:
        parent = self._context.get_current()  # of the caller's thread, which may not be the loop's

        async def run() -> T:
            name, read_by = f"tensorex.{route.verb}", Counter[str]()
            with self._tracer.start_as_current_span(name, parent, attributes=_about(route)) as span:
                token = _read_by.set(read_by)
                try:
                    return await call
                finally:
                    _read_by.reset(token)
                    if read_by:
                        span.set_attribute("tensorex.transports", sorted(read_by))
                    if read_by or sent is not None:
                        span.set_attribute("tensorex.bytes", sent or read_by.total())

        return run()

    def note(self, read_by: Iterable[tuple[str, int]]) -> None:
        if (total := _read_by.get(None)) is not None:
            for name, nbytes in read_by:
                total[name] += nbytes


def find_tracer() -> Tracer | None:
    """None unless spans would be recorded, since even one that is not costs microseconds."""
    trace = sys.modules.get("opentelemetry.trace")
    if trace is None:
        return None
    is_unset = isinstance(
        trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider
    )
    return None if is_unset else Tracer()


def _about(route: Route) -> dict[str, Any]:
    ends = (key.dst if route.verb == "send" else key.src for key in route.keys)
    about: dict[str, Any] = {"tensorex.name": route.keys[0].name}
    if route.publication is not None:
        about["tensorex.version"] = route.publication.version
    else:
        about["tensorex.peers"] = [str(end.worker) for end in ends]
    if route.step is not None:
        about["tensorex.step"] = route.step
    return about
