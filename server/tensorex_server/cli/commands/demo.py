"""`tensorex demo`."""

from __future__ import annotations

from pathlib import Path

import click


@click.command()
@click.argument("file", required=False, metavar="[FILE.safetensors]", type=Path)
def demo(file: Path | None) -> None:
    """Move tensors through two daemons on each transport.

    Verifies them bit for bit and prints the speeds. With no file it makes its own tensors.
    """
    # Imported here so that a daemon does not load the table and file libraries.
    from tensorex_server.cli.demo.report import run_demo

    run_demo(file)
