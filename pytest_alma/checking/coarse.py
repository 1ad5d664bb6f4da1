"""Check a quantisation that is so coarse that a sound one may be as far from the original as a broken one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ..conversions.step import TOLERANCES, Step
from ..results import units
from ..worker.observations import Check

AS_GOOD_AS_LOST = 0.9
# Another order of additions, and a weight that lies on the edge between two levels.
_LEAST_TOLERANCE = 0.01


def is_coarse(precision: str | None) -> bool:
    return math.isinf(TOLERANCES.get(precision or "", 0))


def in_plain_torch(steps: Sequence[Step]) -> tuple[Step, ...] | None:
    """The chain up to its coarse step, which gives way to plain torch. None if that step has no such form."""
    place, step = next((place, step) for place, step in enumerate(steps) if is_coarse(step.precision))
    return (*steps[:place], replace(step, convert=step.in_plain_torch)) if step.in_plain_torch else None


def judged(check: Check, against_plain: Check, steps: Sequence[Step], native_precision: str | None) -> Check:
    """`check` is against the original, and `against_plain` against what `in_plain_torch` made."""
    precisions = [native_precision, *(step.precision for step in steps if not is_coarse(step.precision))]
    # An activation on the edge between two levels sets off more of the same in each later layer.
    precisions += ["int8" for step in steps if step.options.get("activations")]
    tolerance = max(_LEAST_TOLERANCE, *(TOLERANCES.get(precision or "", 0) for precision in precisions))
    fault, error = against_plain.mismatch, against_plain.error or 0
    if not fault and error > tolerance:
        fault = f"the error is {units.error(error)}, above the tolerance of {tolerance:g}"
    if fault:
        return replace(check, mismatch=f"the quantisation is broken: against the same rounding in plain torch, {fault}")
    return check


def judged_alone(check: Check, tolerance: float | None) -> Check:
    """Where the rounding is unknown, the outputs have to keep something of the original's."""
    if tolerance is not None or (check.error or 0) <= AS_GOOD_AS_LOST:
        return check
    return replace(
        check,
        mismatch=f"with an error of {units.error(check.error or 0)}, the outputs are as good as lost."
        " To accept that, set tolerance above it",
    )
