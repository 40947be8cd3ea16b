"""What users do under one name, by key, on a channel or by version, and what they may be told."""

import asyncio
import itertools
import math
from contextlib import contextmanager

import numpy as np

import tensorex as tx
from tests.model.cluster import INTERNAL
from tests.model.reference import Queue, Sent
from tests.model.world import READ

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
                assert out is not None and not out.any(), "an `out` that did not fit was written to"
                assert any(each.nbytes != out_bytes for each in self.sent.values())
            finally:
                self._receiving.remove(call)
                if out is not None:
                    self._kept.append((out, out.tobytes()))

        return self.cluster.call(self._receiver_to_call(), f"receive {self.name}", work)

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


class Keyed(Traffic):
    def __init__(self, cluster, name, **ends):
        super().__init__(cluster, name, **ends)
        self.queue = Queue()
        self.step = name
        self._ttls = {}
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
            assert mode != "lend" or sent.was_received, "a lend returned before its receipt"

    async def _receive(self, call, out, timeout):
        with self._in_step():
            node = call.process.node
            await self._take(
                call,
                node.recv(self.name, src=self._src, step=self.step, out=out, timeout=timeout),
                out,
            )

    async def _take(self, call, receiving, out):
        turn = next(self._turns)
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
                may_take_one=bool(self._receiving) and self.cluster.transport == "shm"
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


class Channel(Keyed):
    def __init__(self, cluster, name):
        super().__init__(cluster, name)
        self.step = None
        self._sender = self._receiver = None
        self._opening = asyncio.Lock()
        self._may_miss_ends = False

    def _receiver_to_call(self):
        return self.cluster.receiver

    def _allow_for_rivals(self):
        pass

    async def _send(self, call, nbytes, mode, ttl, timeout):
        async with self._opening:
            if self._sender is None:
                self._sender = await call.process.node.sender(self.name, to=self._to).__aenter__()
        if ttl is not None:  # only a keyed send takes one
            return await super()._send(call, nbytes, mode, ttl, timeout)
        sent = self._new(nbytes)
        with self._sending(call, sent, mode, timeout) as array:
            await self._sender.send(array, mode=mode, timeout=timeout)
            assert mode != "lend" or sent.was_received, "a lend returned before its receipt"

    async def _receive(self, call, out, timeout):
        if self._receiver is None:
            self._receiver = await call.process.node.receiver(self.name, src=self._src).__aenter__()
        receiver = self._receiver
        try:
            await self._take(call, receiver.recv(out=out, timeout=timeout), out)
        except tx.ChannelClosedError:
            if receiver is self._receiver:
                self.queue.saw_end()
                self._receiver = None
                await receiver.__aexit__(None)
        except tx.FailedPreconditionError:
            if receiver is self._receiver and not call.process.is_leaving:
                raise
        except (tx.UnavailableError, tx.PeerRestartedError) as error:
            # The news waits for the next call, however long that takes.
            if isinstance(error, INTERNAL) or not self.cluster.ever_lost_peers:
                raise

    def act(self, choice):
        cluster = self.cluster
        if choice < 2:
            super().act(choice)
        elif choice < 4:
            cluster.call(cluster.sender, f"close {self.name}", self._close)
        else:
            cluster.call(cluster.receiver, f"leave {self.name}", self._leave)

    async def _close(self, call):
        async with self._opening:
            sender, self._sender = self._sender, None
            if sender is not None:
                end = self._new(None)
                end.is_optional = self._may_miss_ends
                try:
                    await sender.__aexit__(None)
                except BaseException:
                    end.is_optional = end.is_adrift = True
                    raise

    async def _leave(self, call):
        receiver, self._receiver = self._receiver, None
        if receiver is not None:
            self._excuse_ends()
            await receiver.__aexit__(None)

    def _excuse_ends(self):
        self._may_miss_ends = True
        for sent in self.sent.values():
            sent.is_optional |= sent.nbytes is None

    def on_death(self, process, *, is_clean):
        super().on_death(process, is_clean=is_clean)
        self._excuse_ends()
        if process is self.cluster.sender:
            self._sender, self._opening = None, asyncio.Lock()
        if process is self.cluster.receiver:
            self._receiver = None

    async def tidy(self, node):
        if node is self.cluster.receiver.node:
            await self._leave(None)


class Versions(Traffic):
    _last_fetched = None

    def __init__(self, cluster, name):
        super().__init__(cluster, name)
        self._wanted = {}  # by call, the least version that it can end with

    async def _send(self, call, nbytes, mode, ttl, timeout):
        sent, mode = self._new(nbytes), mode.replace("lend", "copy")
        with self._sending(call, sent, mode, timeout) as array:
            await call.process.node.publish(
                self.name,
                array,
                version=sent.number,
                keep=self.cluster.world.random.choice([1, 2]),
                mode=mode,
                timeout=timeout,
            )

    def _newest(self):
        return max((n for n, s in self.sent.items() if s.returned and not s.is_optional), default=0)

    async def _receive(self, call, out, timeout):
        exact = max(len(self.sent), 1)
        asked = self.cluster.world.random.choice(
            [{}, {"after": self._last_fetched}, {"version": exact}]
        )
        self._wanted[call] = asked.get("version") or (asked.get("after") or 0) + 1
        newest = self._newest()
        try:
            version, value = await call.process.node.fetch(
                self.name, src=self.cluster.source, out=out, timeout=timeout, **asked
            )
        except tx.NotFoundError:
            assert "version" in asked and len(self.sent) > exact, "the version is still kept"
        else:
            assert self._identify(value, out).number == version == asked.get("version", version)
            assert version >= self._wanted[call]
            is_newest = version >= newest or self.sent[newest].is_optional
            assert is_newest or "version" in asked, f"{version} was fetched after {newest} was out"
            self._last_fetched = version
        finally:
            del self._wanted[call]

    def act(self, choice):
        self.send(READ, "copy", None, None)

    def check_at_rest(self):
        super().check_at_rest()
        assert all(least > self._newest() for least in self._wanted.values()), "a fetch hangs"

    def drain(self):
        return False

    def check_drained(self):
        pass

    async def tidy(self, node):
        if node is self.cluster.sender.node:
            await node.unpublish(self.name)
