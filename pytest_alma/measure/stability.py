"""The stopping rule of an ordinary measurement, and what to say when its figures are not steady."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from statistics import median

from ..results import cautions, statistics, units
from ..results.cautions import Caution
from ..settings import Settings
from ..worker.observations import Turn
from .measurement import as_rounds
from .rounds import Taken, Until, by_side, without_foreign_waits

LEAST_ROUNDS = 8
LEAST_SECONDS = 0.3
# Fewer calls say little about the slowest ones, and may all belong to a slow start.
LEAST_CALLS = 50
STABLE = 0.015
NOISY = 0.05
DRIFT = 0.1

Rule = Callable[[Settings], Until]


class UntilStable(Until):
    """Until the first side's throughput, and its ratio to each other side's, are known well."""

    throughput_precision = speedup_precision = STABLE

    def __init__(self, settings: Settings) -> None:
        self.max_time = settings.max_time
        self._settings = settings

    def undisturbed(self, taken: Sequence[Taken], foreign_seconds: float) -> Sequence[Taken]:
        if self._settings.callers > 1:
            return taken  # they wait for each other's threads
        return without_foreign_waits(taken, foreign_seconds)

    def enough(self, rounds: Sequence[Taken], *, late: bool) -> Sequence[Taken] | None:
        if self._settings.warmup == "auto":
            rounds = rounds[max(map(_late_warm_up, by_side(rounds)), default=0) :]
        has_samples = sum(one.turns[0].samples for one in rounds) >= (self._settings.n_samples or 1)
        return rounds if has_samples and (late or self._is_stable(*by_side(rounds))) else None

    def _is_stable(self, own: Sequence[Turn], *others: Sequence[Turn]) -> bool:
        if len(own) < LEAST_ROUNDS or sum(turn.seconds for turn in own) < LEAST_SECONDS:
            return False
        if any(sum(len(turn.latencies) for turn in side) < LEAST_CALLS for side in (own, *others)):
            return False
        if statistics.half_width(statistics.throughput_interval(as_rounds(own))) > self.throughput_precision:
            return False
        intervals = (statistics.speedup_interval(as_rounds(own, other)) for other in others)
        return all(statistics.half_width(interval) <= self.speedup_precision for interval in intervals)


def unsteadiness(turns: Sequence[Turn]) -> list[Caution]:
    rounds, half = as_rounds(turns), len(turns) // 2
    if len(rounds) < 4:
        return [Caution(cautions.NOISY, f"noisy: only {len(rounds)} rounds fit into max_time")]
    drift = statistics.throughput(rounds[half:]) / statistics.throughput(rounds[:half]) - 1
    if abs(drift) > DRIFT:
        return [Caution(cautions.UNSTABLE, f"unstable: throughput moved by {drift:+.0%} during timing")]
    spread = statistics.half_width(statistics.throughput_interval(rounds))
    reach = f"{spread:.0%}" if spread <= units.WIDEST_PERCENTAGE else f"a factor of {units.number(1 + spread)}"
    return [Caution(cautions.NOISY, f"noisy: throughput is known to within {reach}")] if spread > NOISY else []


def _late_warm_up(turns: Sequence[Turn]) -> int:
    """How many leading turns, at most half, were far slower than the model later became."""
    half = len(turns) // 2
    if len(turns) < LEAST_ROUNDS:
        return 0
    pace = median(turn.seconds / turn.samples for turn in turns[half:])
    return next((index for index, t in enumerate(turns[:half]) if t.seconds / t.samples < 1.25 * pace), half)
