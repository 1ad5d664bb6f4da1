"""A job's model in its worker: first loaded, then converted and checked."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import torch

from ..checking import coarse
from ..checking.faults.diagnosis import Diagnosis
from ..conversions.chain import Conversion
from ..conversions.step import TOLERANCES, Step
from ..errors import Unavailable
from ..jobs import pickling
from ..jobs.job import BATCHES_FILE, CONVERSION_FILE, Job
from ..parts.hybrid import Subject
from ..probes.memory import MemoryMeter
from ..probes.metric.evaluator import Evaluator
from ..probes.metric.stand_in import ModelSignature
from ..scenarios import SPECS
from ..scenarios.scenario import Scenario
from ..system import clock, torch_state
from . import arguments, binding, converting, loading, models
from .context import BuildInputs
from .converting import Converted
from .observations import BuildReport, Check
from .runnable import Runnable
from .timing.timers import Callers

# All at once, so that the fork server has them imported.
_SCENARIOS: dict[str, type[Scenario[Any]]] = {
    name: import_module(f"..scenarios.{name}.worker", __package__).SCENARIO for name in SPECS
}


class LoadedModel:
    """Creating it rebuilds the job's model and its data. `resources` ends the state that the model runs in.

    `model` is the unconverted one. It is given up to the conversion, which may change it or copy its weights.
    """

    def __init__(self, job: Job, resources: ExitStack) -> None:
        self.job = job
        self.scenario = _SCENARIOS[job.scenario](job.settings)
        self.remarks = BuildReport()
        inputs = BuildInputs.of(job, (), (), resources)
        self.device = inputs.device
        resources.enter_context(torch_state.applied(job.origin.torch_settings, job.device))
        resources.enter_context(self.scenario.mode())
        self._impose_settings()
        self.conversion: Conversion = pickling.load(job.folder / CONVERSION_FILE)
        self.steps = () if job.unconverted or self.conversion.is_eager else self.conversion.steps
        data = pickling.load(job.folder / BATCHES_FILE, self.device, everything=True)
        loading.import_ahead(job, self.conversion.all_steps if self.steps else ())
        self.remarks.cautions += loading.take_on_the_tests_state(job)
        self.meter = MemoryMeter(self.device, job.folder)
        self.model, self.form = loading.load_model(job, self.device)
        self._impose_settings()
        given = self.scenario.prepare(self.model, data, self.device)
        given = replace(given, held_back=range(1, len(given.timed), 2) if job.holds_back else ())
        arguments.leave_texts(job.folder, given.calls, binding.parameters_of(models.unwrapped(self.model)))
        self.evaluator = Evaluator(job, self.conversion, ModelSignature.of(self.model, given.calls[0], self.device))
        self.workload, self.inputs = self.evaluator.prepare(given, inputs, self.remarks)

    def require_convertible(self) -> None:
        model, inputs = self.model, self.inputs.calls[0]
        if reason := self.conversion.refusal(self.form):
            raise Unavailable(reason)
        if inputs.arrays() and not inputs.tensors() and not list(model.parameters()):
            raise Unavailable("the callable has no torch inputs or weights, so only EAGER applies")

    def _impose_settings(self) -> None:
        device, settings = self.job.device, self.job.settings
        self.remarks.cautions += torch_state.rounding_overruled(device, tf32=settings.tf32)
        torch_state.impose(settings.threads, device, tf32=settings.tf32)


class ConvertedModel:
    """Creating it applies the steps, makes the first calls, and collects the evidence in its `report`."""

    def __init__(self, loaded: LoadedModel, steps: Sequence[Step], seconds_left: float) -> None:
        self._loaded, self._steps, self._least_tolerance = loaded, steps, 0.0
        job, scenario, self.report = loaded.job, loaded.scenario, loaded.remarks
        deadline = clock.now() + seconds_left
        inputs = replace(loaded.inputs, steps=scenario.adapted(steps), brief=scenario.brief(job), deadline=deadline)
        calls = [call.to(loaded.device) for call in inputs.calls]
        self._native_precision = models.native_precision(loaded.model, calls[0])
        self._diagnosis = Diagnosis(job, steps, calls, loaded.device, self.tolerance)
        with loaded.meter.host_peak() as peak:
            start = clock.now()
            converted = self._by_parts(inputs) if steps else None
            self._is_whole = converted is None
            if converted is None:
                if steps:
                    loaded.require_convertible()
                with self._diagnosis.of_errors():
                    converted = converting.convert(loaded.model, inputs)
            seconds = clock.now() - start
            self.report = report = converted.report
            self._least_tolerance = converted.least_tolerance
            report.notes[:0], report.cautions[:0] = loaded.remarks.notes, loaded.remarks.cautions
            del loaded.model  # a runtime with its own copy of the weights no longer needs these
            with self._diagnosis.of_errors(converted) if self._is_whole else nullcontext():
                self.runnable: Runnable = scenario.runnable(converted, loaded.workload)
            loaded.meter.left_out = self.runnable.kept_bytes
        report.first_call_time = self.runnable.first_call_time
        # Compilers are lazy, and do their work in the first call.
        report.conversion_time = seconds + report.first_call_time if steps else 0.0
        report.conversion_peak_memory = peak.size if steps else None
        report.cautions += self.runnable.cautions
        report.evidence = self.runnable.evidence()
        # Also if the model has turned it on for itself, while it ran.
        if report.precision == "fp32" and torch_state.matmul_is_rounded(job.device):
            report.precision = "tf32" if loaded.device.type == "cuda" else "bf16"

    def tolerance(self) -> float:
        """The output error that is allowed."""
        loaded = self._loaded
        if loaded.job.settings.tolerance is not None:
            return loaded.job.settings.tolerance
        precisions = (self._native_precision, loaded.conversion.precision, self.report.precision, "fp32")
        default = max(TOLERANCES.get(precision or "", 0) for precision in precisions)
        # Where the metric judges what rounding costs, only an output that is as good as lost counts as broken.
        is_judged = loaded.job.metric_limit is not None and default > TOLERANCES["fp32"]
        return max(default, coarse.AS_GOOD_AS_LOST) if is_judged else max(default, self._least_tolerance)

    def store_outputs(self) -> None:
        torch.save(self._loaded.scenario.expected(self.runnable, self.tolerance()), self._loaded.job.expected_file)

    def check_alone(self, callers: Callers | None) -> Check:
        return self._loaded.scenario.check(self.runnable, None, self.tolerance(), callers)

    def check(self, callers: Callers | None) -> Check:
        expected = torch.load(self._loaded.job.expected_file)
        check = self._loaded.scenario.check(self.runnable, expected, self.tolerance(), callers)
        if not check.mismatch and any(coarse.is_coarse(step.precision) for step in self._steps):
            check = self._against_plain_rounding(check)
        return self._diagnosis.of_check(check, self.runnable.converted) if self._is_whole else check

    def _by_parts(self, inputs: BuildInputs) -> Converted | None:
        loaded = self._loaded
        fresh = partial(loading.fresh_model, loaded.job, loaded.device, loaded.workload.calls)
        conversion = replace(loaded.conversion, steps=tuple(self._steps))
        examples = loaded.evaluator.examples
        subject = Subject(loaded.model, conversion, loaded.workload, self.tolerance(), fresh, examples, loaded.remarks)
        return loaded.scenario.by_parts(subject, inputs)

    def _against_plain_rounding(self, check: Check) -> Check:
        job, scenario = self._loaded.job, self._loaded.scenario
        steps = None if job.rank else coarse.in_plain_torch(self._steps)
        if steps is None or job.spec.trains:
            return coarse.judged_alone(check, job.settings.tolerance)
        with ExitStack() as resources:
            loaded = LoadedModel(replace(job, build=-1, saves=False), resources)
            plain = ConvertedModel(loaded, steps, self.runnable.converted.inputs.seconds_left())
            rounded = loaded.scenario.expected(plain.runnable, math.inf)
        against = scenario.check(self.runnable, rounded, math.inf, None)
        return coarse.judged(check, against, self._steps, self._native_precision)
