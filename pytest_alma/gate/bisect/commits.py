"""Time one benchmark at two commits, both with this checkout's tests."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import pytest

from ...conversions.selectors import parse
from ...errors import AlmaError
from ...jobs.job import Job
from ...measure.measuring import Bench
from ...processes.deadline import Deadline
from ...processes.pool import Pool
from ...results import Comparison, Result, Verdict
from ...session import reference_metric
from ...session.experiment import Experiment
from ...session.judging import Measured
from ...session.outcome import of_trial
from ...session.trial import Trial
from ..checkout.provenance import SharedCode
from ..checkout.repository import Repository
from ..commits import tests as commit_tests
from ..commits.tests import CommitTests, Tree
from ..ref.comparing import PairedComparison
from ..ref.pairs import Incomparable
from ..stopping import UntilRoughlyWatched

# Only speed is asked for.
_SETTINGS = {"gate_on": None, "check": False, "request_rate": None}


class CannotRun(Exception):
    """One of the two commits does not run the benchmark."""


@contextmanager
def tests_at(commit: str, config: pytest.Config, pool: Pool, repository: Repository) -> Iterator[CommitTests]:
    with pool.folder("commit") as folder:
        tree = Tree.of(repository, commit, folder, config, pool)
        tree = tree.with_files(tree.differing_tests(config))
        tests = CommitTests(config, pool, tree, sys.executable, commit_tests.original_variables(config))
        try:
            yield tests
            tests.finish()
        finally:
            tests.kill()


def compare(
    nodeid: str,
    newer: CommitTests,
    older: CommitTests,
    pool: Pool,
    *,
    items: int = 1,
    limit: float | None = None,
    explained: bool = False,
) -> tuple[Verdict, Comparison]:
    """Without a `limit`, the benchmark's own `max_regression` applies."""
    settings = _SETTINGS if limit is None else {**_SETTINGS, "max_regression": limit}
    try:
        with _job(newer, nodeid, settings) as job, _job(older, nodeid, settings) as reference:
            measured = _measured(nodeid, job, Bench(pool, Deadline(job.settings.timeout)))
            paired = PairedComparison(measured, reference, partial(_vet, newer, older), items)
            verdict, comparison = paired.run(Comparison(older.tree.commit[:10], job.settings.max_regression))
            return verdict, paired.with_causes(comparison) if explained else comparison
    except SharedCode:
        raise
    except (AlmaError, Incomparable) as error:
        raise CannotRun(str(error).partition("\n")[0]) from None


@contextmanager
def _job(tests: CommitTests, nodeid: str, settings: Mapping[str, object]) -> Iterator[Job]:
    with tests.process.offer(nodeid, dict(settings), tests.patience()) as offer:
        if isinstance(offer, str):
            fix = tests.tree.untracked.advice_on(offer)
            raise CannotRun(f"at {tests.tree.commit[:10]}, {offer}" + (f". {fix}" if fix else ""))
        tests.provenance.require(offer.modules, tests.tree.redirect.checkout)
        yield offer.job.with_settings(batch_size=None) if offer.job.settings.batch_size == "auto" else offer.job


def _measured(nodeid: str, job: Job, bench: Bench) -> Measured:
    conversion = parse(job.conversion)
    if conversion.calibrates or job.settings.dynamic_shapes:
        job = reference_metric.added_to(job, bench)  # it shapes the build
    trial = Trial.take(job, bench, paired=False, rule=UntilRoughlyWatched).succeeded()
    result = of_trial(trial, Result(nodeid, job.conversion, "success"))
    return Measured(Experiment(conversion, job.settings, None, (), job.scenario), trial, result, bench)


def _vet(newer: CommitTests, older: CommitTests, *modules: Mapping[str, str]) -> None:
    for tests, loaded in zip((newer, older), modules, strict=True):
        tests.provenance.require(loaded, tests.tree.redirect.checkout)
