"""What users do under one name, and what must hold however they do it."""

import itertools
import math
from contextlib import contextmanager

import numpy as np

import tensorex as tx
from tests.model.reference import Sent

SCRIBBLE = -1
DOUBT = "whether it was delivered cannot be known"


class Traffic:
    def __init__(self, cluster, name, *, to="{}", src="{}"):
        self.cluster, self.name = cluster, name
        self._to, self._src = to.format(cluster.destination), src.format(cluster.source)
        self.sent = {}  # by number
        self.receipts = 0
        self._numbers = itertools.count(1)
        self._unfinished = {}
        self._receiving = []
        self._kept = []  # the receivers' arrays, each with what it held when its call ended

    def send(self, *options):
        return self.cluster.call(
            self.cluster.sender, f"send {self.name}", lambda c: self._send(c, *options)
        )

    def receive(self, out_bytes, timeout):
        async def work(call):
            out = out_bytes and np.zeros(out_bytes // 4, np.int32)
            call.deadline = self.cluster.now + (timeout or math.inf)
            self._receiving.append(call)
            call.depends_on = self.cluster.roles[1 + ("*" in self._src) : 3]
            try:
                await self._receive(call, out, timeout)
            except tx.InvalidArgumentError:
                assert out is not None
                assert set(out) <= self._leftovers(out), "an `out` that did not fit was written to"
                assert any(each.nbytes != out_bytes for each in self.sent.values())
            finally:
                self._receiving.remove(call)
                if out is not None:
                    self._kept.append((out, out.tobytes()))

        return self.cluster.call(self._receiver_to_call(), f"receive {self.name}", work)

    def _leftovers(self, out):
        """What a value that did fit may have left in `out`, if it was dropped in mid-transfer."""
        fitting = [each for each in self.sent.values() if each.nbytes == out.nbytes]
        return {0}.union(*([SCRIBBLE, *each.array()] for each in fitting))

    def _receiver_to_call(self):
        return self.cluster.world.random.choice(self.cluster.receivers)

    def _new(self, nbytes, ttl=None):
        number = next(self._numbers)
        sent = self.sent[number] = Sent(number, nbytes, self.cluster.now + (ttl or math.inf))
        return sent

    @contextmanager
    def _sending(self, call, sent, mode, timeout):
        call.deadline = self.cluster.now + (timeout or math.inf)
        array = sent.nbytes and sent.array()
        self._unfinished[sent] = None
        call.depends_on = self.cluster.roles[1 : 3 if mode == "lend" and "*" not in self._to else 2]
        try:
            yield array
        except BaseException as error:
            is_sure = isinstance(error, tx.TensorexError) and DOUBT not in str(error)
            sent.is_withdrawn, sent.is_optional = is_sure and call.process.is_alive, True
            is_cramped = isinstance(error, tx.ResourceExhaustedError) and self.cluster.memory
            is_late = isinstance(error, tx.NotFoundError) and self.cluster.now >= sent.expires
            if not (is_cramped or is_late):
                raise
        else:
            sent.returned = self.cluster.now
        finally:
            del self._unfinished[sent]
            if array is not None and mode != "give":
                array[:] = SCRIBBLE

    def _identify(self, value, out):
        assert out is None or value is out
        sent = self.sent.get(int(value[0]) // 1000)
        assert sent is not None and value.dtype == np.int32, f"{value} was never sent"
        assert value.tobytes() == sent.array().tobytes(), f"{value} is not what was sent"
        sent.was_received = True
        self.receipts += 1
        value[:] = SCRIBBLE  # it is the receiver's own
        self._kept.append((value, value.tobytes()))
        return sent

    def on_death(self, process, *, is_clean):
        sender, holder = self.cluster.roles[:2]
        if process.name == holder:
            for sent in self.sent.values():
                sent.is_optional = True
        if process.name in (sender, holder) and sender != holder:
            for sent in self._unfinished:
                sent.is_adrift = True

    def check_at_rest(self):
        assert all(array.tobytes() == held for array, held in self._kept), "a result has changed"
        for sent in self.sent.values():
            assert not (sent.was_received and sent.is_withdrawn), f"a failed send arrived: {sent}"
