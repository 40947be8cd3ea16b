"""The results as Markdown: the targets, every case for every entry, and memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from cases import CASES, Case
from entries import ENTRIES, PLACEMENTS
from layout import figure, markdown
from results import Cell, Results
from targets import TARGETS, Target

ONCE = "†"


def sections(results: Results, memory: bool) -> Iterator[str]:
    for placement, title in PLACEMENTS.items():
        yield from _grid(results, placement, title, lambda c: f"{c.title}, {c.unit}", _speed)
    if any(len(rows) < results.runs for rows in results.rows.values()):
        yield f"{ONCE} Slow, and in no target, so measured in the first run only."
    if memory:
        for placement, title in PLACEMENTS.items():
            corner = f"{title}: peak MiB above the tensors, sender / receiver"
            yield from _grid(results, placement, corner, lambda c: c.title, _memory)
    yield from _targets(results)  # last, where a terminal leaves it in view


def _grid(
    results: Results,
    placement: str,
    corner: str,
    heading: Callable[[Case], str],
    text: Callable[[Results, Cell], str],
) -> Iterator[str]:
    cells = [cell for cell in results.rows if cell.placement == placement]
    cases = [name for name in CASES if any(cell.case == name for cell in cells)]
    entries = [name for name in ENTRIES if any(cell.entry == name for cell in cells)]

    def shown(cell: Cell) -> str:
        if results.has(cell):
            return text(results, cell)
        return "failed" if cell in results.failed else ""

    body = [
        [ENTRIES[entry].title, *(shown(Cell(entry, placement, case)) for case in cases)]
        for entry in entries
    ]
    if body:
        head = [corner, *(heading(CASES[name]) for name in cases)]
        yield markdown(head, body, range(1, len(head)))


def _speed(results: Results, cell: Cell) -> str:
    mark = ONCE if len(results.rows[cell]) < results.runs else ""
    return figure(CASES[cell.case].score(results.seconds(cell))) + mark


def _memory(results: Results, cell: Cell) -> str:
    by_rank = zip(*(row["peak_mib_over_start"] for row in results.rows[cell]), strict=True)
    return " / ".join(f"{max(peaks):,.0f}" for peaks in by_rank)


def _targets(results: Results) -> Iterator[str]:
    body = [
        [target.title, PLACEMENTS[placement], *_judged(results, target, placement)]
        for target in TARGETS.values()
        for placement in target.bounds
        if all(cell in results.rows for cell in target.cells(placement))
    ]
    if body:
        head = ["Case", "Path", "Target", "tensorex", "Against", "Its figure", "Ratio", "By run"]
        yield markdown([*head, "Verdict"], body, (3, 5, 6, 7))
        met = sum(line[-1] == "met" for line in body)
        runs = "One run" if results.runs == 1 else f"Medians of {results.runs} alternating runs"
        yield f"{runs}: {met} of {len(body)} targets met."


def _judged(results: Results, target: Target, placement: str) -> list[str]:
    bound, case = target.bounds[placement], CASES[target.case]
    wanted = f"{bound.of} {'≥' if bound.of == 'speed' else '≤'} {bound.limit}"
    ours, *peers = cells = target.cells(placement)
    if not all(map(results.has, cells)):
        return [wanted, "", "", "", "", "", "**failed**"]
    theirs = min(peers, key=results.seconds)
    ratio = bound.ratio(results.seconds(ours), results.seconds(theirs))
    by_run = list(map(bound.ratio, results.each_run(ours), results.each_run(theirs)))

    def shown(cell: Cell) -> str:
        seconds = results.seconds(cell)
        if bound.of == "time" and case.unit == "GB/s":
            return f"{figure(seconds * 1e3)} ms"
        return f"{figure(case.score(seconds))} {case.unit}"

    return [
        wanted,
        shown(ours),
        ENTRIES[theirs.entry].title,
        shown(theirs),
        figure(ratio),
        f"{figure(min(by_run))} to {figure(max(by_run))}" if len(by_run) > 1 else "",
        "met" if bound.met(ratio) else "**missed**",
    ]
