"""Hold the user's metric to its earlier value, unless two runs of one commit differ as much."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import mean, stdev

from ..results import Comparison, FigureChange, statistics
from ..results.gated import GATED
from ..settings import Settings
from . import figures

DEFAULT_DROP = 0.01
MOST_RUNS = 7
REMOVED = FigureChange("metric", "worse", reason="the test no longer has one, so a drop cannot show")
_EARLY_ALARMS, _LAST_ALARMS = 0.001, 0.005


def limit_for(earlier: float, *settings: Settings) -> float:
    """The strictest of the settings' limits, in the metric's units."""
    return min(DEFAULT_DROP * abs(earlier) if (given := given_limit(one)) is None else given for one in settings)


def given_limit(settings: Settings) -> float | None:
    return (settings.gate_on or {}).get("metric", settings.max_metric_drop)


def judged(
    before: float, after: float, settings: Sequence[Settings], again: Iterable[float], items: int, *, of_earlier: bool
) -> FigureChange:
    """`again` has further runs of one of the two commits, and is read only after a drop."""
    limit = limit_for(before, *settings)
    found = figures.from_values("metric", before, after, limit)
    assert found is not None
    if found.outcome != "worse":
        return found
    runs, other = ([before], after) if of_earlier else ([after], before)
    for value in again:
        runs.append(value)
        is_near = not GATED["metric"].exceeds(*((value, after) if of_earlier else (before, value)), limit)
        if is_near or max(runs) - min(runs) >= before - after:
            break
        if len(runs) > 2 and stdev(runs) and _stands_out(other, runs, _EARLY_ALARMS / items):
            return _explained(found, settings)
    else:
        if len(set(runs)) == 1 or _stands_out(other, runs, _LAST_ALARMS / items):
            return _explained(found, settings)
    low, high = (GATED["metric"].show(value) for value in (min(runs), max(runs)))
    reason = f"but runs of one commit gave {low} to {high}. Seed the test to gate it"
    if any("metric" in (one.gate_on or {}) for one in settings):
        return replace(found, outcome="inconclusive", reason=reason)
    return replace(found, outcome="changed", limit=None, reason=reason)


def put_into(comparison: Comparison, figure: FigureChange) -> Comparison:
    return replace(comparison, figures=(*(one for one in comparison.figures if one.name != "metric"), figure))


def _stands_out(value: float, runs: Sequence[float], chance: float) -> bool:
    """Whether one more run of the same commit is that unlikely to give the value."""
    error = stdev(runs) * math.sqrt(1 + 1 / len(runs))
    return abs(value - mean(runs)) > statistics.t_quantile(chance, len(runs) - 1) * error


def _explained(found: FigureChange, settings: Sequence[Settings]) -> FigureChange:
    if found.limit in map(given_limit, settings):
        return found
    return replace(found, reason=f"which is {DEFAULT_DROP:.0%} of the earlier value, as no max_metric_drop is set")
