"""Gather results from test reports, on the controller, and write and print them at the end."""

from __future__ import annotations

import os
from typing import Any

import pytest

from ..errors import one_line
from ..reports import flat, markdown, outputs, terminal
from ..reports.contents import Contents
from ..reports.text import ascii_only
from ..results import Result, results_file
from ..system import atomic, source
from . import RESULT_ATTRIBUTE, SETTLED_ATTRIBUTE, TRACE_ATTRIBUTE, cancelling, parallel
from .options import as_usage_error

_RECORDER = pytest.StashKey["Recorder"]()


def recorder(config: pytest.Config) -> Recorder:
    if _RECORDER not in config.stash:
        config.stash[_RECORDER] = Recorder(config)
        config.pluginmanager.register(config.stash[_RECORDER])
        cancelling.watch(config)
    return config.stash[_RECORDER]


class Recorder:
    """`notices` are sentences about the whole run. Add them before this plugin's `pytest_sessionfinish`."""

    def __init__(self, config: pytest.Config) -> None:
        self.notices: list[str] = []
        self.lost: dict[str, bool] = {}
        self._config = config
        self._results: dict[tuple[str, str], Result] = {}
        self._awaiting_teardown: dict[tuple[str, str], Result] = {}
        self._problems: list[str] = []
        self._remarks: list[str] = []
        option, folder = config.option, config.invocation_params.dir
        others = {"the baseline": option.alma_baseline, "the JUnit file": getattr(option, "xmlpath", None)}
        with as_usage_error("--alma-output: "):
            protected = {folder / os.path.expanduser(path): role for role, path in others.items() if path}
            self._outputs = outputs.checked(option.alma_output, folder, protected)
        self._trace_folder = folder / os.path.expanduser(option.alma_profile) if option.alma_profile else None
        if self._trace_folder:
            with as_usage_error("--alma-profile: "):
                atomic.ensure_writable_folder(self._trace_folder)

    @property
    def results(self) -> list[Result]:
        """The last result of each item."""
        return list(self._results.values())

    def record(self, report: pytest.TestReport) -> None:
        result = results_file.decode(getattr(report, RESULT_ATTRIBUTE))
        key = self._key(result.nodeid, report)
        self._results[key] = self._awaiting_teardown[report.nodeid, _worker(report)] = result
        # The controller writes it, since a remote worker has another file system. pytest keeps every report.
        if (trace := vars(report).pop(TRACE_ATTRIBUTE, None)) and self._trace_folder:
            path = self._trace_folder / outputs.trace_name("".join(key))
            try:
                atomic.write_text(path, trace)
            except OSError as error:
                self._problems.append(f"could not write {path}: {one_line(error)}")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # JUnit XML takes an item's properties from its teardown report.
        key = (report.nodeid, _worker(report))
        if report.when == "teardown" and (result := self._awaiting_teardown.pop(key, None)):
            if hasattr(report, SETTLED_ATTRIBUTE):
                result = results_file.decode(getattr(report, SETTLED_ATTRIBUTE))
                self._results[self._key(result.nodeid, report)] = result
            figures = [(f"alma_{name}", value) for name, value in flat.main_figures(result).items()]
            report.user_properties = [*report.user_properties, *figures]

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: Any) -> None:
        if (crashitem, _worker(report)) in self._awaiting_teardown:
            return
        if result := parallel.lost_result(crashitem, _worker(report), source.describe(self._config.rootpath)):
            self._results[self._key(result.nodeid, report)] = result

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._config.option.collectonly:
            return
        notices = list(self.notices)
        if interrupted := session.exitstatus == pytest.ExitCode.INTERRUPTED:
            notices.append("The run was interrupted, so results may be missing.")
        failed = session.exitstatus != pytest.ExitCode.OK
        contents = Contents(self.results, notices, run_failed=failed, interrupted=interrupted, lost=self.lost)
        problems = outputs.write(self._outputs, contents)
        if self._config.get_verbosity() >= 0:
            self._remarks += [f"wrote {output.path}" for output in self._outputs if output not in problems]
        self._problems += problems.values()
        if self._config.option.alma_report:
            self._append_step_summary(contents)
        if self._problems and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        if reporter and reporter.no_summary:
            reporter.line("")
            self._print(reporter)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not self._config.option.collectonly and not terminalreporter.no_summary:
            self._print(terminalreporter)

    def _key(self, nodeid: str, report: pytest.TestReport) -> tuple[str, str]:
        """A rerun replaces its item's result, but `--dist=each` runs every item once on each worker."""
        return nodeid, _worker(report) if getattr(self._config.option, "dist", None) == "each" else ""

    def _append_step_summary(self, contents: Contents) -> None:
        if path := os.environ.get("GITHUB_STEP_SUMMARY"):
            try:
                with open(path, "a", encoding="utf-8") as summary:
                    summary.write(f"\n{markdown.render(contents)}")
            except OSError as error:
                # Nobody asked for this file, so it fails no run. A container often inherits just the variable.
                self._remarks.append(f"could not append to GITHUB_STEP_SUMMARY: {one_line(error)}")

    def _print(self, reporter: pytest.TerminalReporter) -> None:
        width = max(80, self._config.get_terminal_writer().fullwidth)
        sections = {"alma gate": terminal.render_comparison(self.results, width)}
        if self._config.option.alma_report:
            sections["alma"] = terminal.render(self.results, width, brief=self._config.get_verbosity() <= 0)
        else:
            sections["alma search"] = terminal.render_searches(self.results, width)
            sections["alma cautions"] = terminal.render_doubts(self.results, width)
        for title, lines in sections.items():
            if lines:
                reporter.section(title)
                reporter.line("\n".join(lines))
        for remark in self._remarks:
            reporter.line(ascii_only(f"alma: {remark}"))
        for problem in self._problems:
            reporter.line(ascii_only(f"alma: ERROR: {problem}"), red=True)


def _worker(report: pytest.TestReport) -> str:
    node = getattr(report, "node", None)
    return str(node.gateway.id) if node else ""
