"""Time calls on this checkout and on the first release, by turns. See README.md."""

from __future__ import annotations

import argparse
import sys

from per_call.report import table
from per_call.sources import unpack_release
from per_call.turns import take_turns
from per_call.workloads import WORKLOADS


def main() -> int:
    parser = argparse.ArgumentParser(prog="benchmarks/calls", description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS), help="only these")
    add("--rounds", type=int, help="timed batches for each version [depends on the case]")
    args = parser.parse_args()
    if args.rounds is not None and args.rounds < 1:
        parser.error("that leaves nothing to measure")
    try:
        unpack_release()
    except RuntimeError as error:
        parser.error(str(error))
    results = {}
    for name in args.cases:
        workload = WORKLOADS[name]
        try:
            results[name] = take_turns(workload, args.rounds or workload.rounds)
        except RuntimeError as error:
            print(f"{name} failed: {error}", file=sys.stderr)
            results[name] = None
    print(table(results))
    return int(None in results.values())


if __name__ == "__main__":
    sys.exit(main())
