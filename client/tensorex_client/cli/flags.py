"""The flags that every command which makes a connection has."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])

_CREDENTIALS = [
    click.option("--token", help="The shared secret. Other users can see flags: prefer a file."),
    click.option("--token-file", metavar="PATH", help="A file that holds it. [this user's own]"),
    click.option("--insecure/--secure", default=None, help="Demand and send no token."),
    click.option("--tls-cert", metavar="PATH", help="This end's certificate, for mutual TLS."),
    click.option("--tls-key", metavar="PATH", help="Its private key."),
    click.option("--tls-ca", metavar="PATH", help="The authority that signs the other ends'."),
    click.option("--tls-name", metavar="NAME", help="What workers' certificates bear. [the host]"),
    click.option(
        "--plaintext-rdma/--no-plaintext-rdma", default=None, help="Allow rdma although TLS is on."
    ),
]


def credentials(command: Command) -> Command:
    for option in reversed(_CREDENTIALS):
        command = option(command)
    return command
