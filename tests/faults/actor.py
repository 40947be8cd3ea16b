"""The inside of a forked process: one worker or client, which does as its pipe says."""

import asyncio
import logging
import os
import sys
import threading
import time
from contextlib import AsyncExitStack

import numpy as np
import numpy.random  # once, and not in every child
import uvloop

from tensorex import Worker, connect
from tests import harness
from tests.faults.phases import PHASES
from tests.harness import assert_nothing_held, assert_same, noise
from tests.media import open_medium

NAME = "x"  # of the transfer that is interrupted
STRUCK = "struck"


def numbered(number, nbytes):
    value = noise(nbytes, seed=number)
    value[0] = number
    return value


class Actor:
    """Each public coroutine is a command."""

    def __init__(self, case, medium, pipe, released):
        self._case, self._medium, self._pipe, self._released = case, medium, pipe, released
        self._opened, self._ends, self._channel = asyncio.Event(), AsyncExitStack(), None
        self._tasks, self._results = {}, []
        self._writing, self._striking = threading.Lock(), threading.Lock()
        self._has_struck = False

    async def serve(self):
        asyncio.get_running_loop().add_reader(self._pipe, self._take_order)
        await asyncio.Future()

    def _take_order(self):
        number, command, arguments = self._pipe.recv()
        self._tasks[number] = asyncio.create_task(self._obey(number, command, arguments))

    async def _obey(self, number, command, arguments):
        try:
            if command not in ("open", "arm", "cancel"):
                await self._opened.wait()
            result = await getattr(self, command)(*arguments)
        except (Exception, asyncio.CancelledError) as error:
            result = error
        self._report(number, result)
        del self._tasks[number]

    def _report(self, number, result):
        with self._writing:
            self._pipe.send((number, result, time.monotonic()))

    async def cancel(self, number):
        if task := self._tasks.get(number):
            task.cancel()

    async def open(self, name, settings):
        """A client has no name."""
        settings["transports"] = self._medium.transports(self._case.transport)
        self._node = await (Worker(name, **settings) if name else connect(**settings))
        self._opened.set()

    async def close(self):
        await self._node.close()

    async def arm(self, signal):
        """At the case's phase, signal this process. With no signal, stand still until released."""

        def strike():
            with self._striking:  # a transport's threads all stop here
                if not self._has_struck:
                    self._has_struck = True
                    self._report(STRUCK, None)
                    os.kill(os.getpid(), signal) if signal else self._released.wait()

        PHASES[self._case.role][self._case.phase].hook(strike)

    async def signal(self, signal):
        os.kill(os.getpid(), signal)

    async def call(self, method, options):
        return await getattr(self._node, method)(**options)

    async def until(self, check, *arguments):
        while not check(await self._node.stats(), *arguments):
            await asyncio.sleep(0.02 * harness.SLOW)

    async def holds_nothing(self):
        await assert_nothing_held(self._node)

    async def carried(self):
        return dict((await self._node.stats()).bytes_received)

    async def send_aside(self, name, to, nbytes):
        await self._node.send(name, self._medium.place(numbered(0, nbytes)), to=to)

    async def receive_aside(self, name):
        return self._keep(await self._node.recv(name, src="c", **self._medium.landing))

    async def send(self, number, nbytes):
        node, kind, value = (
            self._node,
            self._case.kind,
            self._medium.place(numbered(number, nbytes)),
        )
        try:
            if kind == "fetch":
                await node.publish(NAME, value, version=number)
            elif kind == "channel":
                await (await self._end(node.sender, to="b")).send(value)
            else:
                await node.send(NAME, value, to="b", mode="lend" if kind == "lent" else "copy")
        finally:
            self._scribble(value)  # it is the caller's again, however the call ended

    async def receive(self, newest, nbytes):
        """The number of the next value, whose every byte has been checked."""
        node, kind, landing = self._node, self._case.kind, self._medium.landing
        if kind == "fetch":
            return self._keep((await node.fetch(NAME, src="a", after=newest, **landing))[1])
        if kind == "channel":
            return self._keep(await (await self._end(node.receiver, src="a")).recv(**landing))
        if kind == "lent":
            landing = {"out": self._medium.place(np.zeros(nbytes, np.uint8))}
        return self._keep(await node.recv(NAME, src="a", **landing))

    async def _end(self, make, **peer):
        self._channel = self._channel or await self._ends.enter_async_context(make(NAME, **peer))
        return self._channel

    async def leave_channel(self):
        await self._ends.aclose()

    def _keep(self, result):
        got = self._medium.fetch(result)
        assert_same(got, numbered(int(got[0]), got.nbytes))
        self._results.append((result, got))
        return int(got[0])

    async def check_results(self):
        for result, was in self._results:
            assert_same(self._medium.fetch(result), was)
        if self._medium.device:
            assert not self._medium.cuda.faults, self._medium.cuda.faults

    async def overwrite_results(self):
        for result, _ in self._results:
            self._scribble(result)

    def _scribble(self, tensor):
        self._medium.write(tensor, np.zeros(tensor.shape, np.uint8))


def act(case, role, pipe, released, log):
    """Never returns."""
    os.dup2(log.fileno(), 1)
    os.dup2(log.fileno(), 2)
    # pytest's own would keep these from the log.
    sys.stdout = sys.stderr = sys.__stderr__
    sys.unraisablehook, threading.excepthook = sys.__unraisablehook__, threading.__excepthook__
    logging.basicConfig(level="INFO", format="%(asctime)s %(levelname)s %(message)s", force=True)
    with open_medium("simulated" if case.transport == "cuda_ipc" else "host") as medium:
        run = uvloop.run if role.endswith("daemon") else asyncio.run
        run(Actor(case, medium, pipe, released).serve())
