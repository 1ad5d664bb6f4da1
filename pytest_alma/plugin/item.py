"""One benchmark item while it runs."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NoReturn

import pytest

from ..conversions import availability, parallelism
from ..conversions.chain import AUTO
from ..errors import AlmaError, ConversionError, OutputMismatch, SavingError, Unavailable, UsageError
from ..processes.deadline import Progress
from ..reports.progress import ProgressLine
from ..results import Result, cautions
from ..scenarios import DEFAULT, SPECS
from ..session import outcome
from ..session.outcome import Label
from ..session.session import Session
from ..settings import Settings, checked, resolve
from . import collection, markers, options, parallel
from .collection import Case


class CheckedOnly(BaseException):
    """Ends a test, as passed, once its outputs are checked: its assertions on figures have none to read."""


class BenchmarkItem:
    def __init__(self, session: Session, node: pytest.Item, case: Case) -> None:
        self.node = node
        self.case = case
        self.called = False
        self.device = "cpu"
        self.lack: Unavailable | None = None
        self.trace: str | None = None
        self.has_failed = False
        self.reported: Result | None = None
        self._session = session
        self._label = Label(collection.stable_id(node), collection.test_id(node, case), case.swept)
        self.result = outcome.blank(self._label, case.conversion.name, session.source)

    def settings(self, from_call: dict[str, Any] | None = None) -> Settings:
        conversion = self.case.conversion
        marks = markers.layers(self.node, conversion, getattr(self.node, "callspec").marks)  # noqa: B009
        layers = [checked(from_call or {}), self.case.swept, *marks]
        command_line, ini = self.node.config.stash[options.LAYERS]
        resolved = resolve(conversion.name, layers, command_line, {**SPECS[self.result.scenario].defaults, **ini})
        worker = parallel.xdist_worker(self.node.config)
        return worker.on_own_gpu(resolved, conversion) if worker else resolved

    def place(self) -> None:
        """Choose the device, or raise Unavailable."""
        resolved = self.settings()
        if self.case.conversion == AUTO:
            self._session.require_searching(resolved)
        self.device = availability.place(self.case.conversion, resolved.device, resolved.allow_device_override).device
        # The call could still change any other number of ranks.
        parallelism.require_ranks(self.case.conversion.steps, self.case.swept.get("processes", 1), self.device)

    def run(self, model: Any, batches: Any, from_call: dict[str, Any], scenario: str = DEFAULT.name) -> Result:
        __tracebackhide__ = True
        if not self.called:
            self.result = outcome.blank(self._label, self.case.conversion.name, self._session.source, scenario)
        failure, fail_on_error = None, True
        try:
            resolved = self._settings_of_call(from_call)
            fail_on_error = resolved.fail_on_error
            self._benchmark(model, batches, resolved, scenario)
        except AlmaError as error:
            failure = error
        if failure:
            # Outside the handler, so that the error has no context and no frames of ours.
            self._end_with(failure, fail_on_error)
        if not self._session.timed:
            raise CheckedOnly
        return self.result

    def fails_for_lack(self, error: Unavailable) -> bool:
        return error.fixable and bool(self.node.config.option.alma_strict)

    def _settings_of_call(self, from_call: dict[str, Any]) -> Settings:
        if self.called:
            raise UsageError("alma was already called in this test. Give each model a test of its own, or parametrize.")
        self.called = True
        if clash := sorted(from_call.keys() & self.case.swept.keys()):
            raise UsageError(f"the marker sweeps {clash[0]}, so the call cannot set it too.")
        return self.settings(from_call)

    def _benchmark(self, model: Any, batches: Any, resolved: Settings, scenario: str) -> None:
        from ..session.experiment import Experiment

        if not self._session.timed:
            resolved = replace(resolved, check=True)
        experiment = Experiment(self.case.conversion, resolved, model, batches, scenario)
        with _progress_line(self.node.config, self.case.id) as progress:
            ended = self._session.run(experiment, self._label, progress)
        self.result, self.trace = ended.result, ended.trace
        self.device = self.result.device or self.device
        if cautions.of_kind(self.result.cautions, cautions.INTERRUPTED):
            self.node.session.shouldstop = "Ctrl-C ended the search"  # once this item has finished
        if ended.error:
            raise ended.error

    def _end_with(self, error: AlmaError, fail_on_error: bool) -> NoReturn:
        __tracebackhide__ = True
        if error.result is None:
            self.result = outcome.ended_as("error", str(error), self.result)
        if isinstance(error, Unavailable):
            if self.fails_for_lack(error):
                self.result = outcome.ended_as("error", str(error), self.result)
                pytest.fail(f"--alma-strict: {error}", pytrace=False)
            pytest.skip(str(error))
        if (
            not fail_on_error
            and isinstance(error, ConversionError | OutputMismatch)
            and not isinstance(error, SavingError)
        ):
            pytest.xfail(str(error))
        # In the user's own process, the cause is what they came to debug.
        cause = None if error.log else error.__cause__
        raise error.with_traceback(None) from cause


@contextmanager
def _progress_line(config: pytest.Config, label: str) -> Iterator[Progress | None]:
    """Show that a long conversion is alive."""
    capture = config.pluginmanager.get_plugin("capturemanager")
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    in_xdist_worker = hasattr(config, "workerinput")

    def write(text: str) -> None:
        with capture.global_and_fixture_disabled() if capture else nullcontext():
            # An xdist worker's stdout leads nowhere.
            stream = sys.stderr if in_xdist_worker else sys.stdout
            stream.write(text)
            stream.flush()

    line = ProgressLine(label, write, in_place=bool(getattr(terminal, "isatty", False)) and not in_xdist_worker)
    try:
        yield line.show if config.get_verbosity() > -2 else None
    finally:
        line.clear()
