"""`tensorex bench`."""

from __future__ import annotations

from typing import Any

import click

from tensorex_client.cli import flags

BENCH_SIZES = "1KiB,1MiB,16MiB,256MiB"
SECONDS = click.FloatRange(0, min_open=True)


@click.command()
@click.argument("address")
@click.option("--to", metavar="WORKER", help="Send to this worker.")
@click.option("--from", "src", metavar="WORKER", help="Receive from this worker.")
@click.option("--sizes", metavar="A,B", help=f"With --to: the tensors' sizes. [{BENCH_SIZES}]")
@click.option("--seconds", type=SECONDS, metavar="S", help="With --to: the time for each size. [1]")
@click.option(
    "--timeout", type=SECONDS, metavar="S", default=60, help="The limit on any one wait. [60]"
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@flags.credentials
def bench(
    address: str,
    to: str | None,
    src: str | None,
    sizes: str | None,
    seconds: float | None,
    timeout: float,
    as_json: bool,
    **credentials: Any,
) -> None:
    """Measure latency and bandwidth between two running daemons.

    Run it on each daemon's host, in either order, with that daemon's ADDRESS:

    \b
      tensorex bench 127.0.0.1:7001 --to rollout
      tensorex bench 127.0.0.1:7002 --from trainer
    """
    from tensorex_client.cli.bench.command import parse_sizes, print_report, run_bench

    other = to or src
    if not other or (to and src):
        raise click.UsageError("give either --to WORKER or --from WORKER")
    if src and (sizes is not None or seconds is not None):
        raise click.UsageError("--sizes and --seconds belong to the end that has --to")
    wanted = parse_sizes(BENCH_SIZES if sizes is None else sizes) if to else None
    options: Any = {"connect_timeout": timeout, **credentials}
    print_report(run_bench(address, other, wanted, seconds or 1.0, timeout, options), as_json)
