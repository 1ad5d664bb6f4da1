"""What an unconverted callable gives for some calls, to judge a converted one by in the same process."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import nn

from ...jobs.calls import Call
from ...jobs.reachable import modules_used_by
from ...worker.finishing import finished
from ...worker.models import without_fused_attention
from ...worker.observations import Check
from . import comparing, padding
from .selection import Selection
from .snapshots import Snapshot, answer


class Reference:
    """It leaves out what the output check does: padded positions, a rounded cache, and all but the `names`."""

    def __init__(self, model: Callable[..., Any], calls: Sequence[Call], names: Sequence[str] | None = None) -> None:
        self.calls, self._names = calls, names
        self._answers = [[_answer(model, call)] for call in calls]
        # nn.TransformerEncoder gives zeros at padded positions on its fused path only. Either answer is right.
        if any(isinstance(one, nn.TransformerEncoder) for used in modules_used_by(model) for one in used.modules()):
            with without_fused_attention():
                self._answers = [[*known, _answer(model, c)] for known, c in zip(self._answers, calls, strict=True)]
        self._masks, usual = padding.masks_of(calls, model), dict(enumerate(known[0] for known in self._answers))
        self._axes = padding.axes_of(calls, model, usual, partial(_answer, model))

    def check_one(self, candidate: Callable[..., Any], position: int, tolerance: float) -> Check:
        selection, actual = Selection(self._names, tolerance, self._axes), _answer(candidate, self.calls[position])
        pairs = (selection.of(actual, right, self._masks.get(position)) for right in self._answers[position])
        return min((comparing.compare([pair], tolerance) for pair in pairs), key=badness)

    def check(self, candidate: Callable[..., Any], tolerance: float) -> Check:
        return max((self.check_one(candidate, at, tolerance) for at in range(len(self.calls))), key=badness)


def badness(check: Check) -> tuple[bool, bool, float]:
    return bool(check.mismatch), check.error is None, check.error or 0


def _answer(model: Callable[..., Any], call: Call) -> Snapshot:
    return answer(model, call, finished)
