"""The `tensorex` command."""

from __future__ import annotations

import sys

import click

from tensorex.errors import TensorexError
from tensorex_client.cli.commands.bench import bench
from tensorex_client.cli.commands.recv import recv
from tensorex_client.cli.commands.send import send
from tensorex_client.cli.commands.status import status
from tensorex_client.cli.terminal import printable
from tensorex_server.cli.commands.demo import demo
from tensorex_server.cli.commands.doctor import doctor
from tensorex_server.cli.commands.serve import serve


@click.group()
@click.version_option(package_name="tensorex")
def tensorex() -> None:
    """Send a tensor under a name, and await it elsewhere."""


for command in (serve, status, doctor, send, recv, demo, bench):
    tensorex.add_command(command)


def main() -> None:
    try:
        tensorex(standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except TensorexError as error:
        _fail(str(error), 1)
    except click.Abort:
        sys.exit(130)


def _fail(message: str, code: int) -> None:
    print(f"tensorex: {printable(message)}", file=sys.stderr)
    sys.exit(code)
