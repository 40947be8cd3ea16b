"""`tensorex send`."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import click

from tensorex.keys import Step
from tensorex_client.cli import flags
from tensorex_client.cli.files.arguments import file_arguments


@click.command()
@click.option("--to", required=True, metavar="WORKER", help="The worker that is to receive it.")
@click.option("--wait", is_flag=True, help="Return only once it has been received.")
@file_arguments
@flags.credentials
def send(
    address: str,
    file: Path,
    to: str,
    wait: bool,
    name: str | None,
    step: Step,
    timeout: float | None,
    as_json: bool,
    **credentials: Any,
) -> None:
    """Send a .npy, .npz or .safetensors file.

    It goes through the worker at ADDRESS as one value: an array, or a dict of arrays.
    """
    from tensorex_client.cli.files.transfers import Transfer, run

    name = file.stem if name is None else name
    transfer = Transfer(address, file, to, name, step, timeout, credentials)
    run(partial(transfer.send, wait=wait), as_json)
