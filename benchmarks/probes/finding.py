"""What every probe yields: a figure beside its bound."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    what: str
    value: float | None  # None if the measurement failed
    bound: float
    unit: str
    detail: str = ""

    @property
    def verdict(self) -> str:
        if self.value is None:
            return "failed"
        return "met" if self.value <= self.bound else "missed"
