"""A channel, whose ends come and go."""

import asyncio

import tensorex as tx
from tests.model.cluster import INTERNAL
from tests.model.keyed import Keyed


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
