"""Where Slurm put each task of a step."""

from __future__ import annotations

import os
import re

from tensorex.errors import InvalidArgumentError
from tensorex.names import WorkerName
from tensorex.net.addresses import Address, parse_host
from tensorex.quoting import quoted
from tensorex_server.launchers.launch import MAX_TASKS, Roster, number, variable

# Steps that share a node get different blocks of ports, all below the kernel's ephemeral ones.
FIRST_PORT, PORTS_PER_BLOCK, BLOCKS, BLOCKS_PER_STEP = 20000, 128, 97, 37

_SPAN = r"[0-9]{1,9}(?:-[0-9]{1,9})?"
_NODES = rf"(?:[^\[\],]|\[{_SPAN}(?:,{_SPAN})*\])+"
_REPEAT = re.compile(r"([1-9][0-9]{0,4})(?:\(x([1-9][0-9]{0,5})\))?")


def from_slurm(job: str, base_port: int | None) -> Roster:
    # A step may have only a part of its job's nodes.
    nodes = variable("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    shares = variable("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE")
    hosts, counts = expand_nodes(*nodes), expand_counts(*shares)
    if len(hosts) != len(counts):
        raise InvalidArgumentError(
            f"{nodes.name} has {len(hosts)} nodes, but {shares.name} has counts for {len(counts)}"
        )
    seats = _seats(counts)
    rank = number(
        f"SLURM_PROCID, given {shares.name},", os.environ["SLURM_PROCID"], 0, len(seats) - 1
    )
    for name, expected in zip(("SLURM_NODEID", "SLURM_LOCALID"), seats[rank], strict=True):
        if (found := os.environ.get(name)) and found != str(expected):
            raise InvalidArgumentError(
                f"{name} is {quoted(found)}, but SLURM_PROCID, {shares.name} and "
                f"SLURM_DISTRIBUTION make it {expected}: use `srun --distribution=block`"
            )
    base = number(*_base_port(base_port), 1, 65536 - max(counts))
    tasks = {
        WorkerName(job, 0, str(task)): Address(hosts[node], base + local)
        for task, (node, local) in enumerate(seats)
    }
    return Roster(WorkerName(job, 0, str(rank)), tasks)


def expand_nodes(what: str, text: str) -> list[str]:
    """'a[08-10,12],b' is a08, a09, a10, a12 and b. A name may have several brackets."""
    malformed = InvalidArgumentError(
        f"{what} must be a list of nodes, such as 'gpu[01-04,07],login', not {quoted(text)}"
    )
    if not re.fullmatch(rf"{_NODES}(?:,{_NODES})*", text):
        raise malformed
    hosts: list[str] = []
    for pattern in re.findall(_NODES, text):
        names = [""]
        for index, part in enumerate(re.split(r"[\[\]]", pattern)):
            endings = [] if index % 2 else [part]
            for span in part.split(",") if index % 2 else ():
                first, _, last = span.partition("-")
                numbers = range(int(first), int(last or first) + 1)
                if (
                    not numbers
                    or len(hosts) + len(names) * (len(endings) + len(numbers)) > MAX_TASKS
                ):
                    raise malformed
                endings += [str(each).zfill(len(first)) for each in numbers]
            names = [name + ending for name in names for ending in endings]
        hosts += names
    return [parse_host(f"each node in {what}", host) for host in hosts]


def expand_counts(what: str, text: str) -> list[int]:
    """'2(x3),1' is 2, 2, 2 and 1."""
    matches = [_REPEAT.fullmatch(part) for part in text.split(",")]
    runs = [(int(match[1]), int(match[2] or 1)) for match in matches if match]
    if len(runs) < len(matches) or sum(count * times for count, times in runs) > MAX_TASKS:
        raise InvalidArgumentError(
            f"{what} must be each node's number of tasks, such as '2(x3),1', not {quoted(text)}"
        )
    return [count for count, times in runs for _ in range(times)]


def _seats(counts: list[int]) -> list[tuple[int, int]]:
    """The node and the local id of each task, in the order of their ranks."""
    seats = [(node, local) for node, count in enumerate(counts) for local in range(count)]
    distribution = os.environ.get("SLURM_DISTRIBUTION", "")
    over_nodes = re.split("[:,]", distribution)[0].lower()
    if over_nodes in ("plane", "arbitrary") or over_nodes.startswith("plane="):
        raise InvalidArgumentError(
            f"SLURM_DISTRIBUTION must be block or cyclic, not {quoted(distribution)}"
        )
    return sorted(seats, key=lambda seat: seat[1]) if over_nodes == "cyclic" else seats


def _base_port(given: int | None) -> tuple[str, object]:
    if given is not None:
        return "`base_port`", given
    if chosen := os.environ.get("TENSOREX_BASE_PORT"):
        return "TENSOREX_BASE_PORT", chosen
    job, step = (
        number(name, os.environ.get(name) or 0, 0, 2**32)
        for name in ("SLURM_JOB_ID", "SLURM_STEP_ID")
    )
    block = (job + BLOCKS_PER_STEP * step) % BLOCKS
    return "the default `base_port`", FIRST_PORT + PORTS_PER_BLOCK * block
