"""Find the highest request rate whose latency is within the limit."""

from __future__ import annotations

from collections.abc import Callable

from ..results import units

# As shares of the capacity. Above the first, no run of a usual length tells a long queue from an endless one.
HIGHEST, LOWEST = 0.95, 0.01
_PRECISION = 0.05
_MOST_RUNS = 16
# A full run sees slow calls that the probes did not. The rate then falls by these factors, one after the other.
_RETREATS = (0.9, 0.9, 0.8, 0.6, 0.4)

# Runs a rate, briefly or in full, and says how it missed the limit.
Miss = Callable[[float, bool], str | None]


def first_rate(capacity: float) -> float:
    return _rounded(HIGHEST * capacity / 2)


def search(miss: Miss, capacity: float, has_time_for: Callable[[float], bool]) -> tuple[float, str]:
    """The rate to report, whose last run stands for it, and what to say of the search."""
    misses: dict[float, str] = {}
    rate = _bisect(miss, capacity, has_time_for, misses) or min(misses)
    for factor in (*_RETREATS, 0):
        if (missed := miss(rate, True)) is None:
            return rate, f"chose {units.requests(rate)}: {_why_no_higher(rate, capacity, misses)}"
        misses[rate] = missed
        lower = _rounded(rate * factor)
        if lower < LOWEST * capacity or not has_time_for(lower):
            break
        rate = lower
    return rate, f"no request rate that was tried is within the limit: at {units.number(rate)}, {misses[rate]}"


def _bisect(miss: Miss, capacity: float, has_time_for: Callable[[float], bool], misses: dict[float, str]) -> float:
    """The highest rate whose probe passed, or 0. It adds the others to `misses`."""
    low, confirmed = 0.0, set[float]()
    for _ in range(_MOST_RUNS):
        high = min(misses, default=HIGHEST * capacity)
        rate = _rounded((low + high) / 2)
        if high - low <= _PRECISION * high or rate < LOWEST * capacity:
            # One hiccup of the machine must not rule out all higher rates.
            if not misses or high in confirmed:
                break
            rate = high
            confirmed.add(high)
        if (low or misses) and not has_time_for(rate):
            break
        if missed := miss(rate, False):
            misses[rate] = missed
        else:
            low = rate
            misses.pop(rate, None)
    return low


def _why_no_higher(rate: float, capacity: float, misses: dict[float, str]) -> str:
    if above := min((one for one in misses if one > rate), default=None):
        return f"at {units.number(above)}, {misses[above]}"
    if rate >= (1 - _PRECISION) * HIGHEST * capacity:
        return f"the search ends at {HIGHEST:.0%} of capacity"
    return "timeout left no time to try a higher one"


def _rounded(rate: float) -> float:
    return float(f"{rate:.3g}")
