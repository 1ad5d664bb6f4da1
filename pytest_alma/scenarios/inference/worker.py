"""A call is one forward pass without gradients. It counts its batch's samples, and its outputs are compared."""

from __future__ import annotations

from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import nn

from ...conversions.chain import Conversion
from ...jobs.data import Data
from ...jobs.job import Job
from ...parts import hybrid
from ...parts import saving as saving_parts
from ...worker import models
from ...worker import workload as workloads
from ...worker.context import BuildInputs
from ...worker.converting import Converted
from ...worker.observations import Check, ModelFiles
from ...worker.runnable import Runnable
from ...worker.timing.callers import Callers
from ...worker.workload import Workload
from ..scenario import Scenario
from . import answers


class Inference(Scenario):
    _has_fused_encoder = False

    def mode(self) -> AbstractContextManager[Any]:
        return torch.no_grad()

    def prepare(self, model: nn.Module, data: Data, device: torch.device) -> Workload:
        with suppress(NotImplementedError):  # an exported module refuses, and has its mode baked in
            model.eval()
        self._has_fused_encoder = any(isinstance(part, nn.TransformerEncoder) for part in model.modules())
        workload = workloads.build(data, model, self.settings, device)
        models.initialise_lazy_layers(model, workload.calls)
        return workload

    def by_parts(self, subject: hybrid.Subject, inputs: BuildInputs) -> Converted | None:
        return hybrid.convert(subject, inputs)

    def draft(self, job: Job, conversion: Conversion, runnable: Runnable) -> ModelFiles:
        if isinstance(runnable.converted, hybrid.Hybrid):
            return saving_parts.draft(job, conversion, runnable.converted, runnable.workload.timed)
        return super().draft(job, conversion, runnable)

    def runnable(self, converted: Converted, workload: Workload) -> Runnable:
        return Runnable(converted, workload)

    def expected(self, runnable: Runnable, tolerance: float) -> list[answers.Answers]:
        right_answers = [answers.of(runnable)]
        # nn.TransformerEncoder gives zeros at padded positions on its fused path only. Either answer is right.
        if self._has_fused_encoder:
            with models.without_fused_attention():
                right_answers.append(answers.of(runnable))
        return right_answers

    def check(
        self, runnable: Runnable, expected: list[answers.Answers] | None, tolerance: float, callers: Callers | None
    ) -> Check:
        if expected is None:
            return answers.check_alone(runnable, tolerance, callers, self.settings.outputs)
        checks = (answers.check(runnable, right, tolerance, callers, self.settings.outputs) for right in expected)
        return min(checks, key=lambda check: (bool(check.mismatch), check.error is None, check.error or 0))


SCENARIO = Inference
