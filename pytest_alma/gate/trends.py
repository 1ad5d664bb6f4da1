"""A benchmark's throughput over several commits, the commits at which its level changed, and the words for both."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from statistics import median, median_low
from typing import NamedTuple

from ..reports import wording
from ..results import Result, cautions
from ..results.statistics import half_width
from ..results.units import counted

_SMALLEST_STEP = math.log(1.05)
# Separate runs differ by at least this much, however narrow the interval within each is.
_LEAST_NOISE = 0.02
# A run whose interval reaches further than this is left out.
_WIDEST_INTERVAL = 0.25
_LEAST_ROUNDS = 4
# High, because the best of all split points is tested, and the noise is estimated from few runs.
_STANDARD_ERRORS = 5
# The median distance between two draws of a normal distribution, in standard deviations.
_MEDIAN_GAP = 0.954
# A few runs say little about the noise, so `_LEAST_NOISE` counts for this many moves between runs.
_MOVES_ASSUMED = 2
# A last run that is this far down is pointed out, even if it proves nothing.
_NOTABLE_DROP = -0.2


@dataclass(frozen=True)
class Step:
    """The level changed by the fraction `change`, starting at point `index`."""

    index: int
    change: float


@dataclass(frozen=True)
class Trend:
    """Timed results of one benchmark on one kind of machine, oldest first.

    `doubtful` has the indices of the points that were too noisy to count towards a step.
    """

    points: tuple[Result, ...]
    steps: tuple[Step, ...]
    doubtful: tuple[int, ...] = ()

    @property
    def quiet_runs(self) -> int:
        return len(self.points) - len(self.doubtful)

    @property
    def drop(self) -> Step | None:
        """How far the level is below its highest, and since when. None if it has recovered."""
        since, level = None, 0.0
        for step in self.steps:
            level = min(0, level + math.log(max(1 + step.change, 1e-300)))
            since = (since or step.index) if level < -_SMALLEST_STEP else None
        return Step(since, math.expm1(level)) if since else None

    @property
    def unconfirmed_drop(self) -> float | None:
        """How far the last run is below its level, where noise keeps that from being a step."""
        earlier = range(self.steps[-1].index if self.steps else 0, len(self.points) - 1)
        peers = [index for index in earlier if index not in self.doubtful] or earlier
        if not peers:
            return None
        change = (self.points[-1].throughput or 0) / median(self.points[index].throughput or 1 for index in peers) - 1
        return change if change < _NOTABLE_DROP else None


class _Point(NamedTuple):
    log: float
    error: float


def trend(points: Sequence[Result]) -> Trend:
    errors = {index: error for index, point in enumerate(points) if (error := _standard_error(point)) is not None}
    quiet = list(errors)
    found = steps([points[index].throughput or 0 for index in quiet], list(errors.values())) if quiet else ()
    return Trend(
        tuple(points),
        tuple(Step(quiet[step.index], step.change) for step in found),
        tuple(index for index in range(len(points)) if index not in errors),
    )


def steps(throughputs: Sequence[float], errors: Sequence[float] = ()) -> tuple[Step, ...]:
    """Split the series at its clearest change of level, again and again, while one stands out from the noise.

    `errors` has the standard error of each throughput's log, as its own run saw it.
    """
    logs = [math.log(value) for value in throughputs]
    noise = _noise_between_runs(logs)
    raw = [_Point(log, max(noise, error)) for log, error in zip(logs, errors or [0] * len(logs), strict=True)]
    # One bad run between two good ones is no change of level.
    points = [sorted(raw[i - 1 : i + 2])[1] if 0 < i < len(raw) - 1 else raw[i] for i in range(len(raw))]
    cuts, stretches = [0, len(points)], [(0, len(points))]
    while stretches:
        start, end = stretches.pop()
        if cut := _clearest_cut(points[start:end]):
            cuts.append(start + cut)
            stretches += [(start, start + cut), (start + cut, end)]
    levels = [(start, median(point.log for point in points[start:end])) for start, end in pairwise(sorted(cuts))]
    return tuple(
        Step(index, math.expm1(min(after - before, 700)))
        for (_, before), (index, after) in pairwise(levels)
        if abs(after - before) > _SMALLEST_STEP
    )


def _standard_error(result: Result) -> float | None:
    """None if the interval does not bound the figure. Steady load, for one, slows a run and leaves it narrow."""
    interval, kinds = result.throughput_interval, {caution.kind for caution in result.cautions}
    if not interval or not 0 < interval.low <= interval.high or kinds & {cautions.DISTURBED, cautions.UNSTABLE}:
        return None
    reach = half_width(interval)
    had_too_few_rounds = cautions.NOISY in kinds and len(result.rounds or ()) < _LEAST_ROUNDS
    return None if had_too_few_rounds or reach > _WIDEST_INTERVAL else math.log1p(reach) / 2


def _noise_between_runs(logs: Sequence[float]) -> float:
    """Noise goes both ways. Without that bound, a short series that falls at each commit would pass for noise."""
    moves = [after - before for before, after in pairwise(logs)]
    if len(moves) < 2:
        return _LEAST_NOISE
    seen = max(_LEAST_NOISE, min(median_low(map(abs, moves)), max(moves), -min(moves)) / _MEDIAN_GAP)
    return _LEAST_NOISE * math.pow(seen / _LEAST_NOISE, len(moves) / (len(moves) + _MOVES_ASSUMED))


def _clearest_cut(points: Sequence[_Point]) -> int | None:
    weights = list(accumulate(point.error**-2 for point in points))
    sums = list(accumulate(point.log * point.error**-2 for point in points))

    def contrast(cut: int) -> float:
        """In standard errors."""
        before, after = weights[cut - 1], weights[-1] - weights[cut - 1]
        shift = (sums[-1] - sums[cut - 1]) / after - sums[cut - 1] / before
        return abs(shift) / math.sqrt(1 / before + 1 / after)

    cut = max(range(1, len(points)), key=contrast, default=None)
    return cut if cut and contrast(cut) > _STANDARD_ERRORS else None


def clauses(trends: Sequence[Trend]) -> list[str]:
    """For a headline: the drops, or else what may hide one."""

    def scope(amount: int) -> str:
        return f" in {amount:,} of {counted(len(trends), 'benchmark')}" if len(trends) > 1 else ""

    if drops := [(drop.change, wording.commit(one.points[drop.index])) for one in trends if (drop := one.drop)]:
        change, commit = min(drops)
        return [f"throughput fell{scope(len(drops))} by {_most(change, len(drops))} from {commit}"]
    found = []
    if low := [depth for one in trends if (depth := one.unconfirmed_drop)]:
        found.append(f"an unconfirmed drop of {_most(min(low), len(low))}{scope(len(low))}")
    if unjudged := [one for one in trends if one.quiet_runs < 2]:
        runs = "too few runs were" if any(one.quiet_runs for one in unjudged) else "no run was"
        found.append(f"{runs} quiet enough to judge the trend{scope(len(unjudged))}")
    return found


def explanation(trend: Trend) -> str:
    """Why no step is marked where a reader would look for one."""
    said = []
    if trend.quiet_runs < 2:
        said.append(f"{'Only one' if trend.quiet_runs else 'No'} run was quiet enough to judge.")
    if change := trend.unconfirmed_drop:
        is_doubtful = len(trend.points) - 1 in trend.doubtful or trend.quiet_runs < 2
        why = "noise may be the cause" if is_doubtful else "that is within the noise of these runs"
        said.append(f"The last run is {-change:.0%} below those before it, but {why}. Measure again.")
    if not said and not trend.steps:
        said.append("No change of level stands out from the noise. One odd run between two ordinary ones is none.")
    return " ".join(said)


def _most(change: float, amount: int) -> str:
    return f"{'up to ' if amount > 1 else ''}{-change:.0%}"
