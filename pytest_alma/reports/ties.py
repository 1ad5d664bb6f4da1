"""Whether two rows differ by more than the measurement can tell."""

from __future__ import annotations

import math

from ..results import Interval, Result, units
from .references import drift_between, eager_throughput
from .rows import Row

# A process has a speed of its own, which the interval of one pair does not include.
PROCESS_BIAS = math.log(1.03)
# For a figure that came without an interval.
_UNKNOWN_REACH = math.log(1.05)
# An interval that spans more shows a poor measurement, and not that the rows are alike.
_WIDEST_TIE = math.log1p(units.WIDEST_PERCENTAGE)


def are_tied(one: Row, other: Row) -> bool:
    """Their intervals come within the bias of each other, or across groups within that and the machine's drift."""
    allowed = _reach(one) + _reach(other) + PROCESS_BIAS
    if one.reference is None or one.reference is not other.reference:
        allowed += drift_between(one.reference, other.reference)
    return abs(math.log(one.throughput) - math.log(other.throughput)) <= min(allowed, _WIDEST_TIE)


def ties_with_eager(result: Result) -> bool:
    """By its own pair, so that EAGER need not be among the rows."""
    speedup = result.speedup or 0
    return speedup > 0 and abs(math.log(speedup)) <= min(_speedup_reach(result) + PROCESS_BIAS, _WIDEST_TIE)


def loses_over_all_calls(result: Result) -> bool:
    """A speed-up leaves out the most uneven rounds, and with them any stalls of the conversion's own."""
    eager = eager_throughput(result)
    return math.log(eager) - math.log(result.throughput or eager) > PROCESS_BIAS if eager else False


def _reach(row: Row) -> float:
    """The log of how far the figure that is shown may be off."""
    return _speedup_reach(row.result) if row.is_rescaled else _half(row.result.throughput_interval)


def _speedup_reach(result: Result) -> float:
    """Eager's is 1 by definition. A baseline keeps only the throughput's interval, which is seldom the narrower."""
    return 0.0 if result.conversion == "EAGER" else _half(result.speedup_interval or result.throughput_interval)


def _half(interval: Interval | None) -> float:
    if interval is None or not 0 < interval.low <= interval.high:
        return _UNKNOWN_REACH
    return (math.log(interval.high) - math.log(interval.low)) / 2
