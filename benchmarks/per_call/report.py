"""The batches' times as a Markdown table, beside the targets."""

from __future__ import annotations

from collections.abc import Mapping
from statistics import median, quantiles

from layout import figure, markdown

from per_call.turns import GLOO, OURS, RELEASE, Batches
from per_call.workloads import WORKLOADS

HEAD = ["Case", "This checkout, µs", "Against", "Its µs", "Ratio", "Quartiles", "Target", "Verdict"]


def table(results: Mapping[str, Batches | None]) -> str:
    """A case that failed has None for its batches."""
    body = []
    for name, batches in results.items():
        workload = WORKLOADS[name]
        targets = {RELEASE: workload.target} | ({GLOO: 1.0} if workload.against_gloo else {})
        body += [[workload.title, *_judged(batches, *each)] for each in targets.items()]
    return markdown(HEAD, body, (1, 3, 4, 5))


def _judged(batches: Batches | None, against: str, target: float) -> list[str]:
    if batches is None:
        return ["", against, "", "", "", f"≤ {target}", "**failed**"]
    ours, theirs = batches[OURS], batches[against]
    # Batches of one round ran side by side, so their ratio cancels a drift in the machine's speed.
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    ratio, spread = median(ratios), ""
    if len(ratios) > 1:
        low, _, high = quantiles(ratios, method="inclusive")
        spread = f"{figure(low)} to {figure(high)}"
    return [
        figure(median(ours) * 1e6),
        against,
        figure(median(theirs) * 1e6),
        f"{ratio:.3f}",
        spread,
        f"≤ {target}",
        "met" if ratio <= target else "**missed**",
    ]
