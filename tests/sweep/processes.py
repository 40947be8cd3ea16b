"""The actors' processes, as the test sees them."""

import json
import os
import time
from contextlib import suppress

from tests.harness import Process, patience
from tests.sweep.cases import TOPOLOGIES

ROLES = (*TOPOLOGIES["two_daemons"], "network")
START = (
    "from tests.sweep import clock; clock.install(); from tests.sweep import actor; actor.main()"
)
LONGEST_WAIT = 0.5  # seconds, for rest


class ActorProcess(Process):
    def __init__(self):
        super().__init__("-c", START)

    def ask(self, command, *arguments):
        self.tell(json.dumps([command, arguments]))
        answer = json.loads(self.read_line(2 * patience()))
        assert "error" not in answer, f"{command} failed:\n{answer['error']}"
        return answer["result"]

    def is_busy(self):
        """Whether any of its threads runs, or waits for a core or for memory."""
        threads = f"/proc/{self.popen.pid}/task"
        for thread in os.listdir(threads):
            with suppress(FileNotFoundError, ProcessLookupError):
                with open(f"{threads}/{thread}/stat", "rb", buffering=0) as stat:
                    if stat.read(256).rpartition(b") ")[2][:1] in (b"R", b"D"):
                        return True
        return False


def wait_for_rest(processes):
    """Wait until every thread sleeps. Unlike a fixed pause, this holds on a loaded machine.

    It looks twice, since a thread may wake one that was already seen asleep. A wrong answer only
    moves the moment at which a call is ended, and the rules hold for every moment.
    """
    deadline, quiet = time.monotonic() + LONGEST_WAIT, 0
    while quiet < 2 and time.monotonic() < deadline:
        if any(process.is_busy() for process in processes):
            quiet = 0
            time.sleep(0.0003)
        else:
            quiet += 1
