"""The `tensorex` command: the `serve` daemon, and the arguments of `doctor` and `demo`."""

from __future__ import annotations

import asyncio
import logging
import signal
import sys
from pathlib import Path
from typing import Any

import click
import uvloop

from tensorex.errors import FailedPreconditionError, InvalidArgumentError, TensorexError
from tensorex.quoting import printable
from tensorex.transports import TRANSPORTS, parse_transports
from tensorex_client.cli.commands import (
    bench,
    credential_flags,
    fetch,
    json_flag,
    publish,
    recv,
    send,
    status,
)
from tensorex_server.monitoring.logs import configure_logging
from tensorex_server.worker import Worker

log = logging.getLogger("tensorex")
MAX_SECONDS = 3600


def run_daemon(worker: Worker) -> None:
    """Serve until SIGTERM or SIGINT, then flush and stop. A second signal skips the flush."""
    settings = worker._backend.settings
    configure_logging(settings.log_format, settings.log_level, worker.name)
    try:
        uvloop.run(_serve(worker))
    except Exception as error:
        if settings.log_format == "text":
            raise
        # A reader of JSON logs could not parse the command's plain error message.
        log.critical("%s", error, exc_info=not isinstance(error, TensorexError))
        raise SystemExit(1) from error


async def _serve(worker: Worker) -> None:
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    await worker.start()
    print(f"{worker.name} is listening on {worker.address}", flush=True)
    await signals.get()
    log.info("stopping; signal again to drop what is undelivered at once")
    ends = [asyncio.create_task(worker.close()), asyncio.create_task(signals.get())]
    await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    for task in ends:
        task.cancel()
    await worker.close()


@click.command()
@click.argument("name", required=False)
@click.option("--listen", metavar="HOST:PORT", help="Where to listen. [127.0.0.1:0, a free port]")
@click.option("--advertise", metavar="HOST:PORT", help="The address that peers should call.")
@click.option("--data-port", metavar="PORT", help="The port of the tcp transport. [a free one]")
@click.option("--peer", "peers", multiple=True, metavar="NAME=HOST:PORT", help="Another worker.")
@click.option("--transports", metavar="A,B", help="The bulk paths to allow. [all]")
@click.option("--tcp-connections", metavar="N", help="How many carry a large value. [by the cores]")
@click.option("--memory", metavar="SIZE", help="The most that undelivered values hold. [4GiB]")
@click.option("--device-memory", metavar="SIZE", help="The same, on GPUs. [4GiB]")
@credential_flags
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


@click.command()
@click.option("--transports", metavar="A,B", help="Try only these, and fail unless all work.")
@click.option(
    "--timeout", type=float, metavar="S", default=30, help="The limit for each transport. [30]"
)
@json_flag
def doctor(transports: str | None, timeout: float, as_json: bool) -> None:
    """Find out which transports work here, and why not.

    Moves and verifies a tensor on each, between two processes on loopback. It follows the RDMA_*
    variables and ignores the TENSOREX_* ones. Without --transports it fails only if none works.
    """
    from tensorex_server.cli.doctor.examination import examine, print_report

    if not 0 < timeout <= MAX_SECONDS:
        raise InvalidArgumentError(
            f"--timeout must be over 0 and at most {MAX_SECONDS} seconds, not {timeout:g}"
        )
    names = TRANSPORTS if transports is None else parse_transports("--transports", transports)
    findings = examine(names, timeout)
    failed = [name for name, finding in findings.items() if not finding.works]
    is_well = len(failed) < len(findings) if transports is None else not failed
    print_report(findings, is_well=is_well, as_json=as_json)
    if not is_well:
        verb = "does" if len(failed) == 1 else "do"
        raise FailedPreconditionError(f"{', '.join(failed)} {verb} not work here")


@click.command()
@click.argument("file", required=False, metavar="[FILE.safetensors]", type=Path)
def demo(file: Path | None) -> None:
    """Move tensors through two daemons on each transport.

    Verifies them bit for bit and prints the speeds. With no file it makes its own tensors.
    """
    # Imported here so that a daemon does not load the table and file libraries.
    from tensorex_server.cli.demo import run_demo

    run_demo(file)


@click.group()
@click.version_option(package_name="tensorex")
def tensorex() -> None:
    """Send a tensor under a name, and await it elsewhere."""


for command in (serve, status, doctor, send, recv, publish, fetch, demo, bench):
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
