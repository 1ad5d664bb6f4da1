"""The steps of a bisection, and what it prints."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

import pytest

from ...errors import UsageError
from ...processes.pool import Pool
from ...reports.text import printable
from ...results import Comparison
from .. import faults
from ..checkout.building import BuildFailed
from ..checkout.repository import Repository
from ..commits.tests import CommitTests
from . import commits, halving
from .commits import CannotRun
from .halving import Answer, Found

_TOO_SMALL = (
    "No slow commit: any slowdown between the two is too small to find. It is within max_regression or the noise."
    " To look for a smaller one, lower --alma-max-regression after `--`. Both commits ran this checkout's test files,"
    " so a change in those cannot show."
)


class Search:
    def __init__(self, config: pytest.Config, pool: Pool, good: str, bad: str) -> None:
        self._config = config
        self._pool = pool
        self._repository = Repository.around(config.rootpath)
        self._good, self._bad = map(self._repository.commit, (good, bad))
        if self._good == self._bad or not self._repository.descends(self._bad, self._good):
            shallow = " This clone is shallow: run `git fetch --unshallow`." * self._repository.is_shallow()
            raise UsageError(f"{good} does not come before {bad}. Name the older, faster commit first.{shallow}")
        self._nodeid, self._threshold = "", 0.0

    def run(self, nodeids: Sequence[str]) -> Answer:
        if not nodeids:
            raise UsageError("no benchmark is selected. After `--`, name tests that use the alma fixture.")
        with self._at(self._good) as good:
            if (whole := self._worst(nodeids, good)) is None:
                return Answer(None, [_TOO_SMALL])
            self._threshold = halving.threshold(whole.change or 0, whole.max_regression)
            _say(f"Searching with {self._nodeid}, for the first commit that is {self._threshold:.1%} slower.")
            found = self._search(good, self._good, self._bad)
        return Answer(found.commit, list(self._conclusion(found, whole)))

    def _worst(self, nodeids: Sequence[str], good: CommitTests) -> Comparison | None:
        """Choose the benchmark that lost most between the two ends."""
        _say(f"Comparing {self._title(self._bad)} with {self._title(self._good)}")
        seen = {}
        with self._at(self._bad) as bad:
            for nodeid in nodeids:
                try:
                    seen[nodeid] = verdict, comparison = commits.compare(
                        nodeid, bad, good, self._pool, items=len(nodeids)
                    )
                    _say(f"  {nodeid}: {verdict}, {_change(comparison)}")
                except CannotRun as error:
                    _say(f"  {nodeid}: cannot be compared: {error}")
        if not seen:
            raise UsageError("no selected benchmark runs at both ends. Name two commits at which these tests pass.")
        slower = {nodeid: comparison for nodeid, (verdict, comparison) in seen.items() if verdict == "slower"}
        if not slower:
            return None
        self._nodeid = min(slower, key=lambda nodeid: slower[nodeid].change or 0)
        return slower[self._nodeid]

    def _search(self, good: CommitTests, fast: str, slow: str) -> Found:
        """Along the first parents, and then into the branch that a merge brought in, if that was slow already."""
        line = self._repository.run("rev-list", "--first-parent", "--reverse", f"{fast}..{slow}").split()
        found = halving.first_slow([fast, *line], lambda commit: self._is_slow(commit, good))
        for merged in self._parents(found.commit)[1:] if not found.skipped else ():
            if not self._repository.descends(found.before, merged) and self._is_slow(merged, good):
                inside = self._search(good, found.before, merged)
                # The branch may have begun before the good commit, and only lack what made that one fast.
                if inside.before != found.before or not self._began_slow(inside, good):
                    return inside
        return found

    def _began_slow(self, found: Found, good: CommitTests) -> bool:
        start = next(iter(self._parents([*found.skipped, found.commit][0])), None)
        return (
            start is not None and not self._repository.descends(start, self._good) and bool(self._is_slow(start, good))
        )

    def _is_slow(self, commit: str, good: CommitTests) -> bool | None:
        try:
            with self._at(commit) as tests:
                verdict, comparison = commits.compare(self._nodeid, tests, good, self._pool, limit=self._threshold)
        except (CannotRun, BuildFailed) as error:
            _say(f"  skipped {self._title(commit)}: {str(error).splitlines()[0]}")
            return None
        is_slow = verdict == "slower" or (verdict == "inconclusive" and (comparison.change or 0) < -self._threshold)
        unsure = ", by a narrow margin" * (verdict == "inconclusive")
        _say(f"  {'slow' if is_slow else 'fast'}    {self._title(commit)}: {_change(comparison)}{unsure}")
        return is_slow

    def _conclusion(self, found: Found, whole: Comparison) -> Iterator[str]:
        """Measure the step itself, which checks the search and shows the operators."""
        before = found.before if found.skipped else next(iter(self._parents(found.commit)), found.before)
        try:
            with self._at(found.commit) as newer, self._at(before) as older:
                step = commits.compare(
                    self._nodeid, newer, older, self._pool, limit=self._threshold / 2, explained=True
                )[1]
        except (CannotRun, BuildFailed) as error:
            yield (f"The commit could not be compared with the one before it: {error}")
        else:
            yield (f"Against {before[:10]}, which comes before it, the commit changes throughput by {_change(step)}.")
            if halving.is_spread(step.change or 0, whole.change or 0):
                yield (
                    f"The slowdown is spread over several commits: in all it is {whole.change:+.1%}."
                    f" To look for the next one, bisect again with {found.commit[:10]} as the good commit."
                )
            yield from (faults.cause_lines(step))
        if found.skipped:
            yield ("These commits come just before it and do not run, so the cause may be in one of them:")
            yield from (f"  {self._title(commit)}" for commit in found.skipped)
        doubt = " that runs" * bool(found.skipped)
        yield (f"{found.commit} is the first slow commit{doubt}: {self._subject(found.commit)}")

    def _at(self, commit: str) -> AbstractContextManager[CommitTests]:
        return commits.tests_at(commit, self._config, self._pool, self._repository)

    def _parents(self, commit: str) -> list[str]:
        return self._repository.run("rev-parse", f"{commit}^@").split()

    def _subject(self, commit: str) -> str:
        return self._repository.run("log", "-1", "--no-show-signature", "--format=%s", commit).strip()

    def _title(self, commit: str) -> str:
        return f"{commit[:10]} ({self._subject(commit)[:50]})"


def _change(comparison: Comparison) -> str:
    interval = comparison.interval
    return f"{comparison.change:+.1%}" + (
        f" (interval {interval.low:+.1%} to {interval.high:+.1%})" if interval else ""
    )


def _say(line: str) -> None:
    print(printable(line), flush=True)
