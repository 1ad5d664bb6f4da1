"""One worker's part in the user's task: its calibration data and its metric."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from ...conversions.chain import Conversion
from ...jobs import pickling
from ...jobs.calls import Call
from ...jobs.job import EXAMPLES_FILE, Job
from ...worker import calibrating, loading
from ...worker.context import BuildInputs, Quality
from ...worker.converting import Converted
from ...worker.observations import BuildReport
from ...worker.workload import Workload
from . import Score, scoring
from .builds import FurtherBuilds
from .examples import Examples
from .stand_in import ModelSignature


class Evaluator:
    def __init__(self, job: Job, conversion: Conversion, model_signature: ModelSignature) -> None:
        self._job = job
        self._conversion = conversion
        self._likeness = model_signature

    def prepare(self, given: Workload, inputs: BuildInputs, report: BuildReport) -> tuple[Workload, BuildInputs]:
        """The workload and the steps' inputs, with the calls that the calibration and the metric add."""
        job, dynamic = self._job, self._job.settings.dynamic_shapes
        workload = calibrating.fitted(given, self._conversion, self._likeness, self.examples(), dynamic=dynamic)
        # The metric's examples are among the calls, and must not calibrate.
        inputs = replace(inputs, calls=workload.calls, calibration=workload.calibration or given.calls)
        if workload.needs_dynamic_shapes and not dynamic:
            inputs = replace(inputs, settings=replace(inputs.settings, dynamic_shapes=True))
            report.notes.append("built with dynamic shapes, to take the other shapes of the calibration or the metric")
        if self._conversion.calibrates and job.settings.check:
            report.cautions += calibrating.optimism(given)
        if job.reference_metric is not None and job.metric_limit is not None:
            score = partial(scoring.score, job, self._likeness)
            inputs = replace(inputs, quality=Quality(job.reference_metric, job.metric_limit, score))
        return workload, inputs

    def reference_score(self, original: Converted) -> Score:
        examples = Examples()

        def answer(call: Call) -> Any:
            examples.add(call)
            return original(*call.args, **call.kwargs)

        value = scoring.score(self._job, self._likeness, answer)
        pickling.save(examples.calls(), self._job.folder / EXAMPLES_FILE)
        return Score(value)

    def score(self, timed: Converted, tolerance: float) -> Score:
        fresh_model = partial(loading.fresh_model, self._job, self._likeness.device, [self._likeness.example])
        builds = FurtherBuilds(timed, fresh_model, self.examples(), tolerance)
        return Score(scoring.score(self._job, self._likeness, builds.answer), builds.cautions())

    def score_of(self, model: nn.Module) -> Score:
        """For a model that takes any call as it is, and so needs no examples."""
        if self._job.unconverted:
            pickling.save([], self._job.folder / EXAMPLES_FILE)
        return Score(scoring.score_of(self._job, model))

    def examples(self) -> list[Call]:
        if self._job.reference_metric is None:
            return []
        calls: list[Call] = pickling.load(self._job.folder / EXAMPLES_FILE)
        return list(map(self._likeness.in_timed_form, calls))
