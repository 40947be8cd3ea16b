"""Tells a receiver which tasks have a name in which steps, so a new step need not ask them all.

The receiver keeps one call waiting at each task, which answers with the steps that it has sent
since its last answer. A step travels as a hash, since a false match only costs a question.
"""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from tensorex.concurrency import resolve
from tensorex.keys import Key, QueueId, Step, shared_queue
from tensorex.names import DeviceName, WorkerName
from tensorex.net.session import Reply
from tensorex.v1 import worker_pb2 as pb
from tensorex_server.exchange.peers import Peers

MAX_UNREPORTED = 4096  # steps that a task remembers for a receiver that is slow to ask
MIN_ENTRIES = 16_384  # that an index may have before it starts afresh


def hash_of(step: Step) -> int:
    return zlib.crc32(ascii(step).encode())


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
            queues = (each for each in self._watches.queues() if each.step is not None)
            own = next(iter(self.names)).name
            alike = (q for q in queues if q.name == own and q._replace(step=None) in self.names)
            self._unreported = {hash_of(queue.step) for queue in alike}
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
    def __init__(self, queues: Callable[[], Iterable[QueueId]]) -> None:
        """`queues` lists those that have a value, or a send that waits for the budget."""
        self.queues = queues
        self.by_name: dict[QueueId, set[StepWatch]] = {}  # by queues whose step is None

    def note(self, queues: Iterable[QueueId]) -> None:
        for queue in queues:
            for watch in self.by_name.get(queue._replace(step=None), ()):
                watch.note(queue.step)


class StepIndex:
    """The receiver's half, for one name and one job. It may name a task that has nothing left."""

    def __init__(
        self, peers: Peers, key: Key, hear: Callable[[int | None, WorkerName], None]
    ) -> None:
        """`hear` gets a step's hash and a task, or None for a task that cannot report its steps."""
        self._peers, self._key, self._hear = peers, key, hear
        self._holders: dict[int, dict[WorkerName, None]] = {}
        self.unindexed: dict[WorkerName, None] = {}  # tasks of the first release
        self._polls: dict[WorkerName, Callable[[], None]] = {}  # each with what ends it
        self._start()

    def _start(self) -> None:
        self._entries, self._limit = 0, MIN_ENTRIES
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
        self._limit += 2 * len(hashes) * from_start
        for each in hashes:
            self._holders.setdefault(each, {})[name] = None
            self._hear(each, name)
        if self._entries > self._limit:  # most are of values that have long gone
            self.close()
            self._start()

    def close(self) -> None:
        self._holders.clear()
        while self._polls:
            self._polls.popitem()[1]()
