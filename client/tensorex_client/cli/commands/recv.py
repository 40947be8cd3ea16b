"""`tensorex recv`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from tensorex.keys import Step
from tensorex_client.cli import flags
from tensorex_client.cli.files.arguments import file_arguments


@click.command()
@click.option("--from", "src", required=True, metavar="WORKER", help="The worker that sends it.")
@file_arguments
@flags.credentials
def recv(
    address: str,
    file: Path,
    src: str,
    name: str | None,
    step: Step,
    timeout: float | None,
    as_json: bool,
    **credentials: Any,
) -> None:
    """Receive a value into a .npy, .npz or .safetensors file.

    It comes through the worker at ADDRESS, and is taken only once FILE is safely written.
    """
    from tensorex_client.cli.files.transfers import Transfer, run

    name = file.stem if name is None else name
    transfer = Transfer(address, file, src, name, step, timeout, credentials)
    run(transfer.recv, as_json)
