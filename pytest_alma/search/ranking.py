"""Each test's results in order, which differ by more than the measurement can tell, and which of them to ship."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from ..conversions.step import TOLERANCES
from ..results import Interval, Result, cautions, figures, units
from ..results.figures import Figure
from . import fitness
from .places import placement
from .references import drift_between, eager_throughput
from .rows import Row, rows_of

# What a repetition penalty costs a saved CTranslate2 decoder, by benchmarks/loaded_generation.py. Sampling costs more.
_SLOWDOWN_IN_USE = 3
# A process has a speed of its own, which the interval of one pair does not include.
PROCESS_BIAS = math.log(1.03)
# For a figure that came without an interval.
_UNKNOWN_REACH = math.log(1.05)
# An interval that spans more shows a poor measurement, and not that the rows are alike.
_WIDEST_TIE = math.log1p(units.WIDEST_PERCENTAGE)


@dataclass(frozen=True)
class Ranking:
    """With `keeps_original`, `best` is an EAGER row or, where the test has none, the best conversion."""

    test: str
    rows: tuple[Row, ...]
    best: Row | None
    ties: tuple[Row, ...]
    keeps_original: bool = False

    @property
    def timed(self) -> list[Row]:
        return [row for row in self.rows if row.rank]

    @property
    def checked_only(self) -> list[Row]:
        untimed = [row for row in self.rows if not row.rank]
        return [row for row in untimed if row.result.status == "success" or fitness.misses_metric_limit(row.result)]

    @property
    def measured(self) -> list[Row]:
        return self.timed + self.checked_only

    @property
    def contenders(self) -> list[Row]:
        """The rows that a reader has to choose among."""
        return [self.best, *self.ties] if self.best else []

    @property
    def failures(self) -> list[Row]:
        return [row for row in self.rows if row.result.status in ("failed", "error")]

    @property
    def skips(self) -> dict[str, list[Row]]:
        by_reason: dict[str, list[Row]] = {}
        for row in self.rows:
            if row.result.status == "skipped":
                by_reason.setdefault(row.result.reason or "no reason given", []).append(row)
        return by_reason


def rankings(results: Iterable[Result]) -> list[Ranking]:
    """One for each test, ordered by id, since xdist delivers results in any order."""
    by_test: dict[str, list[Result]] = {}
    for result in results:
        by_test.setdefault(result.test or result.nodeid, []).append(result)
    return [_rank(test, by_test[test]) for test in sorted(by_test)]


def best_trade_offs(ranking: Ranking, quality: Figure = figures.OUTPUT_ERROR) -> list[Row]:
    """The rows that no other row beats in both speed and quality."""
    found, best = [], None
    for row in ranking.timed:
        value = quality.of(row.result)
        if value is None or row.result.status != "success" or row.result.fell_back:
            continue
        if best is None or quality.is_worse(best, than=value):
            found.append(row)
            best = value
    return found


def _rank(test: str, results: Sequence[Result]) -> Ranking:
    rows = rows_of(results)
    eligible = _at_their_highest([row for row in rows if row.rank and not fitness.objection(row.result)])
    eligible = [row for row in eligible if not is_overtaken_in_use(row, eligible)]
    if not eligible:
        return Ranking(test, rows, None, ())
    contenders = [row for row in eligible if are_tied(eligible[0], row)]
    faster = [] if any(map(_is_eager, contenders)) else [row for row in contenders if _beats_eager(row, rows)]
    eager = next(filter(_is_eager, eligible), None)
    # An original that missed a limit is not one to keep.
    keeps_original = not faster and (eager is not None or not any(_is_eager(row) and row.rank for row in rows))
    choices = faster or contenders
    best = eager if keeps_original and eager else next(filter(_is_lossless, choices), choices[0])
    return Ranking(
        test, rows, best, tuple(row for row in eligible if row is not best and are_tied(best, row)), keeps_original
    )


def _at_their_highest(rows: Sequence[Row]) -> list[Row]:
    """Rows that differ only in their rate are one choice, and the one that bore the most speaks for it."""
    highest: dict[Hashable, float] = {}
    for row in rows:
        highest[choice_of(row.result)] = max(highest.get(choice_of(row.result), 0), row.result.request_rate or 0)
    return [row for row in rows if (row.result.request_rate or 0) == highest[choice_of(row.result)]]


def choice_of(result: Result) -> Hashable:
    """All that sets a row apart, but for its request rate."""
    return result.conversion, result.batch_size, result.callers, result.processes, result.inputs, placement(result)


def is_overtaken_in_use(row: Row, good_enough: Iterable[Row]) -> bool:
    """Whether its saved model loses so much of the timed speed that a row which keeps its own would be faster."""

    def slows(one: Row) -> bool:
        return bool(cautions.of_kind(one.result.cautions, cautions.SLOWER_IN_USE))

    in_use = row.throughput / _SLOWDOWN_IN_USE
    return slows(row) and any(other.throughput > in_use and not slows(other) for other in good_enough)


def faster_eager_elsewhere(best: Row, rows: Iterable[Row]) -> Row | None:
    """A CPU-only row in a GPU test beats eager on the CPU, which is not what the user would otherwise run."""
    others = (row for row in rows if row.rank and row.reference is not best.reference)
    return next((row for row in others if row.reference and row.reference.throughput > best.throughput), None)


def _beats_eager(row: Row, rows: Iterable[Row]) -> bool:
    if row.result.speedup is not None and not gains(row.result):
        return False
    return not faster_eager_elsewhere(row, (other for other in rows if other.result.status == "success"))


def gains(result: Result) -> bool:
    """Whether it is clearly faster than the eager model that it was timed beside."""
    return (result.speedup or 0) >= 1 and not ties_with_eager(result) and not loses_over_all_calls(result)


def speedup_in_use(result: Result) -> float:
    slows = cautions.of_kind(result.cautions, cautions.SLOWER_IN_USE)
    return (result.speedup or 0) / (_SLOWDOWN_IN_USE if slows else 1)


def _is_eager(row: Row) -> bool:
    return row.result.ran == "EAGER"


def _is_lossless(row: Row) -> bool:
    return row.result.output_error is not None and row.result.output_error <= TOLERANCES["fp32"]


def are_tied(one: Row, other: Row) -> bool:
    """Their intervals come within the bias of each other, or across groups within that and the machine's drift."""
    allowed = _reach(one) + _reach(other) + PROCESS_BIAS
    if one.reference is None or one.reference is not other.reference:
        allowed += drift_between(one.reference, other.reference)
    return abs(math.log(one.throughput) - math.log(other.throughput)) <= min(allowed, _WIDEST_TIE)


def ties_with_eager(result: Result) -> bool:
    """By its own pair, so that EAGER need not be among the rows."""
    speedup = result.speedup or 0
    return speedup > 0 and abs(math.log(speedup)) <= min(speedup_reach(result) + PROCESS_BIAS, _WIDEST_TIE)


def loses_over_all_calls(result: Result) -> bool:
    """A speed-up leaves out the most uneven rounds, and with them any stalls of the conversion's own."""
    eager = eager_throughput(result)
    return math.log(eager) - math.log(result.throughput or eager) > PROCESS_BIAS if eager else False


def _reach(row: Row) -> float:
    """The log of how far the figure that is shown may be off."""
    return speedup_reach(row.result) if row.is_rescaled else _half(row.result.throughput_interval)


def speedup_reach(result: Result) -> float:
    """Eager's is 1 by definition. A baseline keeps only the throughput's interval, which is seldom the narrower."""
    return 0.0 if result.ran == "EAGER" else _half(result.speedup_interval or result.throughput_interval)


def _half(interval: Interval | None) -> float:
    if interval is None or not 0 < interval.low <= interval.high:
        return _UNKNOWN_REACH
    return (math.log(interval.high) - math.log(interval.low)) / 2
