"""Gives each transport its turn between two child processes."""

from __future__ import annotations

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tensorex.errors import TensorexError
from tensorex_server.cli.demo.daemons import START_SECONDS
from tensorex_server.cli.doctor.facts import Facts, machine_facts
from tensorex_server.cli.doctor.pair import Child, pair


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
        with pair() as children:
            deadline = time.monotonic() + max(seconds, START_SECONDS)
            for child in children:
                child.ask(deadline, "load")
            with suppress(TensorexError):
                while waiting:
                    name = waiting.pop(0)
                    _take_turn(name, findings[name], children, time.monotonic() + seconds)
    return findings


def _take_turn(name: str, finding: Finding, children: tuple[Child, Child], deadline: float) -> None:
    """Raises if the children are of no further use."""
    sender, receiver = children
    try:
        try:
            _transfer(name, finding.facts, sender, receiver, deadline)
        except _RefusedError as refusal:
            finding.reason = str(refusal)
        receiver.ask(deadline, "stop")
        sender.ask(deadline, "stop")
    except TensorexError as error:
        # The survivor of a crash knows only that its peer is gone.
        finding.reason = sender.obituary() or finding.reason or str(error)
        raise
    finding.works = finding.reason is None


def _transfer(name: str, facts: Facts, sender: Child, receiver: Child, deadline: float) -> None:
    def ask(child: Child, order: str, **arguments: Any) -> dict[str, Any]:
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
