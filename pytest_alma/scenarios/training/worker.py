"""A call is one training step. It counts its batch's samples, and its loss, gradients and updates are compared."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from ...conversions.chain import Conversion
from ...conversions.step import Step
from ...errors import Unavailable
from ...jobs import trees
from ...jobs.calls import Call
from ...jobs.data import Data
from ...jobs.job import Job
from ...results.cautions import QUESTIONABLE, Caution
from ...system import torch_state
from ...worker import batch_dimension, binding, models
from ...worker import workload as workloads
from ...worker.context import Context
from ...worker.converting import Converted
from ...worker.observations import Check, ModelFiles
from ...worker.runnable import Runnable
from ...worker.timing.timers import Callers
from ...worker.workload import Workload
from ..scenario import Scenario
from .first_steps import AveragedSteps, Course, FirstSteps
from .objective import Objective, TrainingBrief
from .rewinding import Rewinding
from .trainer import Trainer, objective_in
from .weights import Weights, left_unchanged

# Of a larger model's gradients, the gate compares a sample. An odd stride reaches every column.
_MOST_SHOWN = 2**22
_SECOND_BUILD = "the check ran on a second build that draws eager's random numbers; the timed one draws its own"
_LESS_COMPILED = "that build has more graph breaks, so part of it was checked uncompiled; set dropout to 0 to check all"
_OTHER_DRAWS = "The model draws random numbers; turn its dropout off to see whether only those differ"


class TrainingRun(Runnable):
    """Its calls are the trainer's steps."""

    _CALL = "a training step"
    _REJECTION = "a step of the unconverted model failed on a batch ({shapes}): {cause}"

    def __init__(self, trainer: Trainer, converted: Converted, workload: Workload) -> None:
        (variant,) = converted.variants
        steps = [replace(variant, model=trainer.step)]
        super().__init__(Converted(steps, converted.inputs, converted.report, lambda _: None), workload)
        self.trainer = trainer
        brief = variant.context.brief(TrainingBrief)
        given, ranks = (trainer, variant.context.calls, variant.context.device), brief and brief.batches_of_ranks
        if ranks and len(self.timed) == 1:
            variant.context.note("all ranks had the same batch, so the check cannot show that gradients are averaged")
        self.first_steps = AveragedSteps(*given, ranks) if ranks else FirstSteps(*given)
        self.untimed_work = self._rewinding = Rewinding(
            trainer, self.timed[0], self.phases, is_eager=converted.is_eager
        )

    def kept_bytes(self) -> int:
        return self.trainer.weights.kept_bytes + self._rewinding.kept_bytes

    @contextmanager
    def guarded(self) -> Iterator[None]:
        with super().guarded():
            self._rewinding.before_calls()  # outside any profile or peak of memory
            yield

    def _doubt_the_count(self, given: Any) -> None:
        """A loss has no rows that could confirm the count. `Training.prepare` looks at the model's own output."""


class Training(Scenario[TrainingRun]):
    def mode(self) -> AbstractContextManager[Any]:
        return torch.inference_mode(False)  # it turns gradients on, too

    def prepare(self, model: nn.Module, data: Data, device: torch.device) -> Workload:
        assert isinstance(model, Objective)
        models.set_mode(model.model, training=True)
        batches = data.timing.batches
        calls = [
            Call((batch,), {}) if model.loss is not None else binding.bind(batch, model.model) for batch in batches
        ]
        with torch.no_grad():
            workload = workloads.build(Data(replace(data.timing, batches=calls)), model, self.settings, device)
            models.initialise_lazy_layers(model, workload.calls)
        self._objective, self._weights = model, Weights(model)
        return replace(workload, binding=[], cautions=[*workload.cautions, *_doubts_of_the_count(model, workload)])

    def shown(self, call: Call, model: nn.Module) -> Any:
        """The gradients count as one vector, in which those that are only rounding noise have no weight."""
        loss, trained = call.on(model), [parameter for parameter in model.parameters() if parameter.requires_grad]
        loss.backward()
        stride = 1 + 2 * (sum(parameter.numel() for parameter in trained) // _MOST_SHOWN)
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in trained]
        model.zero_grad()
        return {"loss": loss, "gradients": torch.cat([gradient.flatten()[::stride] for gradient in gradients])}

    def brief(self, job: Job) -> TrainingBrief:
        return TrainingBrief(job.batches_of_ranks)

    def draft(self, job: Job, conversion: Conversion, runnable: TrainingRun) -> ModelFiles:
        return ModelFiles(None, "not saved: a training item times steps on a copy, and gives no model to deploy")

    def adapted(self, steps: Sequence[Step]) -> Sequence[Step]:
        return [
            replace(step, convert=partial(_on_the_model, step.convert)) if callable(step.convert) else step
            for step in steps
        ]

    def runnable(self, converted: Converted, workload: Workload) -> TrainingRun:
        if len(converted.variants) > 1:
            raise Unavailable("the conversion builds a model for each input shape, and those cannot train as one")
        (variant,) = converted.variants
        self._objective = objective_in(variant.model, self._objective)
        self._weights.follow(self._objective)
        return TrainingRun(Trainer(variant.model, self._objective, self._weights, variant.context), converted, workload)

    def expected(self, runnable: TrainingRun, tolerance: float) -> Course:
        with runnable.explained():
            course = runnable.first_steps.recorded(tolerance)
        if self.settings.processes == 1:
            course["modulewise"] = runnable.first_steps.recorded_by_module(course, tolerance)
        return course

    def check(self, runnable: TrainingRun, expected: Course | None, tolerance: float, callers: Callers | None) -> Check:
        breaks_before = _graph_breaks()
        with runnable.explained():
            if expected is None:
                return runnable.first_steps.checked_alone()
            found = runnable.first_steps.checked(expected, tolerance)
        breaks, converted = _graph_breaks() - breaks_before, runnable.converted
        # A compiler builds the model once more for this, which must not run into the timeout.
        if converted.inputs.seconds_left() > 3 * runnable.first_call_time:
            found = runnable.first_steps.checked_by_module(found, expected, tolerance)
        if not expected["is_random"]:
            return found
        if found.mismatch and (found.worst_output or "").partition(" of rank ")[0] == "loss":
            return replace(found, mismatch=f"{found.mismatch}. {_OTHER_DRAWS}")
        timed_breaks = converted.report.graph_breaks
        if timed_breaks is None:
            return found
        is_whole = breaks <= timed_breaks
        return replace(found, notes=(*found.notes, _SECOND_BUILD, *([] if is_whole else [_LESS_COMPILED])))


def _doubts_of_the_count(objective: Objective, workload: Workload) -> list[Caution]:
    if not workload.by_first_dimension:
        return []
    first, outputs = workload.calls[0], list[Any]()
    # A scripted module takes no hooks, and a batch that fails will do so again where that is explained.
    with (
        left_unchanged(objective),
        torch_state.random_state_kept(),
        torch.no_grad(),
        suppress(Exception),
        objective.model.register_forward_hook(lambda _, __, output: outputs.append(output)),
    ):
        first.on(objective)
    # A batch that is a list holds inputs and labels. Several calls of the model may each get a part of it.
    parts = Call(tuple(first.args[0]), {}) if first.args and isinstance(first.args[0], list | tuple) else first
    if doubt := batch_dimension.doubt(parts, outputs[0] if len(outputs) == 1 else None):
        text = f"a step counts as {first.batch_size()} samples, its first dimension, but {doubt}"
        return [Caution(QUESTIONABLE, f"{text}; set samples_per_call")]
    return []


def _graph_breaks() -> int:
    return sum(torch._dynamo.utils.counters["graph_break"].values())


def _on_the_model(convert: Callable[..., Any], given: nn.Module, context: Context, /, **options: Any) -> Any:
    """A user's step expects the user's model and its arguments, and not the objective around them."""
    objective = next((part for part in given.modules() if isinstance(part, Objective)), None)
    if objective is None:
        return convert(given, context, **options)
    inner = copy.copy(context)
    inner.adapter = context.adapter.with_calls(_calls_of_the_model(objective, context.calls[0]) or context.calls)
    converted = convert(objective.model, inner, **options)
    if not callable(converted):
        return converted
    objective.model = models.as_module(converted)[0]
    return given


def _calls_of_the_model(objective: Objective, call: Call) -> list[Call]:
    """The first one that the loss makes, if it makes any."""
    found: list[Call] = []
    watching = objective.model.register_forward_pre_hook

    def watch(_: nn.Module, args: Any, kwargs: Any) -> None:
        found.append(Call(*trees.clone((args, kwargs))))

    # A scripted module takes no hooks, and a batch that fails will do so again where that is explained.
    with left_unchanged(objective), suppress(Exception), torch.no_grad(), watching(watch, with_kwargs=True):
        call.on(objective)
    return found[:1]


SCENARIO = Training
