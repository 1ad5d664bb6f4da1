"""--alma-baseline: judge each benchmark against a stored result."""

from __future__ import annotations

import os
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import pytest

from ...errors import UsageError
from ...plugin.runner import REJECTED_ATTRIBUTE
from ...results import Comparison, Result, results_file
from ...results.units import listed
from ...system import atomic, machine
from .. import metric
from ..base import Gate
from ..checkout.repository import Repository
from ..commits import arguments, tests
from ..commits.protocol import Request
from ..outcome import ACCEPT, Outcome
from ..ref import limits, renames
from ..stopping import UntilWatched
from . import entries
from .verdicts import disturbances_of

if TYPE_CHECKING:
    from ...session.judging import Judgement, Measured


class BaselineGate(Gate):
    fails_when_strict = (*Gate.fails_when_strict, "new")
    fix_for_lost = f"{ACCEPT} Together with --alma-update-baseline, that removes the entry."

    def __init__(self, config: pytest.Config) -> None:
        super().__init__(config, config.option.alma_baseline, _latest_messages(config), UntilWatched)
        self._path = config.invocation_params.dir / os.path.expanduser(self.reference)
        self._updating = bool(config.option.alma_update_baseline)
        # An update accepts the new figures, which is how a slowdown that was intended gets in.
        self.enforced = not self._updating
        self._rejected: set[str] = set()
        self._existed = self._path.exists()
        self._baseline = entries.Baseline(self._read())
        self._expected = self._baseline.expected_on(Result("", "", "success", machine=machine.describe()))

    def compare(self, measured: Measured, blank: Comparison) -> Judgement:
        from ..reruns import Reruns
        from . import confirming

        result, before = measured.result, measured.experiment.settings
        entry = self._baseline.nearest(replace(result, nodeid=self.former_names.get(result.nodeid, result.nodeid)))
        if entry is None or self._updating:
            return confirming.judge(measured, entry, blank, self.items)
        if entry.comparison:
            before = limits.from_stored(entry.comparison.limits, before, arguments.limits_in(self.command_line))
        measured, blank = limits.under(before, measured, blank, had_metric=entry.metric is not None)
        judgement = confirming.judge(measured, entry, blank, self.items)
        found = judgement.comparison
        if found.change is None or entry.metric is None or result.metric is None:
            return judgement
        # The stored commit cannot run again, so this one shows how much the metric varies.
        job = measured.trial.candidate.job
        again = Reruns(self._rerunner, Request(result.nodeid, {"device": job.device}), measured.bench).metrics(job)
        settings = before, measured.experiment.settings
        figure = metric.judged(entry.metric, result.metric, settings, again, self.items, of_earlier=False)
        return replace(judgement, comparison=metric.put_into(found, figure))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        self._rerunner = tests.rerunner_of_the_work_tree(self.config, self.session.pool)
        self.config.add_cleanup(self._rerunner.kill)
        finished = yield
        self._rerunner.finish()
        return finished

    def observe(self, result: Result, report: pytest.TestReport) -> None:
        super().observe(result, report)
        self._rejected.discard(result.nodeid)
        if getattr(report, REJECTED_ATTRIBUTE, False) and entries.is_measured(result):
            self._rejected.add(result.nodeid)

    def vanished(self, selected: Sequence[pytest.Item]) -> list[str]:
        gone = {
            nodeid: entry.conversion
            for nodeid, entry in self._expected.items()
            if self.selection.is_targeted(nodeid) and self.selection.misses(nodeid, entry.conversion)
        }
        before = renames.files_at(self.config.rootpath, self._commit_of)
        return self.find_renamed(lambda nodeid: nodeid not in self._expected, gone, before)

    def ran_at_reference(self, result: Result) -> bool:
        return self.former_names.get(result.nodeid, result.nodeid) in self._expected

    def _commit_of(self, nodeid: str) -> str | None:
        source = self._expected[nodeid].source
        return source.commit if source else None

    def conclude(self, results: Sequence[Result], found: Outcome) -> None:
        if self._updating:
            self._update(results, found)
            return
        found.add_stale(results)
        fix = "Store this machine's figures with --alma-update-baseline, or use --alma-against=REF."
        found.require_comparison(results, self.lost, self.reference, fix)

    def _read(self) -> Sequence[Result]:
        if not self.reference.strip():
            raise UsageError("the path is empty. Name a JSON file.")
        if self._updating:
            atomic.ensure_writable(self._path)
        elif not self._existed:
            raise UsageError(f"{self._path} does not exist. Create it with --alma-update-baseline.")
        return results_file.read(self._path) if self._existed else ()

    def _update(self, results: Sequence[Result], found: Outcome) -> None:
        found.notices += [f"not stored: {nodeid}, whose test failed" for nodeid in sorted(self._rejected)]
        results = [
            replace(result, status="error", verdict=None, comparison=None)
            if result.nodeid in self._rejected
            else result
            for result in results
        ]
        renamed = [self.former_names.get(result.nodeid) for result in results if entries.is_measured(result)]
        dropped = sorted(filter(None, {*renamed, *filter(found.acceptance_of, self.lost)}))
        try:
            count = entries.update(self._path, results, [self._expected[nodeid] for nodeid in dropped])
        except (OSError, UsageError) as error:
            found.failures.append(f"{self.reference} was not updated: {error}")
            return
        if count and dropped:
            found.notices.append(f"removed from {self.reference}: {listed(dropped)}")
        if busy := [r.nodeid for r in results if entries.is_measured(r) and disturbances_of([r])]:
            found.notices.append(
                f"the machine was busy while it measured {listed(busy)}. Such an entry can show a slowdown, but cannot"
                " rule one out: store it again on an idle machine."
            )
        if not count:
            fix = "Nothing was stored either. Run at least one benchmark to the end."
            found.require_comparison(results, self.lost, self.reference, fix)
        elif self._existed:
            found.notices.append(f"updated the baseline {self.reference}: {count} of {len(results)} results stored")
        else:
            found.notices.append(
                f"first run: created the baseline {self.reference}, so nothing was compared:"
                f" {count} of {len(results)} results stored"
            )


def _latest_messages(config: pytest.Config) -> dict[str, str]:
    """Of HEAD and, if it is a merge, of what it brought in."""
    try:
        return Repository(config.rootpath).messages_since("HEAD^1")
    except UsageError:
        return {}
