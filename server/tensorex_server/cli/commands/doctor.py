"""`tensorex doctor`."""

from __future__ import annotations

import click

from tensorex.errors import FailedPreconditionError, InvalidArgumentError
from tensorex.transports import TRANSPORTS, parse_transports

MAX_SECONDS = 3600


@click.command()
@click.option("--transports", metavar="A,B", help="Try only these, and fail unless all work.")
@click.option(
    "--timeout", type=float, metavar="S", default=30, help="The limit for each transport. [30]"
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def doctor(transports: str | None, timeout: float, as_json: bool) -> None:
    """Find out which transports work here, and why not.

    Moves and verifies a tensor on each, between two processes on loopback. It follows the RDMA_*
    variables and ignores the TENSOREX_* ones. Without --transports it fails only if none works.
    """
    from tensorex_server.cli.doctor.examination import examine
    from tensorex_server.cli.doctor.report import print_report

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
