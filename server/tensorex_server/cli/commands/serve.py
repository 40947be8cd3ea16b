"""`tensorex serve`."""

from __future__ import annotations

from typing import Any

import click

from tensorex_client.cli import flags
from tensorex_server.cli.daemon import run_daemon
from tensorex_server.worker import Worker


@click.command()
@click.argument("name", required=False)
@click.option("--listen", metavar="HOST:PORT", help="Where to listen. [127.0.0.1:0, a free port]")
@click.option("--advertise", metavar="HOST:PORT", help="The address that peers should call.")
@click.option("--data-port", metavar="PORT", help="The port of the tcp transport. [a free one]")
@click.option("--peer", "peers", multiple=True, metavar="NAME=HOST:PORT", help="Another worker.")
@click.option("--transports", metavar="A,B", help="The bulk paths to allow. [all]")
@click.option("--memory", metavar="SIZE", help="The most that undelivered values hold. [4GiB]")
@click.option("--device-memory", metavar="SIZE", help="The same, on GPUs. [4GiB]")
@flags.credentials
@click.option("--connect-timeout", metavar="SECONDS", help="The wait for a peer to come up. [60]")
@click.option("--linger", metavar="SECONDS", help="The time to flush for on stopping. [10]")
@click.option("--metrics", metavar="HOST:PORT", help="Serve Prometheus metrics there. [off]")
@click.option("--log-format", metavar="text|json", help="How to log to standard error. [text]")
@click.option("--log-level", metavar="LEVEL", help="From debug to critical. [info]")
@click.option(
    "--tensorflow/--no-tensorflow", default=None, help="Answer TensorFlow too. Needs --insecure."
)
@click.option("--config", metavar="PATH", help="A TOML file of these settings.")
def serve(name: str | None, **settings: Any) -> None:
    """Run a worker daemon.

    Flags win over TENSOREX_* variables, and those over the file.
    """
    settings["peers"] = settings["peers"] or None
    run_daemon(Worker(name, **settings))
