"""Gather results from test reports, on the controller, and write and print them at the end."""

from __future__ import annotations

from pathlib import Path

import pytest

from .. import atomic, results_file
from ..reports import terminal
from ..results import Result
from . import RESULT_ATTRIBUTE
from .options import as_usage_error

_RECORDER = pytest.StashKey["Recorder"]()


def recorder(config: pytest.Config) -> Recorder:
    if _RECORDER not in config.stash:
        config.stash[_RECORDER] = Recorder(config)
        config.pluginmanager.register(config.stash[_RECORDER])
    return config.stash[_RECORDER]


class Recorder:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.notices: list[str] = []
        self._results: dict[str, Result] = {}
        self._outputs = [config.invocation_params.dir / Path(text) for text in config.option.alma_output]
        with as_usage_error("--alma-output: "):
            for path in self._outputs:
                atomic.ensure_writable(path)

    @property
    def results(self) -> list[Result]:
        """The last result of each item."""
        return list(self._results.values())

    def record(self, report: pytest.TestReport) -> None:
        result = results_file.decode(getattr(report, RESULT_ATTRIBUTE))
        self._results[result.nodeid] = result

    def pytest_sessionfinish(self) -> None:
        for path in self._outputs:
            atomic.write_text(path, results_file.dumps(self.results))

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._config.option.alma_report:
            terminalreporter.section("alma")
            for line in terminal.render(self.results):
                terminalreporter.line(line)
        if comparison := terminal.render_comparison(self.results):
            terminalreporter.section("alma gate")
            for line in comparison:
                terminalreporter.line(line)
