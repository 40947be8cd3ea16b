"""`tensorex demo`: moves tensors through two daemons on each transport, and checks them."""

from __future__ import annotations

import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import ml_dtypes
import numpy as np
import uvloop
from numpy.typing import NDArray
from rich.console import Console
from rich.table import Column, Table

from tensorex.errors import FailedPreconditionError, TensorexError
from tensorex.memory.allocator import SMALL_BYTES
from tensorex.quantities import GIB, MIB
from tensorex.quoting import printable
from tensorex.transports import TRANSPORTS, preference
from tensorex.v1.worker_pb2 import MEMORY_HOST
from tensorex_client.cli.console import figures, plain_console, plain_table
from tensorex_client.cli.files.formats import FORMATS
from tensorex_client.cli.files.meter import Meter
from tensorex_client.cli.files.safetensors import Tensors
from tensorex_client.client import Client
from tensorex_server.cli.children import START_SECONDS, ChildDaemon

_COMPARED_BYTES = MIB  # at a time, as a comparison allocates as much again
BATCH_BYTES = GIB  # every hop holds a copy, so a large file goes as several values
MAX_ROUNDS = 4
ROUNDS_SECONDS = 3.0  # no third round starts after this long
SLOW_ROUND_SECONDS = 8.0  # a first round this long is not repeated
HOST_TRANSPORTS = [name for name in TRANSPORTS if name in preference(MEMORY_HOST, to_gpu=False)]
LEGEND = """\
A round runs from send to the end of recv: client > daemon > daemon > client,
all three hops on that transport. The first touches fresh memory. Warm is the
best later one, and gives the speed unless the first was too slow to repeat.
The path is what stats() counted: a small value goes in a control message."""


def load_tensors(path: Path) -> Tensors:
    return dict(cast(Tensors, FORMATS[".safetensors"].load(path, Meter())))  # with no metadata


def make_tensors() -> Tensors:
    """Random weights in the shape of a small model, in several dtypes."""
    random, width = np.random.default_rng(), 1024
    tensors: Tensors = {"embedding": random.random((4 * width, width), np.float32)}
    for layer, dtype in enumerate((np.float32, np.float16, ml_dtypes.bfloat16) * 2):
        for name, shape in (("weight", (width, width)), ("bias", (width,))):
            tensors[f"layers.{layer}.{name}"] = random.random(shape, np.float32).astype(dtype)
    return tensors


def total_bytes(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def split(tensors: Tensors, limit: int) -> list[Tensors]:
    """Batches of at most `limit` bytes. A larger tensor is a batch of its own."""
    batches: list[Tensors] = []
    bytes_left = -1
    for name, tensor in tensors.items():
        if tensor.nbytes > bytes_left:
            batches.append({})
            bytes_left = limit
        batches[-1][name] = tensor
        bytes_left -= tensor.nbytes
    return batches


def differences(sent: Tensors, received: Tensors) -> list[str]:
    """The names that are missing, extra, or changed in dtype, shape or any bit."""
    changed = [name for name in sent if name in received and not _same(sent[name], received[name])]
    return sorted(sent.keys() ^ received.keys()) + changed


def _same(left: NDArray[Any], right: NDArray[Any]) -> bool:
    if (left.dtype, left.shape) != (right.dtype, right.shape):
        return False
    # As bytes, because a NaN differs from itself and -0.0 equals 0.0.
    ours, theirs = (tensor.reshape(-1).view(np.uint8) for tensor in (left, right))
    spans = (slice(at, at + _COMPARED_BYTES) for at in range(0, left.nbytes, _COMPARED_BYTES))
    return all(np.array_equal(ours[span], theirs[span]) for span in spans)


@dataclass(frozen=True)
class Trial:
    first_seconds: float
    warm_seconds: float | None  # the best of the later rounds, if there were any
    carriers: tuple[str, ...]  # the transports between the daemons, as `stats()` counted them


async def run_trial(transport: str, tensors: Tensors) -> Trial:
    """Raises FailedPreconditionError if this machine rules the transport out."""
    batches = split(tensors, BATCH_BYTES)
    memory = max(map(total_bytes, batches)) + GIB  # the descriptor counts too
    async with _two_clients(transport, memory) as (sender, receiver):
        rounds: list[float] = []
        while _wants_another(rounds):
            rounds.append(sum([await _move(sender, receiver, batch) for batch in batches]))
        counted = +Counter((await receiver.stats()).bytes_received)
    sizes = [total_bytes(batch) for batch in batches] * len(rounds)
    # Small batches travel inline, in control messages, which begin on gRPC and move to a wire.
    small = sum(size for size in sizes if size <= SMALL_BYTES)
    on_grpc = min(counted["grpc"], small)
    expected = Counter({"grpc": on_grpc}) + Counter({transport: sum(sizes) - on_grpc})
    if counted != expected:
        raise TensorexError(f"stats() counted the bytes as {dict(counted)}, not {dict(expected)}")
    return Trial(rounds[0], min(rounds[1:], default=None), tuple(counted))


def _wants_another(rounds: list[float]) -> bool:
    allowed = SLOW_ROUND_SECONDS if len(rounds) == 1 else ROUNDS_SECONDS
    return len(rounds) < MAX_ROUNDS and sum(rounds) < allowed


@asynccontextmanager
async def _two_clients(transport: str, memory: int) -> AsyncIterator[tuple[Client, Client]]:
    token = secrets.token_urlsafe()
    flags = ("--transports", transport, "--memory", str(memory))
    async with AsyncExitStack() as stack:
        daemons = [
            stack.enter_context(ChildDaemon(name, *flags, token=token))
            for name in ("sender", "receiver")
        ]
        sender, receiver = [
            await stack.enter_async_context(
                Client(
                    await daemon.address(),
                    token=token,
                    insecure=False,
                    transports=[transport],
                    connect_timeout=START_SECONDS,
                )
            )
            for daemon in daemons
        ]
        await receiver.add_peer(sender.name, sender.address)
        # The daemons meet now, so that the first round times only the tensors.
        await sender.send("greeting", None, to=receiver.name)
        await receiver.recv("greeting", src=sender.name)
        yield sender, receiver


async def _move(sender: Client, receiver: Client, batch: Tensors) -> float:
    start = time.perf_counter()
    await sender.send("tensors", batch, to=receiver.name)
    received = await receiver.recv("tensors", src=sender.name)
    seconds = time.perf_counter() - start
    if wrong := differences(batch, received):
        raise TensorexError(f"{len(wrong)} tensors arrived changed, the first being {wrong[0]!r}")
    await sender.flush()
    return seconds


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
