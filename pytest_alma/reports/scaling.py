"""The rows that ran on several ranks: how well they scale, and what each rank costs. Nothing here is escaped yet."""

from __future__ import annotations

from collections.abc import Iterable

from ..results import Result, figures, units
from .columns import MISSING, optional
from .ranking import Ranking
from .rows import Row

HEADINGS = ("scaling efficiency", "communication", "memory per rank")
LEGEND = (
    "Scaling efficiency: throughput over that of as many single ranks with the same threads, with its interval."
    " Communication: the share of a call in which a collective is under way."
)
_MOST_LISTED = 2


def rows(ranking: Ranking) -> list[Row]:
    return [row for row in ranking.timed if is_spread(row.result)]


def is_spread(result: Result) -> bool:
    return len(result.ranks) > 1


def is_any_spread(results: Iterable[Result]) -> bool:
    return any(map(is_spread, results))


def label(row: Row) -> str:
    """With each rank's share of the CPUs, if that is not what eager had."""
    threads, eager = row.result.threads, row.result.eager_threads
    return f"{row.label} ({units.counted(threads, 'thread')} each)" if threads and threads != eager else row.label


def cells(result: Result) -> list[str]:
    return [_efficiency(result), optional(units.share, result.communication_share), _memory(result)]


def _efficiency(result: Result) -> str:
    text, bounds = optional(units.share, result.scaling_efficiency), result.scaling_efficiency_interval
    return f"{text} ({units.share(bounds.low).rstrip('%')}-{units.share(bounds.high)})" if bounds else text


def _memory(result: Result) -> str:
    """That of the device which holds the model."""
    name = figures.memory_on(result.device).path
    sizes = [size for rank in result.ranks if (size := getattr(rank, name)) is not None]
    if len(sizes) > _MOST_LISTED:
        return f"{units.size(min(sizes))} to {units.size(max(sizes))}"
    return ", ".join(map(units.size, sizes)) or MISSING
