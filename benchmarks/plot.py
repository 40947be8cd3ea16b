"""One figure: a panel of bars for each placement and case, in which longer is faster."""

from __future__ import annotations

from pathlib import Path

import matplotlib
from cases import CASES, Case
from entries import ENTRIES, PLACEMENTS
from layout import figure
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from results import Cell, Results

# A bar shows the first of its entries that ran the case.
OURS = {
    "tensorex, send and recv": ("tensorex-copy", "tensorex"),
    "tensorex, channel": ("tensorex-channel-copy", "tensorex-channel"),
    "tensorex, two daemons": ("tensorex-daemons",),
}
PEERS = {
    entry.title: (name,)
    for name, entry in ENTRIES.items()
    if not name.startswith(("tensorex", "memcpy"))
}
NOTE = (
    "Longer is faster: each bar is a speed, as a share of the fastest in its panel. "
    "Embedded tensorex receives into out;\nit copies 1 KiB and lends the rest. "
    "It sends the tensors of GPT-2, and the 10,000, as one tree."
)
BLUE, GREY, INK = "#1f6feb", "#b6bec8", "#24292f"
LABEL_ROOM = 1.5  # a panel's width, where the longest bar is 1


def draw(results: Results, path: Path) -> None:
    """The suffix of `path` picks the format. Raises ValueError if there is nothing to draw."""
    bars = {place: found for place in PLACEMENTS if (found := _bars(results, place))}
    if not bars:
        raise ValueError("none of the results belongs in the plot")
    cases = [case for case in CASES.values() if any(c.case == case.name for c in results.rows)]
    heights = [len(found) for found in bars.values()]
    size = (max(8.0, 2 + 1.5 * len(cases)), 0.6 + 0.7 * len(bars) + 0.22 * sum(heights))
    # A fixed salt, and no date, so that the same results give the same file.
    with matplotlib.rc_context({"font.size": 9, "text.color": INK, "svg.hashsalt": "tensorex"}):
        canvas = Figure(figsize=size, layout="constrained")
        grid = canvas.subplots(len(bars), len(cases), squeeze=False, height_ratios=heights)
        for panels, (placement, found) in zip(grid, bars.items(), strict=True):
            for panel, case in zip(panels, cases, strict=True):
                _panel(panel, case, found)
            panels[0].set_yticks(range(len(found)), list(found))
            panels[0].set_ylabel(PLACEMENTS[placement], fontsize=11, fontweight="bold")
        canvas.supxlabel(NOTE, fontsize=8.5)
        canvas.savefig(path, dpi=150, metadata={"Date": None})


def _bars(results: Results, placement: str) -> dict[str, dict[str, float]]:
    """Seconds by label and case."""
    bars: dict[str, dict[str, float]] = {}
    for label, entries in (OURS | PEERS).items():
        for cell in (Cell(entry, placement, case) for entry in entries for case in CASES):
            if results.has(cell):
                bars.setdefault(label, {}).setdefault(cell.case, results.seconds(cell))
    return bars


def _panel(panel: Axes, case: Case, bars: dict[str, dict[str, float]]) -> None:
    times = {label: by_case[case.name] for label, by_case in bars.items() if case.name in by_case}
    for index, label in enumerate(bars):
        if label in times:
            share = min(times.values()) / times[label]
            bar = panel.barh(index, share, height=0.72, color=BLUE if label in OURS else GREY)
            panel.bar_label(bar, [figure(case.score(times[label]))], padding=3, fontsize=8)
        else:
            panel.text(0.04, index, "no figure", va="center", fontsize=8, color=GREY)
    panel.set_title(f"{case.title}\n{case.unit}", loc="left", fontsize=9, fontweight="bold")
    panel.set(xlim=(0, LABEL_ROOM), ylim=(len(bars) - 0.4, -0.6), xticks=[], yticks=[])
    panel.tick_params(length=0)
    panel.spines[["top", "right", "bottom"]].set_visible(False)
