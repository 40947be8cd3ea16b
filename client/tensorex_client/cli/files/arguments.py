"""The arguments that `tensorex send` and `tensorex recv` share."""

from __future__ import annotations

import re
from pathlib import Path

import click

from tensorex.keys import Step
from tensorex_client.cli.flags import Command


def _parse_step(text: str) -> Step:
    return int(text) if re.fullmatch(r"-?[0-9]+", text) else text


_SHARED = [
    click.argument("address"),
    click.argument("file", type=Path),
    click.option("--name", metavar="NAME", help="The value's name. [the file's, less its suffix]"),
    click.option("--step", type=_parse_step, metavar="STEP", help="An integer, or text. [none]"),
    click.option(
        "--timeout",
        type=click.FloatRange(0, min_open=True),
        metavar="S",
        help="The limit on connecting, and on the transfer. [60, and none]",
    ),
    click.option("--json", "as_json", is_flag=True, help="Print one JSON object."),
]


def file_arguments(command: Command) -> Command:
    for parameter in reversed(_SHARED):
        command = parameter(command)
    return command
