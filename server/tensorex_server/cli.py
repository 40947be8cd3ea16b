"""The `tensorex` command."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import click

from tensorex.errors import TensorexError
from tensorex_server import flags
from tensorex_server.commands.doctor import doctor
from tensorex_server.commands.recv import recv
from tensorex_server.commands.send import send
from tensorex_server.commands.status import status
from tensorex_server.daemon import run_daemon
from tensorex_server.terminal import printable
from tensorex_server.worker import Worker

BENCH_SIZES = "1KiB,1MiB,16MiB,256MiB"
SECONDS = click.FloatRange(0, min_open=True)


@click.group()
@click.version_option(package_name="tensorex")
def tensorex() -> None:
    """Send a tensor under a name, and await it elsewhere."""


@tensorex.command()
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


@tensorex.command()
@click.argument("file", required=False, metavar="[FILE.safetensors]", type=Path)
def demo(file: Path | None) -> None:
    """Move tensors through two daemons on each transport.

    Verifies them bit for bit and prints the speeds. With no file it makes its own tensors.
    """
    # Imported here so that a daemon does not load the table and file libraries.
    from tensorex_server.demo.report import run_demo

    run_demo(file)


@tensorex.command()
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
    from tensorex_server.bench.command import parse_sizes, print_report, run_bench

    other = to or src
    if not other or (to and src):
        raise click.UsageError("give either --to WORKER or --from WORKER")
    if src and (sizes is not None or seconds is not None):
        raise click.UsageError("--sizes and --seconds belong to the end that has --to")
    wanted = parse_sizes(BENCH_SIZES if sizes is None else sizes) if to else None
    options: Any = {"connect_timeout": timeout, **credentials}
    print_report(run_bench(address, other, wanted, seconds or 1.0, timeout, options), as_json)


tensorex.add_command(doctor)
tensorex.add_command(status)
tensorex.add_command(send)
tensorex.add_command(recv)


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
