"""The user's own measure of a model, and the data that calibrates one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...errors import UsageError
from ...results.cautions import Caution
from .. import Probe, Stage

if TYPE_CHECKING:
    from ...processes.workers import Worker
    from ...worker.side import ModelSide


@dataclass(frozen=True)
class Score:
    """What the user's metric gave."""

    value: float
    cautions: tuple[Caution, ...] = ()


def _score(side: ModelSide) -> Score:
    """An unconverted side also stores examples of the calls that the metric made."""
    loaded, converted = side.loaded, side.runnable.converted
    if model := loaded.scenario.for_metric(side.runnable):
        return loaded.evaluator.score_of(model)
    if side.job.unconverted:
        return loaded.evaluator.reference_score(converted)
    return loaded.evaluator.score(converted, side.converted.tolerance())


def _take(workers: Sequence[Worker]) -> list[Score]:
    scores = sorted(workers[0].run_on_ranks(_score), key=lambda score: score.value)
    low, high = scores[0].value, scores[-1].value
    if len(scores) > 1 and not math.isclose(low, high, rel_tol=1e-4, abs_tol=1e-9):
        workers[0].fail(
            UsageError(
                f"the metric gives {low:.6g} on one rank and {high:.6g} on another."
                " Each rank runs it, so it must call the model on the same data each time. Seed what it draws."
            )
        )
    return scores[:1]


# Last, since the metric's data and shapes would show in the memory and could change a compiled model.
METRIC = Probe("running the metric", _take, Stage.LAST)
