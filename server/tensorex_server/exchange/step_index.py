"""Tells a receiver which tasks have a name in which steps, so a new step need not ask them all.

The receiver keeps one call waiting at each task, which answers with the steps that it has sent
since its last answer. A step travels as a hash, since a false match only costs a question.
"""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import partial

from tensorex.concurrency import resolve
from tensorex.keys import Key, QueueId, Step, shared_queue, step_to_wire
from tensorex.names import DeviceName, WorkerName
from tensorex.net.session import Reply
from tensorex.protocol.table import Table
from tensorex.v1 import worker_pb2 as pb
from tensorex.values.payloads import Payload
from tensorex_server.exchange.peers import Peers

MAX_UNREPORTED = 4096  # steps that a task remembers for a receiver that is slow to ask


def hash_of(step: Step) -> int:
    return zlib.crc32(step_to_wire(step).SerializeToString())


class StepWatch:
    """One receiver's interest in a name, at a task."""

    def __init__(self, watches: StepWatches, name: QueueId) -> None:
        self._watches, self.names = watches, {name, shared_queue(name)}
        self._unreported: set[int] | None = None  # None stands for all that there are
        self._answer: asyncio.Future[Reply] | None = None
        for each in self.names:
            watches.by_name.setdefault(each, set()).add(self)

    def next_answer(self) -> asyncio.Future[Reply]:
        answer = self._answer = asyncio.get_running_loop().create_future()
        if self._unreported is None:
            self._unreported = {hash_of(s) for n in self.names for s in self._watches.steps(n)}
        self._report()
        return answer

    def note(self, step: Step) -> None:
        if self._unreported is not None:
            self._unreported.add(hash_of(step))
            self._report()
            if len(self._unreported) > MAX_UNREPORTED:
                self._unreported = None

    def _report(self) -> None:
        if self._unreported and self._answer is not None and not self._answer.done():
            resolve(self._answer, {"steps": pb.Steps(hashes=self._unreported)})
            self._unreported.clear()

    def close(self) -> None:
        if self._answer is not None:
            resolve(self._answer, {"steps": pb.Steps()})
        for each in self.names:
            self._watches.by_name[each].remove(self)
            if not self._watches.by_name[each]:
                del self._watches.by_name[each]


class StepWatches:
    """A task's half. It does nothing until a receiver first asks, as in most programs none does."""

    def __init__(self, table: Table[Payload], waiting: Collection[QueueId]) -> None:
        """`waiting` has the queues of the sends that wait for the budget."""
        self._table, self._waiting = table, waiting
        # Both are by queues whose step is None.
        self.by_name: dict[QueueId, set[StepWatch]] = {}
        self._steps: dict[QueueId, set[Step]] | None = None  # some may have gone
        self._notes_left = 0  # before those that have gone are swept out

    def steps(self, name: QueueId) -> list[Step]:
        """It may list steps that have no value of this name."""
        steps = (self._sweep() if self._steps is None else self._steps).get(name, ())
        has_step, waiting = self._table.has_step, self._waiting
        return [step for step in steps if has_step(step) or name._replace(step=step) in waiting]

    def note(self, queues: Iterable[QueueId]) -> None:
        if self._steps is None:
            return
        steps = self._steps if self._notes_left > 0 else self._sweep()
        for queue in queues:
            self._notes_left -= 1
            steps.setdefault(name := queue._replace(step=None), set()).add(queue.step)
            for watch in self.by_name.get(name, ()):
                watch.note(queue.step)

    def _sweep(self) -> dict[QueueId, set[Step]]:
        queues = [*(held.home for held in self._table), *self._waiting]
        self._steps, self._notes_left = {}, max(len(queues), MAX_UNREPORTED)
        for queue in queues:
            if queue.step is not None:
                self._steps.setdefault(queue._replace(step=None), set()).add(queue.step)
        return self._steps


class StepIndex:
    """The receiver's half, for one name and one job. It may name a task that has nothing left."""

    def __init__(
        self,
        peers: Peers,
        key: Key,
        hear: Callable[[int | None, WorkerName], None],
        allowance: Callable[[], int],
    ) -> None:
        """`hear` gets a step's hash and a task, or None for a task that cannot report its steps.

        The index starts afresh when it has outgrown its `allowance` of entries.
        """
        self._peers, self._key, self._hear, self._allowance = peers, key, hear, allowance
        self._holders: dict[int, dict[WorkerName, None]] = {}
        self.unindexed: dict[WorkerName, None] = {}  # tasks of the first release
        self._polls: dict[WorkerName, Callable[[], None]] = {}  # each with what ends it
        self._start()

    def _start(self) -> None:
        self._entries = self._first_entries = 0
        for name in self._peers.connected():
            self.follow(name)

    def holders(self, step: Step) -> list[WorkerName]:
        return list(self._holders.get(hash_of(step), ()))

    def follow(self, name: WorkerName) -> None:
        if name.job == self._key.src.worker.job and name not in self._polls:
            self.unindexed.pop(name, None)
            self._poll(name, from_start=True)

    def _poll(self, name: WorkerName, *, from_start: bool) -> None:
        for connection in self._peers[name].connections[:1]:
            key, session = replace(self._key, src=DeviceName(name)), connection.session
            question = pb.Steps(key=str(key), from_start=from_start)
            call_id = session.ask(partial(self._on_answer, name, from_start), steps=question)
            self._polls[name] = partial(session.abandon, call_id)

    def _on_answer(self, name: WorkerName, from_start: bool, answer: pb.Message | None) -> None:
        if self._polls.pop(name, None) is None:
            return None
        if answer is None:  # its connection broke, and there may be another
            return self.follow(name)
        if answer.HasField("error"):
            self.unindexed[name] = None
            return self._hear(None, name)
        self._poll(name, from_start=False)
        hashes = answer.steps.hashes
        self._entries += len(hashes)
        self._first_entries += len(hashes) * from_start
        for each in hashes:
            self._holders.setdefault(each, {})[name] = None
            self._hear(each, name)
        # By then most are of values that have gone, and asking every task again is cheap for each.
        if self._entries > 2 * self._first_entries + max(self._allowance(), len(self._polls)):
            self.close()
            self._start()

    def close(self) -> None:
        self._holders.clear()
        while self._polls:
            self._polls.popitem()[1]()
