"""Sends and receives by key, in a step that may be aborted."""

import itertools
import math
from contextlib import contextmanager

import tensorex as tx
from tests.model.reference import Queue
from tests.model.traffic import Traffic


class Keyed(Traffic):
    def __init__(self, cluster, name, **ends):
        super().__init__(cluster, name, **ends)
        self.queue = Queue()
        self.step = name
        self._ttls = {}
        self._may_have_claimed = False
        self._turns, self._last_turns = itertools.count(), {}
        self._is_ended = self._is_aborted = False

    def _new(self, nbytes, ttl=None):
        self.queue.sent.append(sent := super()._new(nbytes, ttl))
        sent.is_optional = self._is_ended
        self._ttls[sent] = ttl or math.inf
        return sent

    @contextmanager
    def _in_step(self):
        try:
            yield
        except tx.AbortedError as error:
            if not self._is_ended or isinstance(error, tx.PeerRestartedError):
                raise

    async def _send(self, call, nbytes, mode, ttl, timeout):
        sent = self._new(nbytes, ttl)
        with self._in_step(), self._sending(call, sent, mode, timeout) as array:
            await call.process.node.send(
                self.name, array, to=self._to, step=self.step, mode=mode, ttl=ttl, timeout=timeout
            )
            is_acked = sent.was_received or self._ended_after_its_claim(sent)
            assert mode != "lend" or is_acked, "a lend returned before its receipt"

    def _ended_after_its_claim(self, sent):
        """The claim of a handover counts as its ack, so the step's end cannot drop the value."""
        return self._is_ended and sent.array().tobytes() in self.cluster.world.handed_over

    async def _receive(self, call, out, timeout):
        with self._in_step():
            node = call.process.node
            await self._take(
                call,
                node.recv(self.name, src=self._src, step=self.step, out=out, timeout=timeout),
                out,
            )

    async def _take(self, call, receiving, out):
        turn, self._may_have_claimed = next(self._turns), True
        try:
            sent = self._identify(await receiving, out)
        except tx.NotFoundError:
            self._allow_for_rivals()
            self.queue.saw_expiry(self.cluster.now)
        else:
            self._allow_for_rivals()
            self.queue.saw_value(sent, self.cluster.now)
        is_in_turn = turn > self._last_turns.get(call.process, -1)
        assert is_in_turn or "*" in self._src, "a later call got an earlier value"
        self._last_turns[call.process] = turn

    def _allow_for_rivals(self):
        """A receiver that is cut off for long counts as dead, and its rival as its successor."""
        cluster = self.cluster
        if len(cluster.receivers) > 1 and cluster.may_lose_peers:
            self.queue.receiver_died(may_take_one=cluster.transport == "shm")

    def act(self, choice):
        cluster = self.cluster
        if choice < 2:
            cluster.call(cluster.sender, f"flush {self.name}", self._flush)
        elif (
            not self._is_ended and (caller := (cluster.sender, cluster.receiver)[choice % 2]).is_up
        ):
            self._is_ended = True
            for sent in self.sent.values():
                sent.is_optional = True
            cluster.call(caller, f"end {self.name}", self._abort if choice < 4 else self._clean_up)

    async def _flush(self, call):
        earlier = [
            each for each in self.sent.values() if each.returned and each.expires == math.inf
        ]
        earlier = [each for each in earlier if each.returned > call.process.born]
        with self._in_step():
            try:
                await call.process.node.flush(self.step)
            except tx.PeerRestartedError:
                assert self.cluster.had_any_death
            except (tx.AbortedError, tx.NotFoundError) as error:
                if "was dropped" not in str(error):
                    raise
            else:
                assert all(e.was_received or e.is_optional for e in earlier), "flushed too soon"

    async def _abort(self, call):
        await call.process.node.abort(self.step, "the history says so")
        self._is_aborted = True

    async def _clean_up(self, call):
        await call.process.node.cleanup(self.step)

    def on_death(self, process, *, is_clean):
        super().on_death(process, is_clean=is_clean)
        if process.name in self.cluster.roles[2:] and not is_clean:
            # The claim of a handover counts as its acknowledgement.
            self.queue.receiver_died(
                may_take_one=self._may_have_claimed and self.cluster.transport == "shm"
            )

    def check_at_rest(self):
        super().check_at_rest()
        cluster = self.cluster
        self._allow_for_rivals()
        is_drained = self.queue.is_drained()
        assert is_drained or not self._receiving or self._is_held_up(), (
            f"a recv hangs: {self.queue}"
        )
        self.queue.acknowledgements_arrived()
        self._may_have_claimed = bool(self._receiving)
        for sent in self.sent.values():
            if sent.returned and sent.returned + self._ttls[sent] < cluster.now - 0.1:
                sent.expired = min(sent.expired, cluster.now)
        if self._is_aborted and not cluster.had_any_death:
            assert not (self._receiving or self._unfinished), "a call outlived its step's abort"
            assert self._is_refused(), "an abort did not reach every worker"

    def _is_held_up(self):
        """Whether all that is owed still waits for room that another name takes up."""
        owed = [
            s for s in self.sent.values() if s.returned and not (s.is_optional or s.was_received)
        ]
        return self.cluster.memory and self._unfinished and all(s.expires < math.inf for s in owed)

    def _is_refused(self):
        async def refuses(node):
            try:
                await node.flush(self.step, timeout=0)
            except tx.TensorexError as error:
                return "the history says so" in str(error)

        return all(self.cluster.ask(worker, refuses) for worker in self.cluster.workers)

    def drain(self):
        """Receive once more if anything may be left, and say whether it did."""
        if self._receiving or (self._is_ended and self._is_refused()):
            return False
        self.receive(None, None)
        return True

    def check_drained(self):
        assert self.queue.is_drained(), f"a value was lost: {self.queue}"

    async def tidy(self, node):
        pass
