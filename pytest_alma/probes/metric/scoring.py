"""Run the user's metric."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch import nn

from ...errors import AlmaError, ConversionError, UsageError, one_line
from ...jobs import pickling
from ...jobs.calls import Call
from ...jobs.job import METRIC_FILE, Job
from ...system import torch_state
from .stand_in import ModelSignature, StandIn


def score(job: Job, model_signature: ModelSignature, answer: Callable[[Call], Any]) -> float:
    """`answer` gives the model's outputs for a call."""
    return score_of(job, StandIn(answer, model_signature))


def score_of(job: Job, model: nn.Module) -> float:
    """The model counts its `calls_made`."""
    # A fresh copy each time, since a metric such as torchmetrics' keeps what it has seen.
    metric = pickling.load(job.folder / METRIC_FILE)
    fault, which = (UsageError, "unconverted") if job.unconverted else (ConversionError, "converted")
    torch_state.seed()
    try:
        given = metric(model)
    except AlmaError:
        raise
    except Exception as error:
        raise fault(f"the metric raised {one_line(error)}, on the {which} model") from error
    if not model.calls_made:
        raise UsageError(
            "the metric never called the model that it was given. Call its argument, on data that is not used up."
        )
    try:
        value = float(given)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"the metric must return one number, and returned {given!r:.80}.") from None
    if not math.isfinite(value):
        raise fault(f"the metric returned {'NaN' if math.isnan(value) else value} for the {which} model")
    return value
