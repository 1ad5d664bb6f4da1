"""What both gates do: fail slower items, notice lost ones, and refuse to pass a run that compared nothing."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pytest

from ..errors import LimitExceeded
from ..measure.stability import Rule
from ..plugin import RESULT_ATTRIBUTE, collection, options
from ..plugin.recorder import recorder
from ..plugin.runner import session_of
from ..reports.text import printable
from ..results import Comparison, Result, Verdict, counted_in, results_file
from ..system import private_apis
from . import faults, metric
from .commits import arguments
from .outcome import ACCEPT, Outcome, from_flags, from_messages
from .ref import limits, renames
from .selection import Selection

if TYPE_CHECKING:
    from ..session.judging import Judgement, Measured

_FROM_WORKER = "alma_gate"
_TEST_CASE = "pytest-alma::gate"
_RAN_TO_THE_END = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)


class Gate(ABC):
    """`reference` names the ref or the file. `lost` says, by node id, what became of each lost benchmark.

    `overlaps` says whether the ref has any of the selected benchmarks. `notices` are for the end of the run.
    `former_names` has the reference's node id for each benchmark that was renamed.
    """

    fails_when_strict: tuple[Verdict, ...] = ("inconclusive", "incomparable")
    fix_for_lost = ACCEPT

    def __init__(self, config: pytest.Config, reference: str, messages: Mapping[str, str], rule: Rule) -> None:
        """`messages` are those of the commits that may accept a change."""
        self.config = config
        self.reference = reference
        self.strict = bool(config.option.alma_strict)
        self.enforced = True
        self.selection = Selection(config)
        self.items = 1
        self.lost: dict[str, str] = {}
        self.former_names: dict[str, str] = {}
        self.command_line = arguments.command_line(config, config.stash.get(options.ENVIRONMENT, os.environ))
        self.overlaps = False
        self.notices: list[str] = []
        self._muted: dict[tuple[str, object], tuple[str, str]] = {}
        self._outcome = Outcome(self.strict, [*from_flags(config.option.alma_accept), *from_messages(messages)])
        self._unjudged: Result | None = None
        self.session = session_of(config)
        self.session.judge, self.session.rule = self._judge, rule
        config.pluginmanager.register(self.selection)
        config.pluginmanager.register(self.selection.deselections)

    @abstractmethod
    def compare(self, measured: Measured, blank: Comparison) -> Judgement: ...

    @abstractmethod
    def vanished(self, selected: Sequence[pytest.Item]) -> list[str]:
        """The reference's benchmarks that this run would have selected, and did not find."""

    @abstractmethod
    def ran_at_reference(self, result: Result) -> bool:
        """Whether the reference measures an item that this run did not."""

    @abstractmethod
    def conclude(self, results: Sequence[Result], found: Outcome) -> None:
        """Add what there is to say about the whole run. Only the controller does."""

    def is_rewritten(self, nodeid: str) -> bool:
        """Whether the change is known to have edited the item's test."""
        return False

    def find_renamed(self, is_new: Callable[[str], bool], gone: Mapping[str, str], before: renames.Source) -> list[str]:
        """Return those that are `gone` for good. That mapping gives each node id's conversion."""
        added = {nodeid: conversion for nodeid, conversion in self.selection.wanted().items() if is_new(nodeid)}
        self.former_names = renames.matched(added, gone, renames.files_under(self.config.rootpath), before)
        self.notices += [f"{new} is taken for the new name of {old}" for new, old in self.former_names.items()]
        return [nodeid for nodeid in gone if nodeid not in self.former_names.values()]

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.items = sum(collection.case_of(item) is not None for item in session.items)
        self.lost.update(
            dict.fromkeys(self.vanished(session.items), "was removed, or is no longer collected or selected")
        )

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, RESULT_ATTRIBUTE):
            self.observe(results_file.decode(getattr(report, RESULT_ATTRIBUTE)), report)

    def observe(self, result: Result, report: pytest.TestReport) -> None:
        """A retry's report replaces the one before it."""
        self._unjudged = None if report.failed or result.verdict else result
        key = result.nodeid, getattr(report, "node", None)
        self._muted.pop(key, None)
        verdict, comparison = result.verdict, result.comparison
        if verdict and comparison and (report.passed or report.skipped) and self._fault(verdict, comparison):
            ending = "passed" if report.passed else "xfailed" if hasattr(report, "wasxfail") else "skipped"
            self._muted[key] = faults.label(verdict, comparison), ending

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        self._unjudged = None
        handled = yield
        self._note_if_lost(self._unjudged)
        return handled

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if output := getattr(node, "workeroutput", {}).get(_FROM_WORKER):
            lost, former_names, overlaps, notices = output
            self.lost |= lost
            self.former_names |= former_names
            self.overlaps |= overlaps
            self.notices += notices

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(self.config, "workeroutput"):
            self.config.workeroutput[_FROM_WORKER] = self.lost, self.former_names, self.overlaps, self.notices
        elif session.exitstatus in _RAN_TO_THE_END:
            self._account_for_muted()
            results = recorder(self.config).results
            self._outcome.notices += dict.fromkeys(self.notices)
            self._outcome.add_lost(self.lost, self.reference, self.fix_for_lost if self.enforced else None)
            if self.enforced:
                self._outcome.add_advice(results)
                self._outcome.add_blind_spots(results, self.lost)
            self.conclude(results, self._outcome)
            _announce(session, self._outcome)
        elif self.config.option.alma_update_baseline:
            self._outcome.notices.append(f"{self.reference} was not updated, since the run did not reach its end")
            _announce(session, self._outcome)

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not terminalreporter.no_summary:
            _show(terminalreporter, self._outcome)

    def _account_for_muted(self) -> None:
        """Verdicts that should have failed their tests, and did not."""
        caught: dict[str, str] = {}
        for (nodeid, _), (verdict, ending) in self._muted.items():
            if ending == "passed" or verdict == "new":
                caught[nodeid] = verdict
            else:
                self.lost[nodeid] = f"is {verdict}, but was {ending}"
        self._outcome.add_caught(caught, sorted(filter(self.is_rewritten, caught)))

    def _fault(self, verdict: Verdict, comparison: Comparison) -> LimitExceeded | None:
        strict_about = self.fails_when_strict if self.strict else ()
        return faults.fault(verdict, comparison, strict_about) if self.enforced else None

    def _note_if_lost(self, result: Result | None) -> None:
        if result and self.ran_at_reference(result):
            how = "is now skipped" if result.status == "skipped" else "is no longer measured"
            self.lost[result.nodeid] = f"{how} ({result.reason})"

    def _judge(self, measured: Measured) -> Judgement:
        settings = measured.experiment.settings
        own = limits.as_stored(settings, arguments.limits_in(self.command_line))
        blank = Comparison(self.reference, settings.max_regression, counted=counted_in(measured.result), limits=own)
        judgement = self.compare(measured, blank)
        verdict, comparison = judgement.verdict, judgement.comparison
        if comparison.throughput is None:
            comparison = replace(comparison, throughput=measured.result.throughput)
        if limits.METRIC_REMOVED in comparison.loosened:
            comparison = metric.put_into(comparison, metric.REMOVED)
        comparison = replace(comparison, accepted=self._outcome.acceptance_of(measured.result.nodeid))
        error = None if comparison.accepted else judgement.error or self._fault(verdict, comparison)
        return replace(judgement, comparison=comparison, error=error)


def _announce(session: pytest.Session, found: Outcome) -> None:
    """Put the word on the whole run into the exit status, the terminal, the reports and JUnit XML."""
    config = session.config
    recorder(config).notices += [*found.failures, *found.notices]
    recorder(config).lost = found.lost
    if found.failures:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
        # pytest prints this just above its last line, which counts only tests and so may be green.
        session.shouldfail = session.shouldfail or "the alma gate failed this run"
        _fail_in_junit(config, found)
    elif found.lost and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
        session.exitstatus = pytest.ExitCode.OK  # the last benchmark was removed, and that is accepted
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    if terminal and terminal.no_summary:
        _show(terminal, found)


def _show(terminal: pytest.TerminalReporter, found: Outcome) -> None:
    if found.notices or found.failures:
        terminal.line("")
    for notice in found.notices:
        terminal.line(f"alma gate: {printable(notice)}", yellow=True)
    for failure in found.failures:
        terminal.line(f"alma gate FAILED: {printable(failure)}", red=True, bold=True)


def _fail_in_junit(config: pytest.Config, found: Outcome) -> None:
    # Told directly: as an ordinary report, a test that does not exist would stay in --lf's list for ever.
    if junit := private_apis.junit_writer(config):
        text, place = "\n".join([*found.failures, *found.notices]), ("pytest-alma", 0, "gate")
        junit.pytest_runtest_logreport(pytest.TestReport(_TEST_CASE, place, {}, "failed", text, "call"))
        junit.pytest_runtest_logreport(pytest.TestReport(_TEST_CASE, place, {}, "passed", None, "teardown"))
