"""Rounds of blocking calls that Ctrl-C ends at a random moment. They run in a `Program`."""

import os
import random
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from functools import partial

import numpy as np

import tensorex as tx
from tests.harness import BULK, assert_same, noise

ROUNDS = 20
PROMPTLY = 3  # seconds
# Another process, since a thread of this one could signal only when it had the GIL.
KEYBOARD = """
import os, signal, sys, time
for line in sys.stdin:
    time.sleep(float(line))
    os.kill(os.getppid(), signal.SIGINT)
"""


class Rounds(ExitStack):
    def __init__(self, through, seed):
        super().__init__()
        enter, self.dice, self.through = self.enter_context, random.Random(seed), through
        self.keyboard = enter(
            subprocess.Popen([sys.executable, "-Sc", KEYBOARD], stdin=subprocess.PIPE)
        )
        self.a = enter(tx.blocking.Worker("a", memory=2 * BULK, linger=0))
        self.b = enter(tx.blocking.Worker("b", peers={"a": self.a.address}))
        if through == "clients":
            self.a, self.b = (enter(tx.blocking.connect(node.address)) for node in (self.a, self.b))
        self.slowest = 0

    def interrupt(self, calls):
        """Make the calls, of which the last never ends. Returns the results of those that did."""
        results, delay = [], 10 ** self.dice.uniform(-4.5, -1.5)
        due = time.monotonic() + delay
        with suppress(KeyboardInterrupt):
            os.write(self.keyboard.stdin.fileno(), b"%f\n" % delay)
            for call, argument, out in calls:
                results.append(call(argument, out=out))
            raise AssertionError("the last call ended")
        self.slowest = max(self.slowest, time.monotonic() - due)
        assert self.slowest < PROMPTLY
        return results

    def values(self, count):
        size = partial(self.dice.choice, [16, 16, 16, 200_000, 500_000])
        return [noise(size(), self.dice.getrandbits(32)) for _ in range(count)]

    def read(self, offer, take):
        values = [*self.values(5), noise()]
        self.dice.shuffle(values)
        numbers = [offer(value) for value in values]
        outs = [np.zeros_like(value) for value in [*values, noise(16)]]
        calls = zip([take] * len(outs), [*numbers, 2**60], outs, strict=True)
        taken = len(self.interrupt(list(calls)))
        outs[taken][:] = 0
        rest = [np.zeros_like(value) for value in values[taken:]]
        for number, out in zip(numbers[taken:], rest, strict=True):
            take(number, out=out)
        assert_same(outs[:taken] + rest, values)
        assert not outs[taken].any(), "it was written after its call had ended"

    def recv(self):
        def take(_, out):
            return self.b.recv("x", src="a", out=out, timeout=20)

        for _ in range(ROUNDS):
            self.read(partial(self.a.send, "x", to="b"), take)

    def channel(self):
        with self.a.sender("c", to="b") as sender, self.b.receiver("c", src="a") as receiver:
            for _ in range(ROUNDS):
                self.read(sender.send, lambda _, out: receiver.recv(out=out, timeout=20))

    def fetch(self):
        versions = iter(range(2**60))

        def offer(value):
            self.a.publish("v", value, version=(version := next(versions)), keep=6)
            return version

        def take(version, out):
            return self.b.fetch("v", src="a", version=version, out=out, timeout=20)

        for _ in range(ROUNDS):
            self.read(offer, take)
            self.a.unpublish("v")

    def write(self, mode):
        """Only three are asked for, so a later one waits: for room, or for its receiver."""
        values = [*self.values(3), noise(seed=1), noise(seed=2), noise(seed=3)]
        copies = [value.copy() for value in values]
        ask = partial(self.b.recv, "x", src="a", timeout=20, wait=False)
        asked = [ask() for _ in range(3)]

        def send(value, out):
            return self.a.send("x", value, to="b", mode=mode)

        sent = len(self.interrupt([(send, copy, None) for copy in copies]))
        copies[sent][:] = 0
        end = self.a.send("x", None, to="b", wait=False)
        got = []
        while (value := (asked.pop(0) if asked else ask()).result()) is not None:
            got.append(value)
        assert all(future.cancel() for future in asked)
        end.result()
        in_doubt = mode == "lend" or self.through == "clients"
        assert sent <= len(got) <= sent + in_doubt, (sent, len(got))
        assert_same(got, values[: len(got)])

    def send(self):
        for _ in range(ROUNDS):
            self.write("copy")

    def lend(self):
        for _ in range(ROUNDS):
            self.write("lend")

    def run(self):
        for calls in (self.recv, self.channel, self.fetch, self.send, self.lend):
            calls()
        self.a.flush(timeout=20)
        for node in (self.a, self.b):
            while (stats := node.stats()).buffered_bytes or stats.waiters or stats.leases:
                time.sleep(0.005)
