"""Rows that served requests which arrived on their own. They are ranked by capacity, like all others."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from ..results import Result, units
from ..search.ranking import choice_of
from ..search.rows import Row
from .text import printable

LEGEND = "With a request rate, throughput is the capacity, and p50 and p99 include queueing and are never scaled."
# Two searches of one model differ by about this much.
_CLEARLY_MORE = 1.1


def is_any_searched(results: Iterable[Result]) -> bool:
    return any(result.arrivals and result.arrivals.searched for result in results)


def shared(results: Sequence[Result]) -> str | None:
    """The one rate that the user set for all of them."""
    rates = {result.request_rate for result in results}
    rate = rates.pop() if len(rates) == 1 and not is_any_searched(results) else None
    return units.requests(rate) if rate else None


def first_token(result: Result) -> list[str]:
    """The table of phases has the time without a queue."""
    if not (result.arrivals and (first := result.time_to_first_token)):
        return []
    return [f"with queueing, the first token takes p50 {units.duration(first.p50)}, p99 {units.duration(first.p99)}"]


def serving_more(best: Row, eligible: Sequence[Row]) -> str | None:
    """A row with less capacity can bear more within the limit, if its slow calls are fewer."""
    if not best.result.request_rate:
        return None
    most = max(eligible, key=lambda row: _samples_served(row.result))
    if _samples_served(most.result) <= _CLEARLY_MORE * _samples_served(best.result):
        return None
    return (
        f"{most.label} has less capacity, but passed under more load: {units.requests(most.result.request_rate or 0)}."
    )


def curves(rows: Sequence[Row]) -> list[dict[str, Any]]:
    """For the page: each choice's p99 at each rate, which is None beyond capacity."""
    groups: dict[Hashable, list[Row]] = {}
    for row in rows:
        if row.result.arrivals:
            groups.setdefault(choice_of(row.result), []).append(row)
    return list(map(_curve, groups.values()))


def _curve(rows: Sequence[Row]) -> dict[str, Any]:
    found = [(row.result, row.result.arrivals) for row in rows if row.result.arrivals]
    points = [
        {
            "rate": run.rate,
            "p99": run.latency and run.latency.p99,
            "calls": run.calls,
            "chosen": arrivals.searched and result.status == "success" and run.rate == result.request_rate,
            "refused": arrivals.searched and run.rate > (result.request_rate or 0),
        }
        for result, arrivals in found
        for run in arrivals.runs
    ]
    return {
        "label": printable(rows[0].label),
        "limit": found[0][1].max_latency,
        "points": sorted(points, key=lambda point: point["rate"] or 0),
    }


def _samples_served(result: Result) -> float:
    """Per second. Requests of different batch sizes are not alike."""
    capacity = result.arrivals.capacity if result.arrivals else 0
    return (result.request_rate or 0) * (result.throughput or 0) / capacity if capacity > 0 else 0
