"""Runs `tensorex send` and `tensorex recv`, and prints their report."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

from tensorex.keys import Step
from tensorex.quantities import format_size
from tensorex_client.cli.console import run_until_stopped
from tensorex_client.cli.files.destination import OutputFile
from tensorex_client.cli.files.flattening import Tensors, flatten
from tensorex_client.cli.files.formats import format_of
from tensorex_client.cli.files.meter import Meter, terminal_meter
from tensorex_client.cli.files.saving import SavingClient
from tensorex_client.cli.terminal import printable
from tensorex_client.client import Client

Report = dict[str, Any]
_SUMMARIES = {
    "buffered": "buffered {name!r} for {to}: {amount} from {file}",
    "delivered": "delivered {name!r} to {to}: {amount} from {file}",
    "saved": "saved {name!r} from {from}: {amount} in {file}",
}


@dataclass(frozen=True)
class FileTransfer:
    address: str
    file: Path
    other: str
    name: str
    step: Step
    timeout: float | None
    credentials: dict[str, Any]

    async def send(self, meter: Meter, *, wait: bool) -> Report:
        client = Client(self.address, **self._options)
        value = await meter.run(partial(format_of(self.file).load, self.file, meter))
        meter.begin(f"connecting to {self.address}")
        async with client:
            meter.begin(f"sending, until {self.other} has it" if wait else "sending")
            await client.send(
                self.name,
                value,
                to=self.other,
                step=self.step,
                mode="lend" if wait else "copy",
                timeout=self.timeout,
            )
        status = "delivered" if wait else "buffered"
        return self._report(status, client.name, self.other, flatten(value, self.name))

    async def recv(self, meter: Meter) -> Report:
        destination = OutputFile(self.file, meter)
        meter.begin(f"connecting to {self.address}")
        async with SavingClient(self.address, **self._options) as client:
            meter.begin(f"waiting for {self.other}")
            source, tensors = await client.save(
                self.name, destination, meter, src=self.other, step=self.step, timeout=self.timeout
            )
        return self._report("saved", source, client.name, tensors)

    @property
    def _options(self) -> dict[str, Any]:
        return {**self.credentials, "connect_timeout": self.timeout}

    def _report(self, status: str, source: str, to: str, tensors: Tensors) -> Report:
        return {
            "status": status,
            "file": str(self.file),
            "name": self.name,
            "step": self.step,
            "from": source,
            "to": to,
            "tensors": len(tensors),
            "bytes": sum(tensor.nbytes for tensor in tensors.values()),
        }


def run(work: Callable[[Meter], Awaitable[Report]], as_json: bool) -> None:
    async def metered() -> Report:
        with terminal_meter() as meter:
            return await work(meter)

    began = monotonic()
    report = run_until_stopped(metered) | {"seconds": monotonic() - began}
    print(json.dumps(report) if as_json else _summary(report))


def _summary(report: Report) -> str:
    count = report["tensors"]
    amount = f"{count:,} tensor{'s' * (count != 1)}, {format_size(report['bytes'])},"
    return printable(_SUMMARIES[report["status"]].format(amount=amount, **report))
