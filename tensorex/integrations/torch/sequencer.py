"""Runs a group's collectives one after another, each in a step of its own.

The steps are numbered in the order of the calls, so no collective can receive what was sent for
another. A rank at which one fails aborts its step, and so the other ranks fail too, with the cause.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from typing import Any

import torch
import torch.distributed as dist

import tensorex as tx
from tensorex.integrations.torch.mesh import Mesh, Transfer
from tensorex.integrations.torch.streams import SideStreams

MAX_REASON = 2000  # characters


class Collective:
    """One rank's part in one collective."""

    future: Future[Any]

    def __init__(self, mesh: Mesh, name: str, number: int, seconds: float) -> None:
        self.rank, self.size = mesh.rank, mesh.size
        self.others, self.hosts = mesh.others, mesh.hosts
        self._mesh, self._name, self._seconds = mesh, name, seconds
        self._step = f"{mesh.id}/{number}"

    def __str__(self) -> str:
        return self._name

    def exchange(self, sends: Mapping[int, Any], recvs: Mapping[int, Any], about: str = "") -> None:
        """Send to some ranks and receive from some, all at once, and wait for all of that.

        Each tensor travels in a dict, under a key that says what the sender is doing. So ranks
        that disagree on that get an error, even if their tensors happen to fit.
        """
        mesh, key = self._mesh, f"{self._name} {about}".strip()
        transfers: dict[Future[Any], Transfer] = {}
        try:
            for start, tensors in ((mesh.recv, recvs), (mesh.send, sends)):
                for rank, tensor in tensors.items():
                    transfer = start("collective", {key: tensor}, rank, self._seconds, self._step)
                    transfers[transfer.future] = transfer
            for ended in as_completed(transfers):
                transfers[ended].check()
        except dist.DistBackendError as error:
            if not isinstance(cause := error.__cause__, tx.InvalidArgumentError):
                raise
            why = str(error).replace("out lacks the key", "that rank called")
            raise dist.DistBackendError(f"the ranks disagree on {key!r}: {why}") from cause
        finally:
            for transfer in transfers.values():
                transfer.cancel()

    def run(self, algorithm: Callable[[Collective], None]) -> None:
        try:
            with torch.inference_mode():  # which alone may write to every kind of tensor
                algorithm(self)
        except BaseException as error:
            if isinstance(error.__cause__, tx.AbortedError):
                reason = str(error).partition("was aborted: ")[2]
                raise dist.DistBackendError(reason or str(error)) from error.__cause__
            self._abort(str(error) or type(error).__name__)
            if isinstance(error, dist.DistBackendError):
                raise dist.DistBackendError(f"{self} failed: {error}") from error.__cause__
            raise

    def cancel(self) -> None:
        if not self.future.done():
            self._abort("it was cancelled")
            if not self.future.cancel():
                wait([self.future])

    def check(self) -> None:
        if self.future.cancelled():
            raise dist.DistBackendError(f"{self} failed: it was cancelled")
        self.future.result()

    def _abort(self, why: str) -> None:
        reason = f"{self} failed at {self._mesh.describe(self.rank)}: {why}"
        self._mesh.node.abort(self._step, reason[:MAX_REASON], wait=False)


class Sequencer:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._numbers = mesh, itertools.count()
        self._thread = ThreadPoolExecutor(1, "tensorex-collectives")
        self._streams = SideStreams()
        self.queued: dict[Future[Any], Collective] = {}  # or running on that thread

    def start(
        self,
        name: str,
        algorithm: Callable[[Collective], None],
        tensors: Sequence[torch.Tensor],
        seconds: float,
        *,
        is_async: bool,
    ) -> Collective:
        try:  # before the call takes a number, or a refusal would put this rank out of step
            events = self._streams.mark(tensors)
        except tx.TensorexError as error:
            raise dist.DistBackendError(f"{name} failed: {error}") from error
        collective = Collective(self._mesh, name, next(self._numbers), seconds)

        def run() -> None:
            with self._streams.after(events):
                collective.run(algorithm)

        def run_on_the_thread() -> None:
            self._streams.select(events)
            run()

        if is_async or self.queued:
            collective.future = self._thread.submit(run_on_the_thread)
            self.queued[collective.future] = collective
            collective.future.add_done_callback(self.queued.pop)
        else:  # the caller would only wait, so save two switches of thread
            run()
            collective.future = Future()
            collective.future.set_result(None)
        return collective

    def close(self) -> None:
        for collective in reversed(list(self.queued.values())):
            collective.cancel()
        self._thread.shutdown()
