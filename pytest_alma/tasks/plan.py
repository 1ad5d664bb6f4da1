"""What `optimize` asks of `AUTO` for a prepared model: how much of the data, and which limits on quality."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..conversions.chain import AUTO
from ..errors import UnsupportedInput, UsageError, one_line
from ..jobs import trees
from ..jobs.calls import Call
from ..jobs.packing import copied
from ..results import DEFAULT_ERROR_BUDGET
from ..saved import loading, manifest
from ..scenarios import DEFAULT, GENERATION
from ..scenarios.generation.prompts import Prompts
from ..search import batches
from ..session.experiment import Experiment, LastCheck
from ..settings import Settings
from ..system import clock
from . import kinds
from .agreement import Labels, Words
from .preparing import Prepared

# The share of search_time in which the original could answer all samples that are used. Tuning repeats some of them.
_SHARE_FOR_ANSWERS = 0.1
# It may take this much longer if that gives enough samples to judge labels by.
_STRETCH, _ENOUGH_LABELS = 2, 125
_LEAST_SAMPLES = 10


@dataclass
class Plan:
    """`limits` are the settings that hold the quality. `remark` says why they are not the task's usual ones.

    `unseen` is the agreement that the last check found, so once the search has ended it is the winner's.
    """

    prepared: Prepared
    least: float
    limits: dict[str, Any]
    lossless_only: bool = False
    remark: str | None = None
    unseen: float = 0.0
    check_seconds: float = 0.0

    @property
    def generates(self) -> bool:
        return self.prepared.source.task is kinds.GENERATION

    def experiment(self, given: dict[str, Any], new_tokens: int) -> Experiment:
        prepared = self.prepared
        if self.generates:
            settings = Settings(**{**GENERATION.defaults, **self.limits, **given})
            prompts = Prompts(prepared.tokenizer, prepared.prompts, new_tokens)
            return Experiment(AUTO, settings, prepared.model, prompts, GENERATION.name, self.lossless_only)
        settings = Settings(**self.limits, **given, metric=prepared.agreement, calibration=prepared.calibration)
        check = LastCheck(self._objection, self.check_seconds)
        return Experiment(AUTO, settings, prepared.model, prepared.batches, DEFAULT.name, self.lossless_only, check)

    def _objection(self, folder: Path) -> str | None:
        """The folder is tried as it will be served."""
        prepared = self.prepared
        try:
            original = copied(prepared.model) if loading.needs_the_original(folder) else None
            served = _on_the_cpu(loading.load(folder, original), folder)
            value = self.unseen = prepared.unseen(served)
            if value < self.least - 1e-9:
                return f"it has only {prepared.measure.in_words(value, 'the unseen samples')}"
            for call in prepared.extremes:
                try:
                    call.on(served)
                except Exception:
                    if prepared.takes(call):
                        raise
        except UnsupportedInput as error:
            return f"its file refuses an input that the model takes: {error}"
        except Exception as error:
            return f"its folder raised {one_line(error)}"
        return None


def of(prepared: Prepared, least: float | None, search_time: float) -> Plan:
    generates = prepared.source.task is kinds.GENERATION
    if not generates:
        prepared = replace(prepared, samples=prepared.samples[: _affordable(prepared, search_time)])
    least = prepared.measure.least if least is None else least
    limits: dict[str, Any] = {"min_token_agreement": least} if generates else {"min_metric": least}
    plan = Plan(prepared, least, limits if generates else limits | {"dynamic_shapes": True})
    needed = 2 * batches.LEAST if generates else _LEAST_SAMPLES
    if not prepared.has_data:
        plan.lossless_only, plan.remark = True, "lossy conversions need --data to be judged on"
    elif len(prepared.samples) < needed:
        shortage = f"{needed} different {prepared.medium.plural}, and the data has {len(prepared.samples)}"
        plan.lossless_only, plan.remark = True, f"lossy conversions need {shortage}"
    if generates:
        return plan
    start, answers = clock.now(), prepared.unseen.answers
    plan.check_seconds = clock.now() - start
    if not prepared.measure.agreement(answers, answers):
        raise UsageError("the original's outputs cannot be compared. Check that they are finite, and are tensors.")
    doubt = None if plan.lossless_only else prepared.measure.doubt(answers, least)
    if doubt and isinstance(prepared.measure, Words):
        plan.lossless_only, plan.remark = True, f"lossy conversions cannot be judged, as {doubt}"
    elif doubt:
        plan.limits["tolerance"] = DEFAULT_ERROR_BUDGET
        plan.remark = f"the output error must also be at most {DEFAULT_ERROR_BUDGET:g}, as {doubt}"
    return plan


def _affordable(prepared: Prepared, search_time: float) -> int:
    count = _SHARE_FOR_ANSWERS * search_time / max(prepared.seconds_per_sample(), 1e-9)
    if isinstance(prepared.measure, Labels) and count < _ENOUGH_LABELS <= _STRETCH * count:
        count = _ENOUGH_LABELS
    return int(max(_LEAST_SAMPLES, min(count, prepared.measure.most_samples)))


def _on_the_cpu(served: Any, folder: Path) -> Any:
    """The data and the original's answers are there. Not yet run on a GPU."""
    device = torch.device(manifest.read(folder).device)

    def answer(*args: Any, **kwargs: Any) -> Any:
        call = Call(args, kwargs).to(device)
        return trees.map_tensors(torch.Tensor.cpu, served(*call.args, **call.kwargs))

    return answer
