"""Put the gate's word on a whole run into the exit status, the terminal, the reports and JUnit XML."""

from __future__ import annotations

import pytest

from ..plugin.recorder import recorder
from ..reports.text import printable
from ..system import private_apis
from .outcome import Outcome

_TEST_CASE = "pytest-alma::gate"


def announce(session: pytest.Session, found: Outcome) -> None:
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
        show(terminal, found)


def show(terminal: pytest.TerminalReporter, found: Outcome) -> None:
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
