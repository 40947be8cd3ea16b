"""The look of the tables that the commands print."""

from __future__ import annotations

from rich import box
from rich.console import Console
from rich.table import Column, Table


def plain_console() -> Console:
    """One that prints names and errors as they are, whatever markup they resemble."""
    return Console(markup=False, emoji=False, highlight=False)


def plain_table(*columns: Column) -> Table:
    return Table(*columns, box=box.SIMPLE_HEAD)


def figures(*titles: str) -> list[Column]:
    return [Column(title, justify="right", no_wrap=True) for title in titles]
