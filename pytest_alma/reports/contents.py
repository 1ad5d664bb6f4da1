"""What an output is made from: one run's results, or those of several files."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone

from ..gate.trends import Trend, clauses, trend
from ..results import Result
from ..results.units import counted
from ..search.places import device_type, hardware
from ..search.rows import is_timed
from . import findings, wording


@dataclass(frozen=True)
class Contents:
    """`results` are the current ones. `earlier` and `trends` come from merging files of several commits.

    `lost` says of each benchmark that the gate lost, by node id, whether that is accepted.
    """

    results: Sequence[Result]
    notices: Sequence[str] = ()
    earlier: Sequence[Result] = ()
    trends: Sequence[Trend] = ()
    run_failed: bool = False
    interrupted: bool = False
    lost: Mapping[str, bool] = field(default_factory=dict)

    @property
    def is_red(self) -> bool:
        return self.run_failed or self._has_failures or any(trend.drop for trend in self.trends)

    @property
    def headline(self) -> str:
        """A run can fail although no benchmark did: when the gate compared nothing, say."""
        counts = wording.outcome_counts(self.results)
        failed = ["the run failed"] if self.run_failed and not self._has_failures else []
        run = [counts, *failed, *findings.losses(self.lost), *findings.clauses(self.results)]
        history = clauses(self.trends)
        # A count of passes must not stand in front of a drop.
        return "; ".join([*run, *history] if self.run_failed or self._has_failures else [*history, *run])

    @property
    def _has_failures(self) -> bool:
        return any(result.status in ("failed", "error") for result in self.results)


def merge(results: Iterable[Result]) -> Contents:
    """Shards of one commit become one report, and several commits become trends."""
    by_commit: dict[Hashable, list[Result]] = {}
    for result in sorted(results, key=_time):
        by_commit.setdefault(revision(result), []).append(result)
    commits = [_last_of_each(shards) for shards in by_commit.values()]
    repeats = sum(map(len, by_commit.values())) - sum(map(len, commits))
    notices = [f"Left out {counted(repeats, 'result')} that another file measured later."] if repeats else []
    everything = [result for commit in commits for result in commit]
    if len({r.nodeid for r in everything}) == sum(len({r.nodeid for r in commit}) for commit in commits):
        # No benchmark has a past: a baseline, say, whose entries were updated at different commits.
        return Contents(everything, notices)
    earlier = [result for commit in commits[:-1] for result in commit]
    return Contents(commits[-1], notices, earlier, _trends(everything))


def revision(result: Result) -> Hashable:
    """The code that was measured."""
    source = result.source
    return (source.commit, bool(source.dirty)) if source else (None, False)


def _time(result: Result) -> datetime:
    try:
        time = datetime.fromisoformat(result.source.time.replace("Z", "+00:00") if result.source else "")
    except ValueError:
        time = datetime.min
    return time if time.tzinfo else time.replace(tzinfo=timezone.utc)


def _identity(result: Result) -> Hashable:
    return result.nodeid, hardware(result), device_type(result), result.threads


def _last_of_each(results: Sequence[Result]) -> list[Result]:
    """A shard without a GPU skips what a shard with one measures; the skip then says nothing."""
    ran = {result.nodeid for result in results if result.status != "skipped"}
    return list({_identity(r): r for r in results if r.status != "skipped" or r.nodeid not in ran}.values())


def _trends(results: Sequence[Result]) -> list[Trend]:
    """Those with steps come first. Other hardware or other inputs start a series of their own."""
    series: dict[Hashable, list[Result]] = {}
    for result in filter(is_timed, results):
        series.setdefault((_identity(result), result.inputs), []).append(result)
    found = [trend(points) for points in series.values() if len(points) > 1]
    return sorted(found, key=lambda each: (not each.steps, each.points[0].nodeid))
