"""Fit the calibration's and the metric's calls to a conversion that fixes shapes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..conversions.chain import Conversion
from ..jobs import fingerprints
from ..jobs.calls import Call
from ..probes.metric.examples import Examples
from ..probes.metric.stand_in import ModelSignature
from ..results.cautions import OPTIMISTIC, Caution
from . import converting
from .workload import Workload

_MOST_CALLS = 128


def fitted(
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


def optimism(workload: Workload) -> list[Caution]:
    timed = {fingerprints.of(call) for call in workload.timed} if workload.calibration else set()
    if workload.calibration and timed.isdisjoint(map(fingerprints.of, workload.calibration)):
        return []
    text = "the error is optimistic, as the checked batches also calibrated the model; pass others as calibration"
    return [Caution(OPTIMISTIC, text)]


def _rebatched(call: Call, workload: Workload) -> list[Call]:
    """The call's samples in batches of the timed size, if that gives them a timed shape."""
    rows, size = call.batch_size(), workload.calls[0].batch_size()
    if not rows or not size or rows == size or not workload.by_first_dimension:
        return [call]
    parts = [call.take(np.arange(start, start + size) % rows) for start in range(0, rows, size)]
    return parts if any(parts[0].signature() == timed.signature() for timed in workload.timed) else [call]
