"""One benchmark item while it runs."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NoReturn

import pytest

from ..conversions import availability, parallelism
from ..conversions.step import ScenarioName
from ..errors import AlmaError, ConversionError, OutputMismatch, SavingError, Unavailable, UsageError
from ..processes.deadline import Deadline
from ..results import Result
from ..settings import SCENARIO_DEFAULTS, Settings, checked, resolve
from ..system import machine
from . import collection, markers, options
from .collection import Case
from .progress import progress_line
from .workplace import Workplace


class CheckedOnly(BaseException):
    """Ends a test, as passed, once its outputs are checked: its assertions on figures have none to read."""


class BenchmarkItem:
    def __init__(self, workplace: Workplace, node: pytest.Item, case: Case) -> None:
        self.node = node
        self.case = case
        self.called = False
        self.device = "cpu"
        self.lack: Unavailable | None = None
        self.trace: str | None = None
        self.has_failed = False
        self.reported: Result | None = None
        self.result = Result(
            collection.stable_id(node),
            case.conversion.name,
            "success",
            test=collection.test_id(node, case),
            batch_size=size if isinstance(size := case.swept.get("batch_size"), int) else None,
            callers=case.swept.get("callers"),
            processes=case.swept.get("processes"),
            request_rate=rate if isinstance(rate := case.swept.get("request_rate"), int | float) else None,
            machine=machine.describe(),
            source=workplace.source,
        )
        self._workplace = workplace

    def settings(self, from_call: dict[str, Any] | None = None) -> Settings:
        conversion = self.case.conversion
        marks = markers.layers(self.node, conversion, getattr(self.node, "callspec").marks)  # noqa: B009
        layers = [checked(from_call or {}), self.case.swept, *marks]
        command_line, ini = self.node.config.stash[options.LAYERS]
        resolved = resolve(
            conversion.name, layers, command_line, {**SCENARIO_DEFAULTS.get(self.result.scenario, {}), **ini}
        )
        return self._workplace.with_own_gpu(resolved, conversion)

    def place(self) -> None:
        """Choose the device, or raise Unavailable."""
        resolved = self.settings()
        self.device = availability.place(self.case.conversion, resolved.device, resolved.allow_device_override).device
        # The call could still change any other number of ranks.
        parallelism.require_ranks(self.case.conversion.steps, self.case.swept.get("processes", 1), self.device)

    def run(self, model: Any, batches: Any, from_call: dict[str, Any], scenario: ScenarioName = "inference") -> Result:
        __tracebackhide__ = True
        self.result = replace(self.result, scenario=scenario)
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
        if self.node.config.option.alma_check_only:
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

    def _benchmark(self, model: Any, batches: Any, resolved: Settings, scenario: ScenarioName) -> None:
        from ..measure.measuring import Bench
        from ..session.experiment import Experiment

        if self.node.config.option.alma_check_only:
            resolved = replace(resolved, check=True)
        experiment = Experiment(self.case.conversion, resolved, model, batches, scenario)
        with progress_line(self.node.config, self.case.id) as progress:
            bench = Bench(self._workplace.pool, Deadline(resolved.timeout, progress))
            outcome = self._workplace.carry_out(experiment, bench, self.result)
        self.result, self.trace = outcome.result, outcome.trace
        self.device = self.result.device or self.device
        if outcome.error:
            raise outcome.error

    def _end_with(self, error: AlmaError, fail_on_error: bool) -> NoReturn:
        __tracebackhide__ = True
        if error.result is None:
            self.result = replace(self.result, status="error", reason=str(error))
        if isinstance(error, Unavailable):
            if self.fails_for_lack(error):
                self.result = replace(self.result, status="error")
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
