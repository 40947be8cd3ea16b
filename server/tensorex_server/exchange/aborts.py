"""Which steps are aborted, and the calls that are running in each."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

from tensorex.concurrency import Scope
from tensorex.errors import AbortedError
from tensorex.keys import Step, step_from_wire
from tensorex.transfer.requests import Request
from tensorex.v1 import worker_pb2 as pb

MAX_ABORTS = 16_384


def abort_error(abort: pb.Abort) -> AbortedError:
    reason = abort.reason if abort.reason.isprintable() else repr(abort.reason)
    return AbortedError(f"step {step_from_wire(abort.step)!r} was aborted: {reason}")


class Steps:
    def __init__(self) -> None:
        self.aborts: OrderedDict[Step, pb.Abort] = OrderedDict()
        self._seen: OrderedDict[int, None] = OrderedDict()
        self._calls: dict[Step, dict[Scope | Request, None]] = {}

    def check(self, step: Step) -> None:
        if step in self.aborts:
            raise abort_error(self.aborts[step])

    def enrol(self, step: Step, call: Scope | Request) -> None:
        """Until `dismiss`, fail it if the step is aborted or cleaned up."""
        self.check(step)
        self._calls.setdefault(step, {})[call] = None

    def dismiss(self, step: Step, call: Scope | Request) -> None:
        calls = self._calls[step]
        del calls[call]
        if not calls:
            del self._calls[step]

    @contextmanager
    def guard(self, step: Step) -> Iterator[None]:
        with Scope() as scope:
            self.enrol(step, scope)
            try:
                yield
            finally:
                self.dismiss(step, scope)

    def record(self, abort: pb.Abort) -> bool:
        """Note an abort, and say whether it is news. A step keeps its first reason."""
        if abort.id in self._seen:
            return False
        self._seen[abort.id] = None
        kept = pb.Abort()  # a copy, so as not to pin the frame that it came in
        kept.CopyFrom(abort)
        self.aborts.setdefault(step_from_wire(abort.step), kept)
        if len(self.aborts) > MAX_ABORTS:
            self.aborts.popitem(last=False)
        if len(self._seen) > 4 * MAX_ABORTS:
            self._seen.popitem(last=False)
        return True

    def fail_calls(self, step: Step, error: AbortedError) -> None:
        for call in reversed(list(self._calls.get(step, ()))):  # so that none moves up in line
            call.fail(error)
