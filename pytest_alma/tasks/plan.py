"""What `optimize` asks of `AUTO` for a prepared model: how much of the data, and which limits on quality."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ..conversions.chain import AUTO
from ..errors import UsageError
from ..results import DEFAULT_ERROR_BUDGET
from ..scenarios import DEFAULT, GENERATION
from ..scenarios.generation.prompts import Prompts
from ..session.experiment import Experiment, LastCheck
from ..settings import Settings
from ..system import clock
from .agreement import Labels, Words
from .last_check import LEAST_STEPS, OnUnseenData, OnUnseenPrompts
from .preparing import CHOOSING_PROMPTS, Prepared

# The share of search_time in which the original could answer all samples that are used. Tuning repeats some of them.
_SHARE_FOR_ANSWERS = 0.08
# It may take this much longer if that gives enough samples to judge labels by.
_STRETCH, _ENOUGH_LABELS = 2, 125
_LEAST_SAMPLES = 10
# Only the winner is timed for this long, and only until its gain is known well.
_TIMING: dict[str, Any] = {"max_time": 15.0}
# Each prompt is also timed, and so is continued many times.
_SHARE_FOR_PROMPTS, _MOST_PROMPTS = 0.012, 4
# The original would need this share for the steps of the last check, and the winner needs less.
_SHARE_FOR_STEPS, _MOST_STEPS = 0.25, 1000


@dataclass(frozen=True)
class Plan:
    """`limits` are the settings that hold the quality. `remark` says why they are not the task's usual ones.

    `count` samples take part. In generation, `prepared` has only those that choose and are timed.
    """

    prepared: Prepared
    least: float
    limits: dict[str, Any]
    count: int
    new_tokens: int = 0
    last_check: LastCheck | None = None
    lossless_only: bool = False
    remark: str | None = None

    def experiment(self, given: dict[str, Any]) -> Experiment:
        prepared, rules = self.prepared, (self.lossless_only, self.last_check)
        if prepared.generates:
            settings = Settings(**{**GENERATION.defaults, **self.limits, **given})
            prompts = Prompts(prepared.tokenizer, prepared.prompts, self.new_tokens, prepared.prompts_to_choose_by)
            return Experiment(AUTO, settings, prepared.model, prompts, GENERATION.name, *rules)
        settings = Settings(
            **_TIMING, **self.limits, **given, metric=prepared.agreement, calibration=prepared.calibration
        )
        return Experiment(AUTO, settings, prepared.model, prepared.batches, DEFAULT.name, *rules)


def of(prepared: Prepared, least: float | None, search_time: float, new_tokens: int = 64) -> Plan:
    least = prepared.measure.least if least is None else least
    if prepared.generates:
        return _for_generation(prepared, least, search_time, new_tokens)
    prepared = replace(
        prepared, samples=prepared.samples[: int(max(_LEAST_SAMPLES, _affordable(prepared, search_time)))]
    )
    limits = {"min_metric": least, "dynamic_shapes": True}
    return _with_last_check(_as_data_allows(Plan(prepared, least, limits, len(prepared.samples)), _LEAST_SAMPLES))


def _for_generation(prepared: Prepared, least: float, search_time: float, new_tokens: int) -> Plan:
    prompts = Prompts(prepared.tokenizer, prepared.prompts, new_tokens)
    rows = prompts.as_data(Settings(), calibrates=False).timing.batches
    per_token = prepared.seconds_to_generate(sorted(rows, key=len)[len(rows) // 2], new_tokens) / new_tokens
    timed = min(max(_SHARE_FOR_PROMPTS * search_time / (new_tokens * per_token), CHOOSING_PROMPTS), _MOST_PROMPTS)
    used = replace(prepared, samples=prepared.samples[: CHOOSING_PROMPTS + int(timed)])
    plan = Plan(used, least, {"min_token_agreement": least}, len(prepared.samples), new_tokens)
    plan = _as_data_allows(plan, 2 * CHOOSING_PROMPTS)
    steps = int(min(max(_SHARE_FOR_STEPS * search_time / per_token, LEAST_STEPS), _MOST_STEPS))
    return replace(plan, last_check=OnUnseenPrompts(least, steps * per_token, _kind(plan), rows, new_tokens, steps))


def _as_data_allows(plan: Plan, needed: int) -> Plan:
    if not plan.prepared.has_data:
        return replace(plan, lossless_only=True, remark="lossy conversions need --data to be judged on")
    if plan.count < needed:
        shortage = f"{needed} different {plan.prepared.medium.plural}, and the data has {plan.count}"
        return replace(plan, lossless_only=True, remark=f"lossy conversions need {shortage}")
    return plan


def _kind(plan: Plan) -> str:
    """With too few samples, the same ones serve for everything."""
    which = "generated " if not plan.prepared.has_data else "" if plan.lossless_only else "unseen "
    return which + plan.prepared.medium.plural


def _affordable(prepared: Prepared, search_time: float) -> float:
    count = _SHARE_FOR_ANSWERS * search_time / max(prepared.seconds_per_sample(), 1e-9)
    if isinstance(prepared.measure, Labels) and count < _ENOUGH_LABELS <= _STRETCH * count:
        count = _ENOUGH_LABELS
    return min(count, prepared.measure.most_samples)


def _with_last_check(plan: Plan) -> Plan:
    start, prepared = clock.now(), plan.prepared
    unseen, extremes = prepared.unseen, prepared.extremes
    check = OnUnseenData(plan.least, clock.now() - start, _kind(plan), unseen, prepared.unseen_count, extremes)
    plan = replace(plan, last_check=check)
    if not prepared.measure.agreement(unseen.answers, unseen.answers):
        raise UsageError("the original's outputs cannot be compared. Check that they are finite, and are tensors.")
    doubt = None if plan.lossless_only else prepared.measure.doubt(unseen.answers, plan.least)
    if doubt and isinstance(prepared.measure, Words):
        return replace(plan, lossless_only=True, remark=f"lossy conversions cannot be judged, as {doubt}")
    if doubt:
        remark = f"the output error must also be at most {DEFAULT_ERROR_BUDGET:g}, as {doubt}"
        return replace(plan, limits=plan.limits | {"tolerance": DEFAULT_ERROR_BUDGET}, remark=remark)
    return plan
