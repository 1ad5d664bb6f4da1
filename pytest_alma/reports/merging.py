"""Join results files: shards of one commit into one report, and several commits into trends."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from datetime import datetime, timezone

from ..gate.trends import Trend, trend
from ..results import Result
from ..results.units import counted
from ..search.places import device_type, hardware
from ..search.rows import is_timed
from .contents import Contents


def merge(results: Iterable[Result]) -> Contents:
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
