"""The rows of a session of runs, by what they measured."""

from __future__ import annotations

import statistics
from collections.abc import Iterable
from typing import NamedTuple

from ranks import Row


class Cell(NamedTuple):
    entry: str
    placement: str
    case: str


class Results:
    def __init__(self, rows: Iterable[Row]) -> None:
        self.rows: dict[Cell, list[Row]] = {}
        self.failed: set[Cell] = set()  # in any run, since a median of the rest would hide it
        for row in rows:
            cell = Cell(row["entry"], row["placement"], row["case"])
            self.rows.setdefault(cell, []).append(row)
            if "error" in row:
                self.failed.add(cell)
        self.runs = max(map(len, self.rows.values()), default=0)

    def has(self, cell: Cell) -> bool:
        return cell in self.rows and cell not in self.failed

    def each_run(self, cell: Cell) -> list[float]:
        return [row["seconds"] for row in self.rows[cell]]

    def seconds(self, cell: Cell) -> float:
        return statistics.median(self.each_run(cell))
