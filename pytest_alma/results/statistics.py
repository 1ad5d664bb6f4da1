"""Estimates and intervals from raw timings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from . import Interval, Latency, Round

# Neighbouring rounds share the machine's mood, so intervals come from this many longer stretches.
STRETCHES = 8


def percentile(ordered: Sequence[float], fraction: float) -> float:
    """Linear interpolation in sorted values."""
    position = fraction * (len(ordered) - 1)
    low, high = ordered[math.floor(position)], ordered[math.ceil(position)]
    return min(high, low + (high - low) * (position % 1))


def latency(calls: Sequence[float]) -> Latency:
    ordered = sorted(calls)
    quantiles = tuple(percentile(ordered, step / 20) for step in range(21))
    return Latency(fmean(ordered), quantiles[10], quantiles[18], percentile(ordered, 0.99), quantiles)


def t_tail(t: float, degrees: int) -> float:
    """P(T > t) for Student's t, by the finite series for whole degrees of freedom."""
    angle = math.atan(t / math.sqrt(degrees))
    odd = degrees % 2
    term, total = math.cos(angle) if odd else 1.0, 0.0
    for k in range(odd, degrees - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (k + 1) / (k + 2)
    inside = math.sin(angle) * total
    return (1 - ((angle + inside) * 2 / math.pi if odd else inside)) / 2


def t_quantile(tail: float, degrees: int) -> float:
    """The t with P(T > t) = `tail`, for a tail of at most 0.5."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if t_tail(math.tan(middle), degrees) > tail else (low, middle)
    return math.tan(high)


def throughput(rounds: Sequence[Round]) -> float:
    return sum(r.samples for r in rounds) / sum(r.seconds for r in rounds)


def throughput_interval(rounds: Sequence[Round]) -> Interval | None:
    return _around(throughput(rounds), [math.log(throughput(part)) for part in _stretches(rounds)])


def log_ratios(rounds: Sequence[Round]) -> list[float]:
    """For each round with a reference, the log of the candidate's rate over the reference's."""
    return [
        math.log(r.samples / r.seconds * r.reference_seconds / r.reference_samples)
        for r in rounds
        if r.reference_samples and r.reference_seconds
    ]


def speedup(rounds: Sequence[Round]) -> float:
    """The ratio of neighbouring turns, less the fifth at each end that a burst of load hit unevenly."""
    ratios = sorted(log_ratios(rounds))
    cut = len(ratios) // 5
    return math.exp(fmean(ratios[cut : len(ratios) - cut]))


def speedup_interval(rounds: Sequence[Round]) -> Interval | None:
    return _around(speedup(rounds), [math.log(speedup(part)) for part in _stretches(rounds)])


def half_width(interval: Interval | None) -> float:
    """How far an interval reaches from its middle, as a fraction."""
    return math.inf if interval is None else math.sqrt(interval.high / interval.low) - 1


def _stretches(rounds: Sequence[Round]) -> list[Sequence[Round]]:
    count = min(STRETCHES, len(rounds))
    return [rounds[len(rounds) * part // count : len(rounds) * (part + 1) // count] for part in range(count)]


def _around(estimate: float, logs: Sequence[float]) -> Interval | None:
    """A 95% interval for an estimate, given the log of the same estimate in each stretch."""
    if len(logs) < 2:
        return None
    reach = math.exp(t_quantile(0.025, len(logs) - 1) * stdev(logs) / math.sqrt(len(logs)))
    return Interval(estimate / reach, estimate * reach)
