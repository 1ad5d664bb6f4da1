"""Judge measurements against a stored figure, which was taken at another time and so in other conditions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import median, stdev

from ...results import Comparison, Interval, Result, Verdict, cautions, figures, statistics
from .. import causes
from .entries import mismatches

MEASUREMENTS = 4
_HALF = math.log(0.5)
_NEARLY_HALF = math.log(0.65)
_FALSE_ALARMS = 0.025
# A model suffers more from a busy neighbour than the small calibration workload does.
_AMPLIFICATION = 3
_STALE_GAIN = 0.2
# How far beyond the limit an interval may reach, and how far the calibration may move by chance.
_BLUR, _OTHER_MACHINE = 0.1, math.log(1.25)
# Other load seldom leaves a model less than a third of its speed.
_WORST_LOAD = math.log(3)
_STORE_AGAIN = "Store the baseline again, on an idle machine and at a commit that is known to be good."


def judge(entry: Result | None, runs: Sequence[Result], blank: Comparison, items: int) -> tuple[Verdict, Comparison]:
    """`runs` are measurements of one item, each in a fresh worker."""
    if entry is None:
        return "new", replace(blank, throughput=runs[-1].throughput, reason=f"{blank.reference} has no entry for it")
    if differing := mismatches(entry, runs[-1]):
        return "incomparable", replace(blank, throughput=runs[-1].throughput, reason="; ".join(differing.values()))
    if entry.status != "success":
        reason = "its entry is the result of a test that failed"
        return "incomparable", replace(blank, throughput=runs[-1].throughput, reason=reason, advice=_STORE_AGAIN)
    logs = [math.log(_throughput(run) / _throughput(entry)) for run in runs]
    limit = math.log1p(-blank.max_regression)
    # Other load only ever slows a model down, so one measurement within the limit clears it.
    cleared = max(logs) >= limit and median(logs) >= min(_HALF, limit)
    change = max(logs) if cleared else median(logs)
    reach = math.hypot(_reach(entry), median(map(_reach, runs)), stdev(logs) if len(logs) > 1 else 0)
    comparison = replace(
        blank,
        throughput=_throughput(entry) * math.exp(change),
        reference_throughput=entry.throughput,
        change=math.expm1(change),
        interval=Interval(math.expm1(change - reach), math.expm1(change + reach)),
        notes=tuple(causes.changed_values(entry.versions, runs[-1].versions)),
    )
    if cleared:
        return _cleared(entry, runs, comparison)
    if _has_collapsed(entry, runs, change):
        return "slower", comparison
    if doubt := _doubt(entry, runs, logs, limit, items):
        advice = "--alma-against=REF times both commits in turns, which cancels that out"
        return "inconclusive", replace(comparison, reason=f"{doubt}; {advice}")
    return "slower", comparison


def needs_another(verdict: Verdict, comparison: Comparison, runs: Sequence[Result]) -> bool:
    """Whether a suspected drop is still to be confirmed in a fresh worker."""
    collapsed = verdict == "slower" and len(runs) >= 3 and math.log1p(comparison.change or 0) < _HALF
    is_open = verdict in ("slower", "inconclusive") and comparison.advice is None
    return is_open and len(runs) < MEASUREMENTS and not collapsed


def staleness(comparison: Comparison) -> str | None:
    """What to say of a baseline that the code has left far behind."""
    change, limit = comparison.change or 0, comparison.max_regression
    if change <= max(_STALE_GAIN, 2 * limit):
        return None
    hidden = 1 - (1 - limit) / (1 + change)
    return f"the baseline is so slow that it would hide a drop of {hidden:.0%}: refresh it with --alma-update-baseline"


def _cleared(entry: Result, runs: Sequence[Result], comparison: Comparison) -> tuple[Verdict, Comparison]:
    """No drop was seen, which says little if one could not have been."""
    change, limit = comparison.change or 0, comparison.max_regression
    if handicap := _handicap(entry, runs, math.log1p(change) - math.log1p(-limit)):
        reason = f"{handicap}, so its figure could hide a slowdown"
        return "inconclusive", replace(comparison, reason=reason, advice=_STORE_AGAIN)
    reach = math.hypot(_reach(entry), _reach(max(runs, key=_throughput)))
    if (1 + change) * math.exp(-reach) < 1 - limit - _BLUR:
        return "inconclusive", replace(comparison, reason="the timings vary too much to rule out a drop")
    if note := staleness(comparison):
        comparison = replace(comparison, notes=(*comparison.notes, note))
    assert comparison.interval is not None
    return "faster" if change > limit and comparison.interval.low > 0 else "unchanged", comparison


def _handicap(entry: Result, runs: Sequence[Result], margin: float) -> str | None:
    """Why the stored figure is below what the stored code could do. `margin` is the log of the lead over the limit."""
    if margin < _WORST_LOAD and (disturbances := disturbances_of([entry])):
        return f"the baseline was stored on a busy machine ({disturbances[0]})"
    if (shift := machine_shift(entry, runs)) > max(margin, _OTHER_MACHINE):
        return f"the machine itself is {math.expm1(shift):.0%} faster than when the baseline was stored"
    return None


def _has_collapsed(entry: Result, runs: Sequence[Result], drop: float) -> bool:
    """Whether the model is down to less than half, which fails however unsteady the machine is."""
    # Bursts of load can halve the mean, here or in the stored run, and leave the typical call alone.
    if drop + median(map(_skew, runs)) - _skew(entry) < _HALF:
        return True
    # A machine that is faster today must not lift a collapse over the line. The calibration is too short
    # to be trusted with a small drop.
    lift = max(0, machine_shift(entry, runs)) if drop < _NEARLY_HALF else 0
    return drop - lift < _HALF and not all(disturbances_of([run]) for run in runs)


def _skew(result: Result) -> float:
    latency = figures.time_per_call(result)
    return math.log(latency.mean / latency.p50) if latency and 0 < latency.p50 < latency.mean else 0.0


def disturbances_of(runs: Sequence[Result]) -> list[str]:
    return [text for run in runs for text in cautions.of_kind(run.cautions, cautions.DISTURBED)]


def _doubt(entry: Result, runs: Sequence[Result], logs: Sequence[float], limit: float, items: int) -> str | None:
    """Why the machine, and not the code, may have caused the drop."""
    drop, shift = median(logs), machine_shift(entry, runs)
    if drop - _AMPLIFICATION * min(0, shift) >= limit:
        return f"the machine itself is {-math.expm1(shift):.1%} slower than when the baseline was stored"
    if disturbances := disturbances_of(runs):
        return f"the machine is unsteady ({disturbances[0]})"
    speeds = [math.log(run.machine_speed) for run in (entry, *runs) if run.machine_speed and run.machine_speed > 0]
    # Stalls that come in every fresh worker, with no other load in sight, are the model's.
    own_stalls = len(runs) > 1 and min(map(_skew, runs)) - _skew(entry) > -drop / 2
    within_runs = 0 if own_stalls else median(map(_reach, runs))
    wobble = max(_reach(entry), within_runs, max(speeds, default=0) - min(speeds, default=0))
    if drop + _AMPLIFICATION * wobble >= limit:
        return f"the machine is unsteady (its speed varies by {math.expm1(wobble):.1%})"
    if len(logs) > 1 and drop + scatter(logs, items) >= 0:
        return f"the machine is unsteady (fresh workers differ by {math.expm1(max(logs) - min(logs)):.1%})"
    return None


def scatter(logs: Sequence[float], decisions: int) -> float:
    """How far the stored figure, one more draw from the same processes, can lie from these by chance."""
    error = stdev(logs) * math.sqrt(1 + 1 / len(logs))
    return statistics.t_quantile(_FALSE_ALARMS / max(decisions, 1), len(logs) - 1) * error


def machine_shift(entry: Result, runs: Sequence[Result]) -> float:
    """The log of the calibration workload's speed now over its stored speed."""
    speeds = [run.machine_speed for run in runs if run.machine_speed and run.machine_speed > 0]
    stored = entry.machine_speed or 0
    return math.log(median(speeds) / stored) if speeds and stored > 0 else 0.0


def _reach(result: Result) -> float:
    interval = result.throughput_interval
    return math.log1p(statistics.half_width(interval)) if interval and 0 < interval.low <= interval.high else 0.0


def _throughput(result: Result) -> float:
    assert result.throughput
    return result.throughput
