"""The host's end of the conversation with a guest's agent (see agent.py)."""

import itertools
import json
import socket
import struct
import threading
from contextlib import suppress

from .errors import LabError
from .process import GuestProcess
from .qemu import Machine, Qemu

_TIMEOUT_SECONDS = 60
_CONSOLE_LINES = 30


class Connection:
    """Boots a machine, sends it requests, and routes its events to their processes."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._jobs = itertools.count()
        self._processes: dict[int, GuestProcess] = {}
        self._send_lock = threading.Lock()
        self._boot_ended = threading.Event()
        self._lost: str | None = None

        self._socket, guest_end = socket.socketpair()
        # settimeout() would also limit the listener, which may rightly hear nothing for long.
        limit = struct.pack("ll", _TIMEOUT_SECONDS, 0)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
        with guest_end:
            self._qemu = Qemu(machine, guest_end)
        self._listener = threading.Thread(target=self._listen, name=machine.name, daemon=True)
        self._listener.start()

    def wait_for_boot(self, timeout: float) -> None:
        if not self._boot_ended.wait(timeout):
            raise LabError(self._describe("did not boot in time"))
        if self._lost is not None:
            raise LabError(self._lost)

    def send(self, op: str, **arguments: object) -> None:
        if self._lost is not None:
            raise LabError(self._lost)
        try:
            with self._send_lock:
                self._socket.sendall(json.dumps({"op": op, **arguments}).encode() + b"\n")
        except OSError as error:
            raise LabError(self._describe(f"takes no requests ({error})")) from error

    def start(
        self, argv: list[str], *, env: dict[str, str], cwd: str, user: str, echo: bool
    ) -> GuestProcess:
        job = next(self._jobs)
        process = GuestProcess(argv, lambda n: self.send("signal", job=job, number=n), echo)
        self._processes[job] = process
        self.send("start", job=job, argv=argv, env=env, cwd=cwd, user=user)
        return process

    def console(self) -> str:
        return self._machine.console.read_text(errors="replace")

    def close(self) -> None:
        self._qemu.stop()
        self._listener.join(_TIMEOUT_SECONDS)
        self._socket.close()

    def _listen(self) -> None:
        try:
            with suppress(ConnectionError), self._socket.makefile("rb") as lines:
                for line in lines:
                    if line.endswith(b"\n"):  # A dying guest can leave half a line.
                        self._dispatch(line)
        finally:
            self._lost = self._describe("has stopped")
            self._boot_ended.set()
            for process in list(self._processes.values()):
                process.on_lost(self._lost)

    def _dispatch(self, line: bytes) -> None:
        match json.loads(line):
            case {"event": "ready"}:
                self._boot_ended.set()
            case {"event": "output", "job": job, "text": text}:
                self._processes[job].on_output(text)
            case {"event": "exit", "job": job, "status": status}:
                self._processes.pop(job).on_exit(status)

    def _describe(self, problem: str) -> str:
        tail = "\n".join(self.console().splitlines()[-_CONSOLE_LINES:])
        return f"{self._machine.name} {problem}; its console ended with:\n{tail or '(nothing)'}"
