"""Fit the calibration's and the metric's calls to a conversion, and score it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from ...conversions.chain import Conversion
from ...jobs import fingerprints, pickling
from ...jobs.calls import Call
from ...jobs.job import EXAMPLES_FILE, Job
from ...results.cautions import OPTIMISTIC, Caution
from ...worker import converting, loading
from ...worker.context import BuildInputs, Quality
from ...worker.converting import Converted
from ...worker.observations import BuildReport
from ...worker.workload import Workload
from . import Score, stand_in
from .builds import FurtherBuilds
from .examples import Examples
from .stand_in import ModelSignature

_MOST_CALLS = 128


class Evaluator:
    def __init__(self, job: Job, conversion: Conversion, model_signature: ModelSignature) -> None:
        self._job = job
        self._conversion = conversion
        self._signature = model_signature

    def prepare(self, given: Workload, inputs: BuildInputs, report: BuildReport) -> tuple[Workload, BuildInputs]:
        """The workload and the steps' inputs, with the calls that the calibration and the metric add."""
        job, dynamic = self._job, self._job.settings.dynamic_shapes
        workload = _fitted(given, self._conversion, self._signature, self.examples(), dynamic=dynamic)
        # The metric's examples are among the calls, and must not calibrate.
        inputs = replace(inputs, calls=workload.calls, calibration=workload.calibration or given.calls)
        if workload.needs_dynamic_shapes and not dynamic:
            inputs = replace(inputs, settings=replace(inputs.settings, dynamic_shapes=True))
            report.notes.append("built with dynamic shapes, to take the other shapes of the calibration or the metric")
        if self._conversion.calibrates and job.settings.check:
            report.cautions += _optimism(given)
        if job.reference_metric is not None and job.metric_limit is not None:
            score = partial(stand_in.score, job, self._signature)
            inputs = replace(inputs, quality=Quality(job.reference_metric, job.metric_limit, score))
        return workload, inputs

    def reference_score(self, original: Converted) -> Score:
        examples = Examples()

        def answer(call: Call) -> Any:
            examples.add(call)
            return original(*call.args, **call.kwargs)

        value = stand_in.score(self._job, self._signature, answer)
        pickling.save(examples.calls(), self._job.folder / EXAMPLES_FILE)
        return Score(value)

    def score(self, timed: Converted, tolerance: float) -> Score:
        fresh_model = partial(loading.fresh_model, self._job, self._signature.device, [self._signature.example])
        builds = FurtherBuilds(timed, fresh_model, self.examples(), tolerance)
        return Score(stand_in.score(self._job, self._signature, builds.answer), builds.cautions())

    def score_of(self, model: nn.Module) -> Score:
        """For a model that takes any call as it is, and so needs no examples."""
        if self._job.unconverted:
            pickling.save([], self._job.folder / EXAMPLES_FILE)
        return Score(stand_in.score_of(self._job, model))

    def examples(self) -> list[Call]:
        if self._job.reference_metric is None:
            return []
        calls: list[Call] = pickling.load(self._job.folder / EXAMPLES_FILE)
        return list(map(self._signature.in_timed_form, calls))


def _fitted(
    workload: Workload,
    conversion: Conversion,
    model_signature: ModelSignature,
    examples: Sequence[Call],
    *,
    dynamic: bool,
) -> Workload:
    """With the calls that one build has to take besides the timed ones. Those are checked too.

    A calibrated conversion is built once for all shapes, since each further build would be another model.
    """
    calibration = [
        part for call in workload.calibration for part in _rebatched(model_signature.in_timed_form(call), workload)
    ]
    calibration = calibration[:: 1 + len(calibration) // (_MOST_CALLS + 1)]
    workload = replace(workload, calibration=calibration)
    can_vary = any(step.fixes_shapes for step in conversion.steps)
    if not can_vary or converting.without_dynamic_shapes(conversion.steps) or not (dynamic or conversion.calibrates):
        return workload
    shapes = {call.signature() for call in workload.calls}
    structures = {call.signature(sizes=False) for call in workload.calls}
    others = [
        call
        for call in Examples([*examples, *calibration]).calls()
        if call.signature() not in shapes and call.signature(sizes=False) in structures
    ]
    return replace(workload, calls=workload.calls + others, needs_dynamic_shapes=bool(others))


def _optimism(workload: Workload) -> list[Caution]:
    timed = {fingerprints.of(call) for call in workload.timed} if workload.calibration else set()
    if workload.calibration and timed.isdisjoint(map(fingerprints.of, workload.calibration)):
        return []
    text = "the error is optimistic, as the checked batches also calibrated the model; pass others as calibration"
    return [Caution(OPTIMISTIC, text)]


def _rebatched(call: Call, workload: Workload) -> list[Call]:
    """The call's samples in batches of the timed size, if that gives them a timed shape."""
    rows, size = call.batch_size(), workload.calls[0].batch_size()
    if not rows or not size or rows == size or not workload.by_first_dimension or call.has_sound():
        return [call]
    parts = [call.take(np.arange(start, start + size) % rows) for start in range(0, rows, size)]
    return parts if any(parts[0].signature() == timed.signature() for timed in workload.timed) else [call]
