"""What passes between a benchmark and the merge gate."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..errors import AlmaError
from ..measure.measuring import Bench
from ..results import Comparison, Result, Verdict
from ..results.cautions import Caution
from .experiment import Experiment
from .trial import Trial


@dataclass(frozen=True)
class Measured:
    """A benchmark whose limits are judged and whose job still exists. `result` holds the trial's figures."""

    experiment: Experiment
    trial: Trial
    result: Result
    bench: Bench


@dataclass(frozen=True)
class Judgement:
    """`error` fails the item. `cleared_by` is a later trial that showed the first one to have been unlucky."""

    verdict: Verdict
    comparison: Comparison
    cautions: tuple[Caution, ...] = ()
    error: AlmaError | None = None
    cleared_by: Trial | None = None


Judge = Callable[[Measured], Judgement]
