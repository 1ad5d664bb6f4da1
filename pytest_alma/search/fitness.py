"""Whether a result is good enough to ship. The recommendation and --alma-save go by this one rule."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..results import DEFAULT_ERROR_BUDGET, Result, cautions

DEFAULT_AGREEMENT = 0.95
# The share of the unconverted model's metric that may be lost where the user set no limit.
DEFAULT_METRIC_LOSS = 0.01
# A metric of exactly 0, such as a distance from the original's outputs, leaves no share for float32's rounding.
_LOSS_FROM_ZERO = 1e-6


@dataclass(frozen=True)
class Objection:
    """`remedy` is what the user can set to accept the result."""

    reason: str
    remedy: str | None = None


def objection(result: Result) -> Objection | None:
    if found := _to_its_quality(result):
        return found
    is_partial = cautions.of_kind(result.cautions, cautions.PARTIAL)
    return Objection("it runs under half of the call's work") if is_partial else None


def _to_its_quality(result: Result) -> Objection | None:
    if misses_metric_limit(result):
        return Objection(f"its metric is below {result.metric_limit:g}")
    if result.status != "success":
        return Objection("it failed")
    if result.fell_back:
        return Objection("it fell back to eager")
    if result.metric_limit is not None:
        return Objection("its metric was not measured") if result.metric is None else None
    return _to_its_metric(result) or _to_its_outputs(result)


def objection_to_file(result: Result) -> Objection | None:
    """A metric that also ran on further builds may count against a file, but cannot vouch for it."""
    if (found := _to_its_quality(result)) or metric_is_of_file(result):
        return found
    found = _to_its_outputs(replace(result, metric_limit=None))
    return found and Objection(f"{found.reason}, and its metric ran on other builds", "dynamic_shapes=True")


def metric_is_of_file(result: Result) -> bool:
    return not cautions.of_kind(result.cautions, cautions.FURTHER_BUILDS)


def misses_metric_limit(result: Result) -> bool:
    return result.metric is not None and result.metric_limit is not None and result.metric < result.metric_limit


def error_budget(result: Result) -> float | None:
    """None where a limit on the user's metric decides instead, or a generation's agreement."""
    budget = DEFAULT_ERROR_BUDGET if result.error_budget is None else result.error_budget
    by_agreement = result.token_agreement is not None and (
        result.agreement_limit is not None or budget == DEFAULT_ERROR_BUDGET
    )
    return None if result.metric_limit is not None or by_agreement else budget


def in_worst_output(result: Result) -> str:
    """Words to follow the error. A model's only output has no name worth giving."""
    return f" in {result.worst_output}" if result.worst_output not in (None, "output") else ""


def _to_its_metric(result: Result) -> Objection | None:
    if result.metric is None or result.reference_metric is None:
        return None
    # A loss of exactly the share passes, also when the metric is a rounded float32.
    allowed = (DEFAULT_METRIC_LOSS + 2e-7) * abs(result.reference_metric) or _LOSS_FROM_ZERO
    if result.reference_metric - result.metric <= allowed:
        return None
    return Objection(f"it loses over {DEFAULT_METRIC_LOSS:.0%} of eager's metric", "max_metric_drop")


def _to_its_outputs(result: Result) -> Objection | None:
    if (budget := error_budget(result)) is None:
        least = DEFAULT_AGREEMENT if result.agreement_limit is None else result.agreement_limit
        too_low = Objection(f"its token agreement is below {least:g}", "min_token_agreement")
        return too_low if (result.token_agreement or 0) < least else None
    by_metric = "max_metric_drop" if result.metric is not None else "a metric with max_metric_drop"
    if result.output_error is None:
        return None if result.ran == "EAGER" else Objection("its outputs were not checked", by_metric)
    if result.output_error > budget:
        return Objection(f"its error{in_worst_output(result)} is above {budget:g}", f"tolerance, or {by_metric}")
    return None
