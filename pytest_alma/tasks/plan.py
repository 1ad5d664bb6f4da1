"""What `optimize` asks of `AUTO` for a prepared model: how much of the data, and which limits on quality."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ..conversions.chain import AUTO
from ..errors import UsageError
from ..results import DEFAULT_ERROR_BUDGET
from ..scenarios import DEFAULT, GENERATION
from ..scenarios.generation.prompts import Prompts
from ..session.experiment import Experiment
from ..settings import Settings
from ..system import clock
from .agreement import Labels, Words
from .last_check import OnUnseenData
from .preparing import CHOOSING_PROMPTS, Prepared

# The share of search_time in which the original could answer all samples that are used. Tuning repeats some of them.
_SHARE_FOR_ANSWERS = 0.08
# It may take this much longer if that gives enough samples to judge labels by.
_STRETCH, _ENOUGH_LABELS = 2, 125
_LEAST_SAMPLES = 10
# Only the winner is timed for this long, and only until its gain is known well.
_TIMING: dict[str, Any] = {"max_time": 15.0}
# Each prompt is also timed, and so is continued many times.
_SHARE_FOR_PROMPTS, _MOST_PROMPTS = 0.025, 8


@dataclass(frozen=True)
class Plan:
    """`limits` are the settings that hold the quality. `remark` says why they are not the task's usual ones."""

    prepared: Prepared
    least: float
    limits: dict[str, Any]
    new_tokens: int
    last_check: OnUnseenData | None = None
    lossless_only: bool = False
    remark: str | None = None

    def experiment(self, given: dict[str, Any]) -> Experiment:
        prepared = self.prepared
        if prepared.generates:
            settings = Settings(**{**GENERATION.defaults, **self.limits, **given})
            prompts = Prompts(prepared.tokenizer, prepared.prompts, self.new_tokens, prepared.prompts_to_choose_by)
            return Experiment(AUTO, settings, prepared.model, prompts, GENERATION.name, self.lossless_only)
        settings = Settings(
            **_TIMING, **self.limits, **given, metric=prepared.agreement, calibration=prepared.calibration
        )
        model, batches = prepared.model, prepared.batches
        return Experiment(AUTO, settings, model, batches, DEFAULT.name, self.lossless_only, self.last_check)


def of(prepared: Prepared, least: float | None, search_time: float, new_tokens: int = 64) -> Plan:
    if prepared.generates:
        needed = 2 * CHOOSING_PROMPTS
        count = _SHARE_FOR_PROMPTS * search_time / (new_tokens * prepared.seconds_per_token())
        count = CHOOSING_PROMPTS + min(count, _MOST_PROMPTS)
    else:
        needed, count = _LEAST_SAMPLES, _affordable(prepared, search_time)
    prepared = replace(prepared, samples=prepared.samples[: int(max(needed, count))])
    least = prepared.measure.least if least is None else least
    limits = {"min_token_agreement": least} if prepared.generates else {"min_metric": least, "dynamic_shapes": True}
    plan = Plan(prepared, least, limits, new_tokens)
    if not prepared.has_data:
        plan = replace(plan, lossless_only=True, remark="lossy conversions need --data to be judged on")
    elif len(prepared.samples) < needed:
        shortage = f"{needed} different {prepared.medium.plural}, and the data has {len(prepared.samples)}"
        plan = replace(plan, lossless_only=True, remark=f"lossy conversions need {shortage}")
    return plan if prepared.generates else _with_last_check(plan)


def _affordable(prepared: Prepared, search_time: float) -> float:
    count = _SHARE_FOR_ANSWERS * search_time / max(prepared.seconds_per_sample(), 1e-9)
    if isinstance(prepared.measure, Labels) and count < _ENOUGH_LABELS <= _STRETCH * count:
        count = _ENOUGH_LABELS
    return min(count, prepared.measure.most_samples)


def _with_last_check(plan: Plan) -> Plan:
    start, prepared = clock.now(), plan.prepared
    unseen, extremes = prepared.unseen, prepared.extremes
    plan = replace(plan, last_check=OnUnseenData(unseen, plan.least, extremes, clock.now() - start))
    if not prepared.measure.agreement(unseen.answers, unseen.answers):
        raise UsageError("the original's outputs cannot be compared. Check that they are finite, and are tensors.")
    doubt = None if plan.lossless_only else prepared.measure.doubt(unseen.answers, plan.least)
    if doubt and isinstance(prepared.measure, Words):
        return replace(plan, lossless_only=True, remark=f"lossy conversions cannot be judged, as {doubt}")
    if doubt:
        remark = f"the output error must also be at most {DEFAULT_ERROR_BUDGET:g}, as {doubt}"
        return replace(plan, limits=plan.limits | {"tolerance": DEFAULT_ERROR_BUDGET}, remark=remark)
    return plan
