"""Prints the findings, for a person or as JSON."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import asdict

from rich.table import Column

from tensorex.quantities import format_size
from tensorex_client.cli.styles import plain_console, plain_table
from tensorex_client.cli.terminal import printable
from tensorex_server.cli.doctor.examination import Finding
from tensorex_server.cli.doctor.facts import Facts

_DEVICE = "{name} port {port}, {link}, GID {gid_index} ({gid}), MTU {mtu}"
_GPU = "cuda:{index} is {name}, at {pci}"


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
    for name, finding in findings.items():
        lines = filter(None, [finding.reason, *_sentences(finding.facts)])
        table.add_row(name, "yes" if finding.works else "no", "\n".join(map(printable, lines)))
    plain_console().print(table)


def _sentences(facts: Facts) -> Iterator[str]:
    if "ptrace_scope" in facts:
        scope = facts["ptrace_scope"]
        yield f"kernel.yama.ptrace_scope: {'absent' if scope is None else scope}"
    for number, device in enumerate(facts.get("devices", [])):
        yield f"{'also open' if number else 'device'}: {_DEVICE.format(**device)}"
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
