"""Check tensorex's bounds on idle cost, event loop holds and scaling. See README.md."""

from __future__ import annotations

import argparse
import sys

from entries import PLACEMENTS
from layout import figure, markdown
from loopback import only_loopback
from probes import holds, idle, lists, scaling
from probes.finding import Finding

HEAD = ("Measure", "Path", "Figure", "Bound", "Verdict", "Detail")


def line(finding: Finding, placement: str) -> list[str]:
    return [
        finding.what,
        PLACEMENTS[placement],
        "" if finding.value is None else figure(finding.value),
        f"{finding.bound:g} {finding.unit}".replace(" %", "%"),
        finding.verdict if finding.verdict == "met" else f"**{finding.verdict}**",
        finding.detail,
    ]


def main() -> int:
    parser = argparse.ArgumentParser(prog="benchmarks/bounds", description=__doc__)
    parser.add_argument(
        "words",
        nargs="*",
        metavar="WORD",
        help="only the measures whose name has all of these, such as: idle; hold gpt2; times peers",
    )
    parser.add_argument("--placement", choices=list(PLACEMENTS))
    args = parser.parse_args()
    if not only_loopback():
        parser.error("run inside a network namespace that has only loopback (see README.md)")

    def wanted(what: str) -> bool:
        return all(word in what for word in args.words)

    lines, verdicts = [], []
    for probe in (idle.probe, holds.probe, scaling.probe, lists.probe):
        for placement in [args.placement] if args.placement else PLACEMENTS:
            for finding in probe(placement, wanted):
                lines.append(line(finding, placement))
                verdicts.append(finding.verdict)
                print(*lines[-1], sep="  ", file=sys.stderr)
    if not lines:
        parser.error(f"no measure has all of these in its name: {' '.join(args.words)}")
    print(markdown(HEAD, lines, (2,)))
    print(f"\n{verdicts.count('met')} of {len(verdicts)} bounds met.")
    return int("failed" in verdicts)


if __name__ == "__main__":
    sys.exit(main())
