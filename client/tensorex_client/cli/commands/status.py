"""`tensorex status`."""

from __future__ import annotations

from typing import Any

import click

from tensorex.quantities import check_seconds
from tensorex_client.cli import flags


@click.command()
@click.argument("address")
@click.option("--watch", is_flag=True, help="Keep reporting, until Ctrl-C.")
@click.option(
    "--interval",
    type=click.FloatRange(0.01, 3600),
    default=1,
    metavar="SECONDS",
    help="The time over which rates are taken. [1]",
)
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=5,
    metavar="SECONDS",
    help="The wait for the worker's answer. [5]",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each report.")
@flags.credentials
def status(
    address: str, watch: bool, interval: float, timeout: float, as_json: bool, **credentials: Any
) -> None:
    """Show a worker's peers, rates, waiters and values.

    ADDRESS is that of a daemon or of an embedded worker.
    """
    from tensorex_client.cli.status.display import show
    from tensorex_client.cli.status.report import reports

    check_seconds("--interval", interval)  # a range lets NaN through
    show(reports(address, credentials, interval, timeout, watch=watch), as_json=as_json, live=watch)
