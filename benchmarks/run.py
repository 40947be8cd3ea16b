"""Measure tensorex and its peers, and print the tables as Markdown. See README.md."""

from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path

from cases import CASES
from entries import ENTRIES, PLACEMENTS
from loopback import only_loopback
from ranks import Row
from results import Cell, Results
from rounds import CASE_SECONDS
from schedule import alternate
from tables import sections
from targets import TARGETS, cells_for


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="benchmarks/run", description=__doc__)
    add = parser.add_argument
    add("entries", nargs="*", metavar="ENTRY", help=f"all, or some of: {', '.join(ENTRIES)}")
    add("--target", nargs="+", action="extend", choices=["all", *TARGETS], default=[])
    add("--case", nargs="+", action="extend", choices=list(CASES), default=[])
    add("--placement", choices=list(PLACEMENTS))
    add("--runs", type=int, default=3, help="alternating runs [%(default)s]")
    add("--seconds", type=float, default=CASE_SECONDS, help="of rounds per case [%(default)s]")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="an adapter's option")
    add("--memory", action="store_true", help="also print peak memory")
    add("--json", type=Path, metavar="FILE", help="write the rows there, as JSON lines")
    add("--from", type=Path, metavar="FILE", dest="saved", help="read the rows; measure nothing")
    add("--plot", type=Path, metavar="FILE", help="draw the plot, as .svg or .png")
    return parser


def choose(args: argparse.Namespace) -> set[Cell]:
    """What the named targets need, and the named entries' cases. With neither, everything."""
    cells = cells_for([t for name, t in TARGETS.items() if {name, "all"} & set(args.target)])
    everything = "all" in args.entries or not (args.entries or args.target)
    for name, entry in ENTRIES.items():
        named = name in args.entries
        if named or (everything and entry.in_all):
            cases = args.case if named and args.case else entry.cases
            cells |= {Cell(name, place, case) for place in entry.placements for case in cases}
    return {
        cell
        for cell in cells
        if args.placement in (None, cell.placement) and cell.case in (args.case or CASES)
    }


def measure(parser: argparse.ArgumentParser, args: argparse.Namespace) -> list[Row]:
    if unknown := set(args.entries) - {"all", *ENTRIES}:
        parser.error(f"no such entry: {', '.join(sorted(unknown))}")
    if not all("=" in item for item in args.set):
        parser.error("--set takes KEY=VALUE")
    if not (cells := choose(args)) or args.runs < 1:
        parser.error("that leaves nothing to measure")
    if not only_loopback():
        parser.error("run inside a network namespace that has only loopback (see README.md)")
    options = dict(item.split("=", 1) for item in args.set)
    rows = []
    with open(args.json or os.devnull, "w") as file:
        for row in alternate(cells, args.runs, args.seconds, options):
            rows.append(row)
            print(json.dumps(row), file=file, flush=True)
    return rows


def main() -> int:
    parser = make_parser()
    args = parser.parse_args()
    if args.saved:
        results = Results(map(json.loads, args.saved.read_text().splitlines()))
    else:
        results = Results(measure(parser, args))
    print(*sections(results, args.memory), sep="\n\n")
    if args.plot:
        from plot import draw  # not at the top, which every rank imports too

        draw(results, args.plot)
    return int(bool(results.failed))


if __name__ == "__main__":
    sys.exit(main())
