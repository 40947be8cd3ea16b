"""The processes of one case. They are forked, so the process that makes them must use no gRPC."""

import ctypes
import multiprocessing
import os
import signal
import socket
import tempfile
import time
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from tests.faults.actor import STRUCK, act
from tests.harness import patience

FORK = multiprocessing.get_context("fork")
_PR_SET_PDEATHSIG = 1


def die_with_parent():
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class Cores:
    """A case holds one unless it is waiting, so that no delay is of the suite's own making."""

    def __init__(self, number):
        self._free, self._gate = FORK.Semaphore(number), FORK.Lock()

    def __enter__(self):
        with self._gate:  # or new cases would starve those that have waited
            self._free.acquire()

    def __exit__(self, *_):
        self._free.release()

    @contextmanager
    def lent_out(self):
        self._free.release()
        try:
            yield
        finally:
            self._free.acquire()


class Order:
    """A command that a process has been given."""

    def __init__(self, player, number, command):
        self._player, self._number, self._command = player, number, command

    def __str__(self):
        return f"the {self._player.role}'s {self._command}"

    def ends_within(self, seconds):
        return self._player.hears(self._number, seconds)

    def outcome(self):
        """What it returned or raised."""
        assert self.ends_within(patience()), f"{self} never ended"
        return self._player.reports[self._number][0]

    def result(self):
        assert not isinstance(self.outcome(), BaseException), f"{self} raised {self.outcome()!r}"
        return self.outcome()

    @property
    def ended(self):
        self.outcome()
        return self._player.reports[self._number][1]

    def cancel(self):
        self._player.do("cancel", self._number)
        return self.outcome()


class Player:
    """The outside of an `Actor`."""

    def __init__(self, case, role):
        self.role, self.reports, self.released = role, {}, FORK.Event()
        self.strike = Order(self, STRUCK, f"hook at {case.phase!r}")
        self._numbers, self._log = count(), tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        self._pipe, theirs = FORK.Pipe()

        def run():
            die_with_parent()
            act(case, role, theirs, self.released, self._log)

        self._process = FORK.Process(target=run)
        self._process.start()
        theirs.close()

    def start(self, command, *arguments):
        self._pipe.send((number := next(self._numbers), command, arguments))
        return Order(self, number, f"{command}{arguments}")

    def do(self, command, *arguments):
        return self.start(command, *arguments).result()

    def hears(self, number, seconds):
        deadline = time.monotonic() + seconds
        while number not in self.reports and self._pipe.poll(max(0, deadline - time.monotonic())):
            try:
                heard, *report = self._pipe.recv()
            except (EOFError, ConnectionResetError):
                break
            self.reports[heard] = report
        return number in self.reports

    def wait_until_stopped_by(self, number):
        status = os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        assert status.si_status == number, f"the {self.role} ended otherwise: {status}"

    def thaw(self):
        os.kill(self._process.pid, signal.SIGCONT)

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def end(self):
        self._process.kill()
        self._process.join()
        self._process.close()
        self._pipe.close()
        self._log.close()


class Cast(ExitStack):
    """Worker a sends to worker b, with or without clients. Worker c stands by."""

    def __init__(self, case):
        super().__init__()
        self._case, self.everyone, self.roles = case, [], {}
        self._addresses = {name: self._reserve_address() for name in "abc"}
        self._ends = ("sending_client", "receiving_client")
        self._workers = ("sending_daemon", "receiving_daemon")
        if not case.through_daemons:
            self._ends = self._workers = ("sender", "receiver")
        for role in dict.fromkeys([*self._workers, *self._ends, "bystander"]):
            self.roles[role] = self.fork(role)

    a = property(lambda self: self.roles[self._workers[0]])
    b = property(lambda self: self.roles[self._workers[1]])
    c = property(lambda self: self.roles["bystander"])
    sender = property(lambda self: self.roles[self._ends[0]])
    receiver = property(lambda self: self.roles[self._ends[1]])

    def _reserve_address(self):
        """The port stays bound, so that no other case takes it while its worker is dead."""
        sock = self.enter_context(socket.socket())
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{sock.getsockname()[1]}"

    def fork(self, role):
        self.everyone.append(player := Player(self._case, role))
        self.callback(player.end)
        return player

    def open(self, player, *, elsewhere=False):
        name = "c" if player is self.c else "a" if player.role.startswith("send") else "b"
        if player.role.endswith("client"):
            return player.start("open", None, {"address": self._addresses[name]})
        peers = {peer: self._addresses[peer] for peer in "ab"}
        listen = self._reserve_address() if elsewhere else self._addresses[name]
        return player.start("open", name, {"listen": listen, "peers": peers, "linger": 0})

    def logs(self):
        return "".join(f"\n--- {player.role}\n{player.log}" for player in self.everyone)
