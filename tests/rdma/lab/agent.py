"""Runs inside a guest, as a script, and starts commands for the host.

Both directions carry one JSON object per line over a virtio serial port. The host sends the
operations "expose", "start" and "signal"; the agent sends the events "ready", "output" and "exit".
Every import here adds to the boot time.
"""

import codecs
import ctypes
import json
import os
import pwd
import select
import signal
import subprocess
import threading

_PIPE_SIZE = 1 << 16
_SYS_PIDFD_OPEN = 434


def pidfd_open(pid: int) -> int:
    """Pythons built against an old libc, such as conda's, lack `os.pidfd_open`."""
    fd = ctypes.CDLL(None, use_errno=True).syscall(_SYS_PIDFD_OPEN, pid, 0)
    if fd == -1:
        raise OSError(ctypes.get_errno(), "pidfd_open failed")
    return fd


class Agent:
    def __init__(self, port: int) -> None:
        self._requests = open(port, "rb", closefd=False)  # noqa: SIM115
        self._events = open(port, "wb", closefd=False)  # noqa: SIM115
        self._events_lock = threading.Lock()
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._running_lock = threading.Lock()

    def serve(self) -> None:
        self._send(event="ready")
        for line in self._requests:
            request = json.loads(line)
            getattr(self, request.pop("op"))(**request)

    def expose(self, paths: list[str]) -> None:
        """Let every user reach these folders. The changes stay in the guest's overlay."""
        for path in paths:
            while path != "/":
                mode = os.stat(path).st_mode
                if mode & 0o005 != 0o005:
                    os.chmod(path, mode | 0o005)
                path = os.path.dirname(path)

    def start(self, job: int, argv: list[str], env: dict[str, str], cwd: str, user: str) -> None:
        pipe, child_end = os.pipe()
        try:
            account = pwd.getpwnam(user)
            os.fchown(child_end, account.pw_uid, account.pw_gid)  # Lets it open /dev/stdout.
            process = subprocess.Popen(
                argv,
                cwd=cwd,
                env={"HOME": _make_home(account), "USER": user, "LOGNAME": user, **env},
                stdin=subprocess.DEVNULL,
                stdout=child_end,
                stderr=subprocess.STDOUT,
                user=account.pw_uid,
                group=account.pw_gid,
                extra_groups=[],
                start_new_session=True,
            )
        except (KeyError, OSError, ValueError) as error:
            self._send(event="output", job=job, text=f"cannot start {argv[0]}: {error}\n")
            self._send(event="exit", job=job, status=127)
            os.close(pipe)
            return
        finally:
            os.close(child_end)
        self._running[job] = process
        threading.Thread(target=self._follow, args=(job, process, pipe), daemon=True).start()

    def signal(self, job: int, number: int) -> None:
        with self._running_lock:
            if process := self._running.get(job):
                os.killpg(process.pid, number)

    def _follow(self, job: int, process: subprocess.Popen[bytes], pipe: int) -> None:
        # The end of the pipe is not the end of the command: its children may hold it open.
        ended = pidfd_open(process.pid)
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        watched = [pipe, ended]
        ready: list[int] = []
        while ended not in ready:
            ready = select.select(watched, [], [])[0]
            if pipe in ready:
                # One read empties the pipe, so nothing written before the exit is left behind.
                if data := os.read(pipe, _PIPE_SIZE):
                    self._send(event="output", job=job, text=decoder.decode(data))
                else:
                    watched.remove(pipe)
        with self._running_lock:
            # Leftover children would hold ports and memory that the next test needs.
            os.killpg(process.pid, signal.SIGKILL)
            del self._running[job]
        os.close(ended)
        os.close(pipe)
        self._send(event="exit", job=job, status=process.wait())

    def _send(self, **event: object) -> None:
        with self._events_lock:
            self._events.write(json.dumps(event).encode() + b"\n")
            self._events.flush()


def _make_home(account: pwd.struct_passwd) -> str:
    home = f"/run/lab-home/{account.pw_name}"
    os.makedirs(home, exist_ok=True)
    os.chown(home, account.pw_uid, account.pw_gid)
    return home


if __name__ == "__main__":
    (port_name,) = os.listdir("/sys/class/virtio-ports")
    Agent(os.open(f"/dev/{port_name}", os.O_RDWR)).serve()
