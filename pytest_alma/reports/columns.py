"""The figures as the cells of a table, under headings that are short enough for one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ..results import Result, figures, units
from ..results.figures import Figure

MISSING = "-"
_METRIC_DIGITS = 4


@dataclass(frozen=True)
class Column:
    """`show` replaces the figure's own form, where the heading has the unit or the digits must line up."""

    heading: str
    figure: Figure
    show: Callable[[float], str] | None = None

    def text(self, result: Result) -> str:
        return optional(self.show or self.figure.show, self.figure.of(result))


THROUGHPUT = Column("samples/s", figures.THROUGHPUT, units.number)
SPEEDUP = Column("speed-up", figures.SPEEDUP, units.ratio)
P50 = Column("p50", figures.P50)
P99 = Column("p99", figures.P99)
REQUEST_RATE = Column("requests/s", figures.REQUEST_RATE, units.number)
ERROR = Column("error", figures.OUTPUT_ERROR)
CONVERSION_TIME = Column("convert", figures.CONVERSION_TIME)
MEMORY = Column("memory", figures.PEAK_MEMORY)
DEVICE_MEMORY = Column("device memory", figures.PEAK_DEVICE_MEMORY)
SIZE = Column("size", figures.MODEL_SIZE)

CHECKED = (ERROR, CONVERSION_TIME)
TIMED = (THROUGHPUT, SPEEDUP, P50, P99, *CHECKED)


def optional(show: Callable[[float], str], value: float | None) -> str:
    return MISSING if value is None else show(value)


def speedup_with_bounds(result: Result) -> str:
    text, interval = SPEEDUP.text(result), result.speedup_interval
    return f"{text} ({units.number(interval.low)}-{units.number(interval.high)})" if interval else text


def speedup_margin(result: Result) -> float | None:
    """The wider side of its interval, as a fraction."""
    value, interval = result.speedup, result.speedup_interval
    return max(interval.high / value - 1, 1 - interval.low / value, 0.01) if value and interval else None


def is_vague(result: Result) -> bool:
    return (speedup_margin(result) or 0) > units.WIDEST_PERCENTAGE


def vague_bounds(result: Result) -> str | None:
    """The speed-up's interval, if it is too wide for the figure to be quoted without it."""
    interval = result.speedup_interval
    if interval is None or not is_vague(result):
        return None
    return f"between {units.ratio(interval.low)} and {units.ratio(interval.high)}"


def has_any_metric(results: Iterable[Result]) -> bool:
    return any(result.metric is not None for result in results)


def metric_change(result: Result) -> float | None:
    """In the metric's own units."""
    if result.metric is None or result.reference_metric is None:
        return None
    difference = result.metric - result.reference_metric
    return difference if math.isfinite(difference) else None


def metric_cells(result: Result) -> list[str]:
    """The value and its change, with the decimals that suit the unconverted model's, so that a column lines up."""
    if result.metric is None:
        return [MISSING, MISSING]
    scale = abs(result.reference_metric or result.metric or 1)
    form = (
        f".{max(0, _METRIC_DIGITS - 1 - math.floor(math.log10(scale)))}f"
        if 1e-4 <= scale < 1e9
        else f".{_METRIC_DIGITS}g"
    )
    difference = metric_change(result)
    moved = MISSING if difference is None else f"{difference:+{form}}" if difference else "0"
    return [f"{result.metric:{form}}", moved]


def metric_text(result: Result) -> str | None:
    """Such as `0.9071 (-0.0035)`. Eager's own has no change."""
    if result.metric is None:
        return None
    value, moved = metric_cells(result)
    if metric_change(result) is None or result.conversion == "EAGER":
        return value
    return f"{value} ({moved if metric_change(result) else 'unchanged'})"
