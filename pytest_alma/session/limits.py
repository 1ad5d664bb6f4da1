"""Judge a result against the limits that the user set."""

from __future__ import annotations

from ..errors import LimitExceeded, ThroughputRegression
from ..measure.arrivals.figures import long_run_misses, overload
from ..results import Result, counted_in, figures, units
from ..results.figures import Figure
from ..scenarios import has_limit
from ..settings import Settings


def any_set(settings: Settings) -> bool:
    names = ["max_metric_drop", *(figure.limit for figure in figures.FIGURES if figure.limit)]
    return any(getattr(settings, name) is not None for name in names)


def missed(result: Result, settings: Settings) -> LimitExceeded | None:
    """One error that names every missed limit."""
    too_slow = _misses([figures.THROUGHPUT, figures.SPEEDUP], result, settings)
    others = budget_misses(result, settings) + quality_misses(result, settings)
    others += _misses([figure for figure in figures.PROBED.values() if figure.limit], result, settings)
    if not too_slow and not others:
        return None
    return (ThroughputRegression if too_slow else LimitExceeded)("; ".join(too_slow + others))


def quality_misses(result: Result, settings: Settings) -> list[str]:
    """The misses that another measurement would only repeat."""
    return _metric_misses(result, settings) + _misses([figures.TOKEN_AGREEMENT], result, settings)


def _metric_misses(result: Result, settings: Settings) -> list[str]:
    value, reference, least = result.metric, result.reference_metric, result.metric_limit
    if value is None or reference is None or least is None or value >= least:
        return []
    show, drop = figures.METRIC.show, settings.max_metric_drop
    if drop is not None and (settings.min_metric is None or reference - drop >= settings.min_metric):
        fall = f"a drop of {show(reference - value)} from the unconverted model's {show(reference)}"
        return [f"the metric is {show(value)}, {fall}, above max_metric_drop={drop:.12g}"]
    return [f"the metric is {value:.6g}, below min_metric={settings.min_metric:.12g}"]


def budget_misses(result: Result, settings: Settings) -> list[str]:
    """The misses that a smaller batch may mend."""
    return _latency_misses(result, settings) + memory_misses(result, settings)


def memory_misses(result: Result, settings: Settings) -> list[str]:
    return _misses([figures.memory_on(result.device)], result, settings)


def _latency_misses(result: Result, settings: Settings) -> list[str]:
    if beyond_capacity := overload(result):
        return [beyond_capacity]
    measured = _misses([figures.P99, figures.P99_TO_FIRST_TOKEN], result, settings)
    return measured or long_run_misses(result.arrivals.expected if result.arrivals else {}, settings)


def _misses(judged: list[Figure], result: Result, settings: Settings) -> list[str]:
    found = []
    for figure in judged:
        limit, value = getattr(settings, str(figure.limit)), figure.of(result)
        if limit is None or not has_limit(result.scenario, str(figure.limit)):
            continue
        if value is None:
            found.append(f"{figure.limit} cannot be checked: {figure.label} on {result.device} is unknown here")
        elif figure.is_worse(value, than=limit):
            bound = f"{figure.limit}={limit:.12g}"
            side = f"below {bound}" if figure.higher_is_better else f"above {bound} ({figure.show(limit)})"
            shown = units.rate(value, counted_in(result)) if figure is figures.THROUGHPUT else figure.show(value)
            found.append(f"{figure.label} is {shown}, {side}")
    return found
