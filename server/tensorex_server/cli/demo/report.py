"""Tries each transport in turn, and prints the table."""

from __future__ import annotations

from pathlib import Path

import uvloop
from rich.console import Console
from rich.table import Column, Table

from tensorex.errors import FailedPreconditionError, TensorexError
from tensorex.transports import TRANSPORTS, preference
from tensorex.v1.worker_pb2 import MEMORY_HOST
from tensorex_client.cli.console import figures, plain_console, plain_table
from tensorex_client.cli.files.flattening import Tensors
from tensorex_client.cli.terminal import printable
from tensorex_server.cli.demo.trial import Trial, load_tensors, make_tensors, run_trial, total_bytes

HOST_TRANSPORTS = [name for name in TRANSPORTS if name in preference(MEMORY_HOST, to_gpu=False)]
LEGEND = """\
A round runs from send to the end of recv: client > daemon > daemon > client,
all three hops on that transport. The first touches fresh memory. Warm is the
best later one, and gives the speed unless the first was too slow to repeat.
The path is what stats() counted: a small value goes in a control message."""

Outcome = Trial | TensorexError


def run_demo(path: Path | None) -> None:
    """Raises if a transport that should work here fails, or if none is available."""
    tensors = make_tensors() if path is None else load_tensors(path)
    nbytes = total_bytes(tensors)
    console = plain_console()
    origin = "made up" if path is None else f"from {printable(str(path))}"
    console.print(f"{len(tensors)} tensors, {nbytes / 1e6:,.1f} MB, {origin}", soft_wrap=True)
    outcomes = uvloop.run(_try_each(tensors, console))
    console.print(_table(outcomes, nbytes))
    console.print(LEGEND, style="dim")
    for name, outcome in outcomes.items():
        if not isinstance(outcome, Trial | FailedPreconditionError):
            raise outcome.reworded(f"{name} failed: {outcome}")
    if not any(isinstance(outcome, Trial) for outcome in outcomes.values()):
        raise FailedPreconditionError("no transport is available here")


async def _try_each(tensors: Tensors, console: Console) -> dict[str, Outcome]:
    outcomes: dict[str, Outcome] = {}
    for name in HOST_TRANSPORTS:
        with console.status(f"Moving them over {name}"):
            try:
                outcomes[name] = await run_trial(name, tensors)
            except TensorexError as error:
                outcomes[name] = error
    return outcomes


def _table(outcomes: dict[str, Outcome], nbytes: int) -> Table:
    result = Column("result", overflow="fold")
    table = plain_table(
        Column("transport", no_wrap=True), *figures("first", "warm", "GB/s"), result
    )
    for name, outcome in outcomes.items():
        if isinstance(outcome, Trial):
            first, warm = outcome.first_seconds, outcome.warm_seconds
            speed = f"{nbytes / (warm or first) / 1e9:.2f}"
            verdict = f"identical, path {' + '.join(outcome.carriers) or 'none'}"
            table.add_row(name, _milliseconds(first), _milliseconds(warm), speed, verdict)
        elif isinstance(outcome, FailedPreconditionError):
            reason = str(outcome).removeprefix(f"{name} is unavailable: ")
            table.add_row(name, "-", "-", "-", f"unavailable: {printable(reason)}", style="dim")
        else:
            table.add_row(name, "-", "-", "-", f"FAILED: {printable(str(outcome))}", style="red")
    return table


def _milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e3:,.0f} ms"
