"""Finds the published paths that a reader may have meant by one that was not published."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from itertools import chain, islice
from typing import Any

from tensorex.quoting import quoted
from tensorex.values.trees import Path

MOST_SEARCHED = 100_000
MOST_COMPARED = 100
MOST_SUGGESTED = 3
_MAX_LENGTH = 200  # comparing takes time with its square


def nearest_paths(wanted: Path, trees: Iterable[Any]) -> list[Path]:
    """By the dotted words that they share, so that a prefix does not matter, then by spelling."""
    text = _dotted(wanted)
    words = set(text.split("."))

    def shared_words(path: Path) -> int:
        return len(words.intersection(_dotted(path).split(".")))

    def likeness(path: Path) -> tuple[bool, float]:
        its = _dotted(path)
        only_prefix_differs = f".{its}".endswith(f".{text}") or f".{text}".endswith(f".{its}")
        return only_prefix_differs, SequenceMatcher(None, text, its, autojunk=False).ratio()

    paths = dict.fromkeys(islice(chain.from_iterable(map(_paths, trees)), MOST_SEARCHED))
    candidates = heapq.nlargest(MOST_COMPARED, paths, key=shared_words)
    return heapq.nlargest(MOST_SUGGESTED, candidates, key=likeness)


def _dotted(path: Path) -> str:
    return ".".join(key if isinstance(key, str) else quoted(key) for key in path)[-_MAX_LENGTH:]


def _paths(tree: Any, above: Path = ()) -> Iterator[Path]:
    if type(tree) in (dict, list, tuple):
        for key, child in tree.items() if type(tree) is dict else enumerate(tree):
            yield (*above, key)
            yield from _paths(child, (*above, key))
