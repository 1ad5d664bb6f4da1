"""Find the first slow commit in a line of them, of which some cannot be measured."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

# A commit that accounts for less of the whole slowdown shares it with others.
_MOST_OF_IT = 2 / 3


class Found(NamedTuple):
    """`skipped` lie between the last commit that is known to be fast, `before`, and `commit`."""

    commit: str
    before: str
    skipped: Sequence[str]


class Answer(NamedTuple):
    """The first slow commit, if there is one, and the last words of the search."""

    commit: str | None
    lines: Sequence[str]


def first_slow(line: Sequence[str], is_slow: Callable[[str], bool | None]) -> Found:
    """The line's first commit is fast, and its last is slow. `is_slow` gives None for one that does not run."""
    low, high, skipped = 0, len(line) - 1, set()
    while untried := [place for place in range(low + 1, high) if place not in skipped]:
        place = min(untried, key=lambda place: abs(2 * place - low - high))
        slow = is_slow(line[place])
        if slow is None:
            skipped.add(place)
        else:
            low, high = (low, place) if slow else (place, high)
    return Found(line[high], line[low], line[low + 1 : high])


def threshold(whole_change: float, limit: float) -> float:
    """The drop from which a commit counts as slow. Halfway is where a single step is told apart most surely."""
    return min(-math.expm1(math.log1p(whole_change) / 2), max(limit, 0.05))


def is_spread(step: float, whole_change: float) -> bool:
    return math.log1p(step) > _MOST_OF_IT * math.log1p(whole_change)
