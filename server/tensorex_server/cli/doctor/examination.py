"""Tries each transport between two child processes, and prints the findings.

The children can neither hang this process nor outlive it. They are siblings, as real workers are,
because Yama's usual rule would let a parent read its child.
"""

from __future__ import annotations

import json
import secrets
import signal
import socket
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

from rich.table import Column, Table

from tensorex.errors import DeadlineExceededError, TensorexError, UnavailableError
from tensorex.quantities import format_size
from tensorex.quoting import printable
from tensorex_client.cli.console import plain_console, plain_table
from tensorex_server.cli.children import START_SECONDS, Child
from tensorex_server.cli.doctor.facts import Facts, machine_facts

_MODULE = "tensorex_server.cli.doctor.end"
_COMMAND_FOLLOWS = ", run: "
_GPU = "cuda:{index} is {name}, at {pci}"


class WorkerProcess(Child):
    exit_seconds = 2.0  # a process that is stuck in a driver cannot be killed, and is left behind

    def __init__(self, role: str, token: str) -> None:
        self._role = role
        # Replies go back through its standard input, since libraries print to the other two.
        self._socket, theirs = socket.socketpair()
        with theirs:  # closed here, so that the child's death closes the connection
            super().__init__(_MODULE, role, token=token, stdin=theirs.fileno())

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        self._socket.close()

    def ask(self, deadline: float, order: str, **arguments: Any) -> dict[str, Any]:
        """Have it call a method of its `ChildWorker`. After an error it is of no further use."""
        try:
            self._socket.settimeout(max(deadline - time.monotonic(), 1e-3))
            self._socket.sendall(json.dumps([order, arguments]).encode() + b"\n")
            with self._socket.makefile("rb") as replies:
                reply = replies.readline()
        except TimeoutError:
            raise DeadlineExceededError(
                f"the {self._role} did not {order} in time: on a busy machine raise --timeout, "
                "and otherwise see `dmesg` for a driver that hangs"
            ) from None
        except ConnectionError:
            reply = b""
        if not reply.endswith(b"\n"):
            self.await_exit()
            raise UnavailableError(self.exit_report() or f"the {self._role} hung up")
        return dict(json.loads(reply))

    def exit_report(self) -> str | None:
        if (status := self.process.poll()) is None:
            return None
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"the {self._role} died ({cause}): {self.last_line()}"


@dataclass
class Finding:
    works: bool = False
    reason: str | None = None  # why not, and the remedy
    facts: Facts = field(default_factory=dict)


class _RefusedError(Exception):
    """A child says why the transport does not work, and is fit to try the next."""


def examine(names: Iterable[str], seconds: float) -> dict[str, Finding]:
    """Raises only if the children cannot start at all."""
    findings = {name: Finding(facts=machine_facts(name)) for name in names}
    waiting = list(findings)
    while waiting:  # a transport that hangs or crashes costs a pair, and not the others' turns
        token = secrets.token_urlsafe()
        with WorkerProcess("sender", token) as sender, WorkerProcess("receiver", token) as receiver:
            deadline = time.monotonic() + max(seconds, START_SECONDS)
            sender.ask(deadline, "load")
            receiver.ask(deadline, "load")
            with suppress(TensorexError):
                while waiting:
                    name = waiting.pop(0)
                    _take_turn(name, findings[name], sender, receiver, time.monotonic() + seconds)
    return findings


def _take_turn(
    name: str, finding: Finding, sender: WorkerProcess, receiver: WorkerProcess, deadline: float
) -> None:
    """Raises if the children are of no further use."""
    try:
        try:
            _transfer(name, finding.facts, sender, receiver, deadline)
        except _RefusedError as refusal:
            finding.reason = str(refusal)
        receiver.ask(deadline, "stop")
        sender.ask(deadline, "stop")
    except TensorexError as error:
        # The survivor of a crash knows only that its peer is gone.
        finding.reason = sender.exit_report() or finding.reason or str(error)
        raise
    finding.works = finding.reason is None


def _transfer(
    name: str, facts: Facts, sender: WorkerProcess, receiver: WorkerProcess, deadline: float
) -> None:
    def ask(child: WorkerProcess, order: str, **arguments: Any) -> dict[str, Any]:
        reply = child.ask(deadline, order, **arguments)
        facts.update(reply.get("facts", {}))
        if "reason" in reply:
            raise _RefusedError(reply["reason"])
        return reply

    def move(*, on_gpu: bool) -> None:
        ask(receiver, "receive", digest=ask(sender, "send", on_gpu=on_gpu)["digest"], on_gpu=on_gpu)

    start = partial(ask, order="start", transport=name)
    start(receiver, peers={"sender": start(sender, peers={})["address"]})
    if name == "cuda_ipc":
        ask(receiver, "load_cuda")
    move(on_gpu=name == "cuda_ipc")
    if name == "rdma":
        try:
            ask(receiver, "load_cuda")
        except _RefusedError as refusal:
            facts["gpudirect"] = [f"GPUDirect was not tried: {refusal}"]
            return
        try:
            move(on_gpu=True)
        except _RefusedError as refusal:
            raise _RefusedError(f"host tensors cross, but GPU tensors do not: {refusal}") from None


def print_report(findings: dict[str, Finding], *, is_well: bool, as_json: bool) -> None:
    if as_json:
        transports = {name: asdict(finding) for name, finding in findings.items()}
        print(json.dumps({"ok": is_well, "transports": transports}, indent=2))
        return
    table = plain_table(
        Column("transport", no_wrap=True),
        Column("works", no_wrap=True),
        Column("details", overflow="fold"),
    )
    commands = []  # the table would fold them, and they are to be copied
    for name, finding in findings.items():
        reason, _, command = (finding.reason or "").partition(_COMMAND_FOLLOWS)
        if command:
            reason += ", run the command below"
            commands.append(printable(command))
        lines = filter(None, [reason, *_sentences(finding.facts)])
        table.add_row(name, "yes" if finding.works else "no", "\n".join(map(printable, lines)))
    console = plain_console()
    console.print(table)
    if (rdma := findings.get("rdma")) and rdma.facts["nics"]:
        console.print(_nic_table(rdma.facts))
    for command in commands:
        console.print(command, soft_wrap=True)


def _nic_table(facts: Facts) -> Table:
    titles = ("NIC", "link", "Gb/s", "GID", "nearest GPU")
    table = plain_table(*(Column(title, overflow="fold") for title in (*titles, "used")))
    visible = {gpu["pci"]: f"cuda:{gpu['index']}" for gpu in facts.get("gpus", [])}
    for nic in facts["nics"]:
        rate, gpu = nic["gigabits_per_second"], nic["nearest_gpu"]
        table.add_row(
            printable(f"{nic['name']}:{nic['port']}"),
            nic["link"],
            "down" if rate is None else f"{rate:g}",
            f"{nic['gid_index']} ({nic['gid']})" if "gid" in nic else "",
            visible.get(gpu, gpu or ""),
            printable(f"{'yes' if nic['used'] else 'no'}: {nic['reason']}"),
        )
    return table


def _sentences(facts: Facts) -> Iterator[str]:
    if "ptrace_scope" in facts:
        scope = facts["ptrace_scope"]
        yield f"kernel.yama.ptrace_scope: {'absent' if scope is None else scope}"
    yield from facts.get("warnings", [])
    if "memlock_bytes" in facts:
        if (limit := facts["memlock_bytes"]) is None:
            yield "ulimit -l: unlimited"
        else:
            lifted = "" if facts["memlock_applies"] else ", which CAP_IPC_LOCK lifts"
            yield f"ulimit -l: {format_size(limit)}{lifted}"
    if "staging" in facts:
        yield facts["staging"]
    yield from (f"{name}={value}" for name, value in facts.get("variables", {}).items())
    if "cupy" in facts:
        yield f"CuPy: {facts['cupy']}"
    if "gpus" in facts:
        yield f"driver: for CUDA up to {facts['driver_cuda']}"
        yield from (_GPU.format(**gpu) for gpu in facts["gpus"])
    yield from facts.get("gpudirect", [])
