"""The steps of a bisection, and what it prints."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import pytest

from ...conversions.selectors import parse
from ...errors import AlmaError, UsageError
from ...jobs.job import Job
from ...measure.measuring import Bench
from ...processes.deadline import Deadline
from ...processes.pool import Pool
from ...reports.text import printable
from ...results import Comparison, Result, Verdict
from ...session import reference_metric
from ...session.experiment import Experiment
from ...session.judging import Measured
from ...session.outcome import of_trial
from ...session.trial import Trial
from .. import faults
from ..checkout.creating import BuildFailed
from ..checkout.provenance import SharedCode
from ..checkout.repository import Repository
from ..commits.protocol import Request
from ..commits.tests import CommitTests, Tree, original_variables
from ..ref.comparing import PairedComparison
from ..ref.pairs import Incomparable
from ..stopping import UntilRoughlyWatched

_TOO_SMALL = (
    "No slow commit: any slowdown between the two is too small to find. It is within max_regression or the noise."
    " To look for a smaller one, lower --alma-max-regression after `--`. Both commits ran this checkout's test files,"
    " so a change in those cannot show."
)
# Only speed is asked for.
_SETTINGS = {"gate_on": None, "check": False, "request_rate": None}
# A commit that accounts for less of the whole slowdown shares it with others.
_MOST_OF_IT = 2 / 3


class CannotRun(Exception):
    """One of the two commits does not run the benchmark."""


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
            self._threshold = threshold(whole.change or 0, whole.max_regression)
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
                    verdict, comparison = seen[nodeid] = self._compare(
                        Request(nodeid, _SETTINGS), bad, good, len(nodeids)
                    )
                    _say(f"  {nodeid}: {verdict}, {faults.change_of(comparison)}")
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
        found = first_slow([fast, *line], lambda commit: self._is_slow(commit, good))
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
                verdict, comparison = self._compare(self._request(self._threshold), tests, good)
        except (CannotRun, BuildFailed) as error:
            _say(f"  skipped {self._title(commit)}: {str(error).splitlines()[0]}")
            return None
        is_slow = verdict == "slower" or (verdict == "inconclusive" and (comparison.change or 0) < -self._threshold)
        unsure = ", by a narrow margin" * (verdict == "inconclusive")
        _say(f"  {'slow' if is_slow else 'fast'}    {self._title(commit)}: {faults.change_of(comparison)}{unsure}")
        return is_slow

    def _conclusion(self, found: Found, whole: Comparison) -> Iterator[str]:
        """Measure the step itself, which checks the search and shows the operators."""
        before = found.before if found.skipped else next(iter(self._parents(found.commit)), found.before)
        try:
            with self._at(found.commit) as newer, self._at(before) as older:
                _, step = self._compare(self._request(self._threshold / 2), newer, older, explained=True)
        except (CannotRun, BuildFailed) as error:
            yield f"The commit could not be compared with the one before it: {error}"
        else:
            change = faults.change_of(step)
            yield f"Against {before[:10]}, which comes before it, the commit changes throughput by {change}."
            if is_spread(step.change or 0, whole.change or 0):
                yield (
                    f"The slowdown is spread over several commits: in all it is {whole.change:+.1%}."
                    f" To look for the next one, bisect again with {found.commit[:10]} as the good commit."
                )
            yield from faults.cause_lines(step)
        if found.skipped:
            yield "These commits come just before it and do not run, so the cause may be in one of them:"
            yield from (f"  {self._title(commit)}" for commit in found.skipped)
        doubt = " that runs" * bool(found.skipped)
        yield f"{found.commit} is the first slow commit{doubt}: {self._subject(found.commit)}"

    @contextmanager
    def _at(self, commit: str) -> Iterator[CommitTests]:
        """With this checkout's tests."""
        config, pool = self._config, self._pool
        with pool.folder("commit") as folder:
            tree = Tree.of(self._repository, commit, folder, config, pool)
            tree = tree.with_files(tree.differing_tests(config))
            tests = CommitTests(config, pool, tree, sys.executable, original_variables(config))
            try:
                yield tests
                tests.finish()
            finally:
                tests.kill()

    def _compare(
        self, request: Request, newer: CommitTests, older: CommitTests, items: int = 1, *, explained: bool = False
    ) -> tuple[Verdict, Comparison]:
        def vet(*modules: Mapping[str, str]) -> None:
            for tree, loaded in zip((newer.tree, older.tree), modules, strict=True):
                tree.provenance.require(loaded, tree.redirect.checkout)

        try:
            with _job(newer, request) as job, _job(older, request) as reference:
                measured = _measured(request.nodeid, job, Bench(self._pool, Deadline(job.settings.timeout)))
                paired = PairedComparison(measured, reference, vet, items)
                verdict, comparison = paired.run(Comparison(older.tree.commit[:10], job.settings.max_regression))
                return verdict, paired.with_causes(comparison) if explained else comparison
        except SharedCode:
            raise
        except (AlmaError, Incomparable) as error:
            raise CannotRun(str(error).partition("\n")[0]) from None

    def _request(self, limit: float) -> Request:
        return Request(self._nodeid, {**_SETTINGS, "max_regression": limit})

    def _parents(self, commit: str) -> list[str]:
        return self._repository.run("rev-parse", f"{commit}^@").split()

    def _subject(self, commit: str) -> str:
        return self._repository.run("log", "-1", "--no-show-signature", "--format=%s", commit).strip()

    def _title(self, commit: str) -> str:
        return f"{commit[:10]} ({self._subject(commit)[:50]})"


def _say(line: str) -> None:
    print(printable(line), flush=True)


@contextmanager
def _job(tests: CommitTests, request: Request) -> Iterator[Job]:
    with tests.process.offer(request, tests.patience()) as offer:
        if isinstance(offer, str):
            fix = tests.tree.provenance.untracked.advice_on(offer)
            raise CannotRun(f"at {tests.tree.commit[:10]}, {offer}" + (f". {fix}" if fix else ""))
        tests.tree.provenance.require(offer.modules, tests.tree.redirect.checkout)
        yield offer.job.with_settings(batch_size=None) if offer.job.settings.batch_size == "auto" else offer.job


def _measured(nodeid: str, job: Job, bench: Bench) -> Measured:
    conversion = parse(job.conversion)
    if conversion.calibrates or job.settings.dynamic_shapes:
        job = reference_metric.added_to(job, bench)  # it shapes the build
    trial = Trial.take(job, bench, paired=False, rule=UntilRoughlyWatched).succeeded()
    result = of_trial(trial, Result(nodeid, job.conversion, "success"))
    return Measured(Experiment(conversion, job.settings, None, (), job.scenario), trial, result, bench)


class Found(NamedTuple):
    """`skipped` lie between the last commit that is known to be fast, `before`, and `commit`."""

    commit: str
    before: str
    skipped: Sequence[str]


class Answer(NamedTuple):
    """The first slow commit, if there is one, and the last words of the search."""

    commit: str | None
    lines: Sequence[str]


def first_slow(line: Sequence[str], is_slow: Callable[[str], bool | None]) -> Found:
    """The line's first commit is fast, and its last is slow. `is_slow` gives None for one that does not run."""
    low, high, skipped = 0, len(line) - 1, set()
    while untried := [place for place in range(low + 1, high) if place not in skipped]:
        place = min(untried, key=lambda place: abs(2 * place - low - high))
        slow = is_slow(line[place])
        if slow is None:
            skipped.add(place)
        else:
            low, high = (low, place) if slow else (place, high)
    return Found(line[high], line[low], line[low + 1 : high])


def threshold(whole_change: float, limit: float) -> float:
    """The drop from which a commit counts as slow. Halfway is where a single step is told apart most surely."""
    return min(-math.expm1(math.log1p(whole_change) / 2), max(limit, 0.05))


def is_spread(step: float, whole_change: float) -> bool:
    return math.log1p(step) > _MOST_OF_IT * math.log1p(whole_change)
