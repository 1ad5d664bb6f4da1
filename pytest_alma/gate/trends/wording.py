"""What the trends show, and why they mark no step where a reader would look for one. Nothing is escaped yet."""

from __future__ import annotations

from collections.abc import Sequence

from ...reports import wording
from ...results.units import counted
from .steps import Trend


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
