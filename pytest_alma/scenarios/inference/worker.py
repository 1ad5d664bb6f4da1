"""A call is one forward pass without gradients. It counts its batch's samples, and its outputs are compared."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, TypedDict

import torch
from torch import nn

from ...checking.outputs import comparing as outputs
from ...checking.outputs import padding
from ...checking.outputs.reference import badness
from ...checking.outputs.selection import Selection
from ...conversions.chain import Conversion
from ...errors import AlmaError
from ...jobs.calls import Call
from ...jobs.data import Data
from ...jobs.job import Job
from ...parts import hybrid
from ...parts import saving as saving_parts
from ...system import torch_state
from ...worker import models
from ...worker import workload as workloads
from ...worker.context import BuildInputs
from ...worker.converting import Converted
from ...worker.observations import Check, ModelFiles
from ...worker.runnable import PRIMING_CALLS, Runnable
from ...worker.timing.timers import Callers
from ...worker.workload import Workload
from ..scenario import Scenario


class Answers(TypedDict):
    """The unconverted model's outputs and attention masks, by the call's position in the workload."""

    outputs: dict[int, outputs.Snapshot]
    masks: dict[int, torch.Tensor]
    axes: padding.Axes


class Inference(Scenario[Runnable]):
    _has_fused_encoder = False

    def mode(self) -> AbstractContextManager[Any]:
        return torch.no_grad()

    def prepare(self, model: nn.Module, data: Data, device: torch.device) -> Workload:
        models.set_mode(model, training=False)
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

    def expected(self, runnable: Runnable, tolerance: float) -> list[Answers]:
        right_answers = [_answers(runnable)]
        # nn.TransformerEncoder gives zeros at padded positions on its fused path only. Either answer is right.
        if self._has_fused_encoder:
            with models.without_fused_attention():
                right_answers.append(_answers(runnable))
        return right_answers

    def check(
        self, runnable: Runnable, expected: list[Answers] | None, tolerance: float, callers: Callers | None
    ) -> Check:
        if expected is None:
            return _check_alone(runnable, tolerance, callers, self.settings.outputs)
        checks = (_check(runnable, right, tolerance, callers, self.settings.outputs) for right in expected)
        return min(checks, key=badness)


def _answers(runnable: Runnable) -> Answers:
    found, model, calls = _outputs(runnable), runnable.converted.variants[0].model, runnable.workload.calls
    axes = padding.axes_of(calls, model, found, partial(_snapshot, runnable))
    return Answers(outputs=found, masks=padding.masks_of(calls, model), axes=axes)


def _check(
    runnable: Runnable, expected: Answers, tolerance: float, callers: Callers | None, names: Sequence[str] | None = None
) -> Check:
    """`names` are those of the outputs to compare, if the user chose some."""
    right, masks = expected["outputs"], expected["masks"]
    selection = Selection(names, tolerance, expected["axes"])
    selection.require_matches(right.values())

    def judged(given: Iterable[tuple[int, outputs.Snapshot]]) -> Check:
        found = outputs.compare((selection.of(actual, right[p], masks.get(p)) for p, actual in given), tolerance)
        return replace(found, notes=found.notes + selection.notes())

    alone = judged((position, _snapshot(runnable, runnable.workload.calls[position])) for position in right)
    if alone.mismatch:
        return _with_advice(alone, right.values())
    if callers is None:
        return alone
    loaded = judged(_under_load(runnable, callers, list(right)))
    if loaded.mismatch:
        return replace(loaded, mismatch=f"with {callers.count} callers at once, {loaded.mismatch}")
    return max(alone, loaded, key=lambda one: one.error or 0)


def _check_alone(
    runnable: Runnable, tolerance: float, callers: Callers | None, names: Sequence[str] | None = None
) -> Check:
    own, selection = _outputs(runnable), Selection(names, tolerance=0)
    selection.require_matches(own.values())
    if all(value is None for one in own.values() for value in one.values()):
        return Check(None)
    if callers:
        return _check(runnable, Answers(outputs=own, masks={}, axes={}), tolerance, callers, names)
    return outputs.compare((selection.of(one, one) for one in own.values()), 0)


def _with_advice(failed: Check, right: Iterable[outputs.Snapshot]) -> Check:
    if failed.error is None or all(len(one) == 1 for one in right):
        return failed
    return replace(failed, mismatch=f"{failed.mismatch}. If you do not use it, name the others with outputs=")


def _outputs(runnable: Runnable) -> dict[int, outputs.Snapshot]:
    found = {}
    for position, call in enumerate(runnable.workload.calls):
        if position in runnable.workload.held_back:
            continue
        try:
            found[position] = _snapshot(runnable, call)
        except AlmaError:
            # Past the user's own batches comes our probe, which need not suit the model.
            if position < len(runnable.timed):
                raise
    return found


def _snapshot(runnable: Runnable, call: Call) -> outputs.Snapshot:
    torch_state.seed()
    with runnable.explained(call):
        return outputs.snapshot(call.on(runnable.converted))


def _under_load(runnable: Runnable, callers: Callers, positions: list[int]) -> Iterator[tuple[int, outputs.Snapshot]]:
    def answer(shift: int, caller: int) -> tuple[int, Any]:
        position = positions[(caller + shift) % len(positions)]
        return position, runnable.workload.calls[position].on(runnable.converted)

    for shift in range(max(PRIMING_CALLS, len(positions))):
        # Every caller holds its output until all have finished, which exposes a shared buffer.
        with runnable.explained():
            answers = callers.together(partial(answer, shift))
        yield from ((position, outputs.snapshot(given)) for position, given in answers)


SCENARIO = Inference
