"""The soak's processes, across their lives."""

import asyncio
import json
import socket
import time
from contextlib import ExitStack

from tests.harness import Daemon, Process
from tests.soak.plan import HANG_SECONDS, MEMBERS, SETTINGS


class _Daemon(Daemon):
    COMMAND = ("-m", "tests.soak.daemon")


class Seat:
    """A place that one process after another fills."""

    def __init__(self, fleet, member, role):
        self._fleet, self.member, self.role = fleet, member, role
        self.process, self._life = None, 0

    def __str__(self):
        return f"{self.member.name} {self.role}"

    async def start(self):
        fleet, name = self._fleet, self.member.name
        self._life += 1
        if self.role == "daemon":
            flags = SETTINGS | {"listen": fleet.addresses[name], "peers": fleet.addresses}
            self.process = await asyncio.to_thread(
                _Daemon, name, env=fleet.env, transports=self.member.transports, **flags
            )
            return
        path = str(fleet.folder / f"{name}.jsonl")
        arguments = {"name": name, "addresses": fleet.addresses, "path": path, "life": self._life}
        arguments = json.dumps(arguments | fleet.options)
        self.process = Process("-m", "tests.soak.actor", arguments, env=fleet.env)
        assert await self.process.line(HANG_SECONDS) == "ready"

    def tell(self, *order):
        self.process.tell(json.dumps(order))

    async def ask(self, *order):
        self.tell(*order)
        return await self.process.line(HANG_SECONDS)

    def vacate(self):
        """Kill the process if it still runs, and file and return its log."""
        if self.process is None:
            return ""
        with self.process as process:
            self.process = None
            process.kill()
            log = process.stderr
        (self._fleet.folder / f"{self.member.name}-{self.role}-{self._life}.log").write_text(log)
        return log


class Fleet(ExitStack):
    def __init__(self, folder, **options):
        super().__init__()
        self.folder, self.options = folder, options
        self.env = {
            "XDG_CONFIG_HOME": str(folder),  # for a token of its own
            # Else glibc keeps tens of MiB of freed values, in which a leak could hide.
            "MALLOC_MMAP_THRESHOLD_": str(256 * 1024),
        }
        self.ports = [self._reserve_port() for _ in MEMBERS]
        self.addresses = {n: f"127.0.0.1:{p}" for n, p in zip(MEMBERS, self.ports, strict=True)}
        self.seats = [
            Seat(self, member, role)
            for member in MEMBERS.values()
            for role in (["daemon", "client"] if member.has_daemon else ["worker"])
        ]
        self.actors = [seat for seat in self.seats if seat.role != "daemon"]
        for seat in self.seats:
            self.callback(seat.vacate)

    def pids(self):
        """Of the processes that run now, by member."""
        running = [seat for seat in self.seats if seat.process is not None]
        return {
            name: [seat.process.popen.pid for seat in running if seat.member.name == name]
            for name in MEMBERS
        }

    async def visit(self, number):
        """Run one visitor to its end."""
        path = str(self.folder / "visitors.jsonl")
        arguments = {"visit": number, "addresses": self.addresses, "path": path} | self.options
        with Process("-m", "tests.soak.visitor", json.dumps(arguments), env=self.env) as process:
            deadline = time.monotonic() + HANG_SECONDS
            while (status := process.popen.poll()) is None and time.monotonic() < deadline:
                await asyncio.sleep(0.1)
            (self.folder / f"visitor-{number}.log").write_text(log := process.stderr)
        assert status == 0, f"visitor {number} ended with {status}, or None if it hung:\n{log}"

    def _reserve_port(self):
        """Bound but not listening, so that no stranger gets it while its worker is down."""
        sock = self.enter_context(socket.socket())
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind(("127.0.0.1", 0))
        return sock.getsockname()[1]
